"""Every config that the manual shows is accepted, every recipe too, and every link leads on."""

import re
import shutil

import numpy as np
import pytest
import yaml
from support.corpora import trained_tokenizer
from support.studies import ROOT, write_corpus

from makelm.config.schema import Study
from makelm.data.megatron import write_megatron
from makelm.data.tokenizers.loading import load_tokenizer
from makelm.launch.profile import ProfileSettings, read_profile
from makelm.planning.graph import build_graph

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.name}-{number}": block
    for page in PAGES
    for number, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL), 1)
}
# What a part of a study is put into.
SURROUNDINGS = """
datasets:
  text: {builtin: python-docs}
  glue: {hf: nyu-mll/glue}
  ni: {path: samples/ni}
pretrain:
  bert: {objective: mlm, corpus: text, tokenizer: {train: wordpiece}, model: tiny, steps: 10,
         matrix: {optimizer: [adamw, lamb]}}
finetune:
  glue: {benchmark: glue, dataset: glue, models: bert}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Has the files that the manual's examples name."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "samples", folder / "samples")
    data = folder / "data"
    write_corpus(data / "wikipedia" / "text.txt")
    write_corpus(data / "captions.txt")
    (data / "reviews").mkdir()
    for split in ("train", "dev"):
        (data / "reviews" / f"{split}.csv").write_text("text,label\nFine.,good\nDull.,bad\n")
    for name in (
        "wnut17/train.conll",
        "wnut17/dev.conll",
        "squad/train-v1.1.json",
        "squad/dev-v1.1.json",
    ):
        (data / name).parent.mkdir(exist_ok=True)
        (data / name).write_text(name)  # Planning doesn't read them.
    with write_megatron(data / "codeparrot_content_document", "uint16") as writer:
        writer.add(np.arange(3))
    model = load_tokenizer(trained_tokenizer(folder / "tokenizer", "bpe")).backend.model
    model.save(str(data), "gpt2")
    return folder


def completed(part):
    study = yaml.safe_load(SURROUNDINGS)
    if not part.keys() <= Study.model_fields.keys():
        entry = study["finetune"]["glue"] if "per_task" in part else study["pretrain"]["bert"]
        entry |= part
    elif "datasets" in part and len(part) > 1:
        return part
    else:
        for section, content in part.items():
            study[section] = study.get(section, {}) | content
        if "datasets" in part:
            study["pretrain"]["bert"]["corpus"] = list(part["datasets"])
    return study


# test_own_code.py runs that page's.
@pytest.mark.parametrize("name", [name for name in BLOCKS if not name.startswith("own-code")])
def test_a_config_in_the_manual_is_accepted(name, folder, tmp_path):
    shown = yaml.safe_load(BLOCKS[name].replace(" /data/", " data/"))
    if shown.keys() <= ProfileSettings.model_fields.keys():
        (tmp_path / "makelm.yaml").write_text(BLOCKS[name])
        assert read_profile(tmp_path).settings.model_fields_set == shown.keys()
    else:
        (config := folder / f"{name}.yaml").write_text(yaml.safe_dump(completed(shown)))
        assert build_graph(config, tmp_path).outline.runs


@pytest.mark.parametrize(
    "path", [ROOT / "config.yaml", *sorted(ROOT.glob("recipes/*.yaml"))], ids=lambda path: path.name
)
def test_a_recipe_is_accepted(path, tmp_path):
    assert build_graph(path, tmp_path).outline.runs


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[1:]}


def test_the_readme_shows_the_default_studys_pretraining():
    default = yaml.safe_load((ROOT / "config.yaml").read_text())
    assert yaml.safe_load(BLOCKS["README.md-1"])["pretrain"] == default["pretrain"]
