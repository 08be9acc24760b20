"""`makelm export`: the folder stands alone, and its card tells of this very model."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from support.gpt import tiny_gpt, tiny_lm
from support.instructions import DATASETS, tiny_model, tiny_sft
from support.own_models import write_own_models
from support.studies import Project, tiny_glue, write_corpus

from makelm.cli.main import main
from makelm.data.tokenizers.loading import load_hf_tokenizer
from makelm.export.card import _metadata, _public
from makelm.export.provenance import find_model
from makelm.models.folders import load_model
from makelm.models.text_models import load_text_model, model_input
from makelm.planning.model_code import trusting

IDS = [7, 30, 41, 8, 99]
MODELS = ["gpt-pretrain_seed=1", "glue-pretrain_seed=1", "sine", "lora", "virtual", "local"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    write_own_models(folder)
    start = tiny_model(folder / "start", "llama")
    (folder / "start" / "notes.md").write_text("private")
    fast = {"steps": 2, "learning_rate": 1e-2}
    project = Project(
        folder,
        datasets=DATASETS | {"text": {"path": "corpus.txt", "note": "Made | up <b>text</b>."}},
        pretrain={
            "gpt": tiny_gpt(seeds=[0, 1], snapshots=[2], steps=4, learning_rate=1e-2),
            "qwen": tiny_gpt({"type": "qwen2"}, steps=1),
            "sine": tiny_gpt({"type": "derived.py:Sine"}, steps=2),
        },
        finetune={
            "glue": tiny_glue(
                models=["gpt"], method="lora", steps=2, grid={"learning_rate": [1e-3, 1e-2]}
            ),
            "lora": tiny_sft(models=["sine"], method="lora", **fast),
            "virtual": tiny_sft(
                models=[start], method="p_tuning", p_tuning={"virtual_tokens": 3, "hidden_size": 8}
            ),
            "local": tiny_sft(models=[start], method="lora", lora={"merge": True}, **fast),
        },
        evaluate={"lm": tiny_lm(models=["gpt/snapshots"])},
    )
    project.run()
    return project


def export(project, model, output, *more):
    words = [str(model), "--output", str(output), "--workdir", str(project.workdir), *more]
    return main(["export", *words])


@pytest.fixture(scope="module")
def exported(study, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    for name in MODELS:
        assert export(study, name, folder / name) == 0
    return folder


def card_of(folder):
    return (folder / "README.md").read_text()


def table(card, heading):
    """The lines of the first table after `heading`."""
    text = re.search(r"(?m)(^\|.*\n)+", card.partition(heading)[2])[0]
    return [line[2:-2].split(" | ") for line in text.splitlines()[2:]]


def logits_in_makelm(folder):
    with trusting([folder]), torch.no_grad():
        if folder.name.startswith("glue"):
            model = load_model(transformers.AutoModelForSequenceClassification, folder)[0]
            return model.eval()(torch.tensor([IDS])).logits[0]
        text = load_text_model(folder)
        ids = torch.tensor([text.codec.with_virtual(IDS)])
        return text.model.eval()(**model_input(text.model, ids)).logits[0, -1]


_PLAIN = """
import json, re, sys, torch
found = {}
for folder in sys.argv[1:]:
    exec(re.search(r"(?s)```python\\n(.*?)```", open(f"{folder}/README.md").read())[1])
    assert tokenizer("the cat").input_ids
    logits = model.eval()(input_ids=torch.tensor([%s])).logits[0]
    found[folder] = (logits[-1] if logits.dim() == 2 else logits).tolist()
assert not any(name.startswith("makelm") for name in sys.modules)
json.dump(found, open("logits.json", "w"))
"""


@pytest.mark.studies
def test_the_card_s_code_loads_each_model_without_makelm_or_the_workdir(study, exported, tmp_path):
    expected = {name: logits_in_makelm(study.model(name)) for name in MODELS}
    away = study.folder.rename(study.folder.with_name("away"))
    try:
        done = subprocess.run(
            [sys.executable, "-c", _PLAIN % IDS, *MODELS], cwd=exported, capture_output=True,
            text=True, env=os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"},
        )  # fmt: skip
    finally:
        away.rename(study.folder)
    assert done.returncode == 0, done.stderr
    for name, logits in json.loads((exported / "logits.json").read_text()).items():
        torch.testing.assert_close(torch.tensor(logits), expected[name], rtol=1e-4, atol=1e-5)
    assert not torch.allclose(expected["lora"], expected["sine"], atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_it_has_no_link_no_private_file_and_no_path(study, exported, name):
    readable = (exported / name).stat().st_mode & 0o666
    for path in (exported / name).rglob("*"):
        assert not path.is_symlink() and path.name != "notes.md"
        if path.is_file():
            assert path.stat().st_mode & 0o777 == readable, path
            assert os.fsencode(study.folder) not in path.read_bytes(), path


def test_a_tokenizer_that_qwen_s_rules_would_overrule_gets_its_own_folder(study, tmp_path):
    assert export(study, "qwen", tmp_path) == 0
    scope, text = {"folder": str(tmp_path)}, "the cat's 123 apples.\n\nA dog"
    exec(re.search(r"(?s)```python\n(.*?)```", card_of(tmp_path))[1], scope)
    assert scope["tokenizer"].name_or_path == str(tmp_path / "tokenizer")
    assert scope["tokenizer"](text).input_ids == load_hf_tokenizer(tmp_path)(text).input_ids


def test_the_card_has_the_scores_of_its_own_seed_and_not_of_a_snapshot(study, exported):
    card, own = card_of(exported / "gpt-pretrain_seed=1"), {"pretrain_seed": 1}

    def value(digits, **where):
        (row,) = study.rows(**own, **where)
        return f"{float(row['value']):.{digits}f}"

    assert [line[2] for line in table(card, "## Scores")] == [
        value(4, entry="gpt", metric="loss"),
        value(2, entry="lm", metric="perplexity", pretrain_step="final"),
        value(4, entry="lm", metric="bits_per_byte", pretrain_step="final"),
    ]
    (tuned,) = table(card, "After fine-tuning")
    assert tuned[2].startswith(value(2, entry="glue", metric="accuracy", selected=True))


def test_the_card_of_a_tuned_model_has_both_trainings(study, exported):
    card = card_of(exported / "glue-pretrain_seed=1")
    (winner,) = study.rows(entry="glue", pretrain_seed=1, selected=True)
    tuning = study.manifests()[winner["key"]]
    assert yaml.safe_load(card.split("---")[1])["pipeline_tag"] == "text-classification"
    assert "best of 2 configurations by validation accuracy" in card
    origins = [line[2].split()[0] for line in table(card, "## Data")]
    assert origins == ["corpus.txt", "corpus.txt", "train.tsv"]
    tokens = [line[1] for line in table(card, "## Compute")]
    assert tokens == [f"{4 * 8 * 32:,}", f"{tuning['result']['tokens']:,}"]
    blocks = [yaml.safe_load(text) for text in re.findall(r"(?s)```yaml\n(.*?)```", card)]
    first, last = (block for block in blocks if "learning_rate" in block)
    assert (first["seed"], last["learning_rate"]) == (1, float(winner["learning_rate"]))
    assert r"Made \| up &lt;b>text" in card


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("/home/ann/code/net.py:Net", "net.py:Net"),
        ("sft: ~/models/llama (seed=0)", "sft: llama (seed=0)"),
        ("https://ann:secret@host.example/a/b.zip?token=secret", "https://host.example/a/b.zip"),
        ("hf://acme/t5", "hf://acme/t5"),
        ("<s>{prompt}</s> yes/no", "<s>{prompt}</s> yes/no"),
    ],
)
def test_a_card_tells_nothing_of_its_owner(written, shown):
    assert _public({"a": [written], "unset": None}) == {"a": [shown]}


@pytest.mark.parametrize(
    ("model", "message"),
    [("gpt", "Name one: gpt-pretrain_seed=0, gpt-pretrain_seed=1."), ("sin", "mean 'sine'?")],
)
def test_a_wrong_name_gets_the_right_ones(study, tmp_path, capsys, model, message):
    assert export(study, model, tmp_path / "out") == 2
    assert message in capsys.readouterr().err


def test_only_hidden_files_may_be_in_the_folder(study, tmp_path, capsys):
    (tmp_path / ".gitattributes").write_text("kept")
    assert export(study, study.model("sine"), tmp_path) == 0
    assert (tmp_path / ".gitattributes").read_text() == "kept"
    assert export(study, "lora", tmp_path) == 2
    assert "is not an empty folder" in capsys.readouterr().err
    assert card_of(tmp_path).count("# sine\n") == 1


@pytest.mark.parametrize(
    ("model", "message"), [("virtual", "has changed since the tuning"), ("lora", "is damaged")]
)
def test_other_weights_beneath_an_adapter_are_refused(study, tmp_path, capsys, model, message):
    weights = study.model(model) / "base" / "model.safetensors"
    before, times = weights.read_bytes(), weights.stat()
    weights.write_bytes(before[:-1] + bytes([before[-1] ^ 1]))
    try:
        assert export(study, model, tmp_path / "out") == 2
    finally:
        weights.write_bytes(before)
        os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_workdir_copied_without_links_gives_the_same_folder(study, exported, tmp_path):
    name, copy = "glue-pretrain_seed=1", shutil.copytree(study.workdir, tmp_path / "copy")
    assert export(study, copy / "results" / "models" / name, tmp_path / "out") == 0
    for file in ("README.md", "model.safetensors"):
        assert (tmp_path / "out" / file).read_bytes() == (exported / name / file).read_bytes()


@pytest.fixture(scope="module")
def mixed_card(tmp_path_factory):
    """Of a model that has one corpus, though its step reads three more texts."""
    folder = tmp_path_factory.mktemp("mixed")
    datasets = {"text": {"path": "corpus.txt", "filters": ["decontaminate"]}}
    for seed, name in enumerate(("unused", "scored", "benchmark"), 1):
        datasets[name] = {"path": write_corpus(folder / f"{name}.txt", 60, seed).name}
    gpt = tiny_gpt(corpus=["text", "unused"], corpus_weights=[1, 0], validation_corpus="scored")
    gpt["tokenizer"]["corpus"] = "text"
    evaluate = {"lm": tiny_lm(dataset="benchmark", max_examples=1)}
    project = Project(folder, datasets=datasets, pretrain={"gpt": gpt}, evaluate=evaluate)
    project.run(activation_checkpointing=True)
    assert export(project, "gpt", folder / "out") == 0
    return project, card_of(folder / "out")


def test_the_card_s_data_is_what_the_model_was_trained_on(mixed_card):
    lines = table(mixed_card[1], "## Data")
    assert {line[1].partition(":")[0]: re.findall(r"\w+\.txt", line[2]) for line in lines} == {
        "tokenizer": ["corpus.txt"],
        "corpus": ["corpus.txt"],
        "corpus of weight 0, not trained on": ["unused.txt"],
        "validation corpus": ["scored.txt"],
    }


def test_the_hub_is_told_only_of_datasets_that_were_trained_on(mixed_card, monkeypatch):
    project, _ = mixed_card
    model = find_model("gpt", project.workdir, None)
    manifest = model.results.stored.manifest

    def as_if_from_the_hub(step):
        found = manifest(step)
        if path := found.inputs.get("corpus", {}).get("path"):
            found = replace(found, settings={"repo": Path(path).stem, "subset": None})
        return found

    monkeypatch.setattr(model.results.stored, "manifest", as_if_from_the_hub)
    assert _metadata(model, model.folder)["datasets"] == ["corpus"]


def test_the_card_s_flops_are_the_table_s_even_with_recomputation(mixed_card):
    project, card = mixed_card
    (row,) = project.rows(entry="gpt")
    assert table(card, "## Compute")[0][2] == f"{float(row['flops']):.2e}"
