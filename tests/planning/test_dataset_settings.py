"""Each setting of a dataset, from each kind of source, is obeyed, refused or named as idle."""

import hashlib
import io
import json
import shutil
import zipfile

import pytest
from support.gpt import tiny_gpt
from support.hub_server import parquet_bytes
from support.instructions import NI_SAMPLES, scored_ni, scored_sft
from support.loopback import FileServer
from support.studies import Project, tiny_bert, tiny_glue

from makelm.benchmarks.glue.examples import load_examples
from makelm.benchmarks.ni.instances import load_tasks
from makelm.config.datasets import SOURCES, Dataset
from makelm.config.resources import Resources
from makelm.data.corpus.documents import Reading
from makelm.errors import UserError
from makelm.store.execute import Executor

VALUES = {
    "subset": "mrpc", "revision": "v2", "split": "test", "sha256": "0" * 64, "note": "Mind this.",
    "documents": "lines", "text_column": "title", "encoding": "cp1250", "max_documents": 3,
    "max_words": 3, "deduplicate": True, "files": 2, "max_tokens": "1k",
    "filters": [{"kind": "length", "options": {"max_words": 3}}],
}  # fmt: skip
SETTINGS = [name for name in Dataset.model_fields if name not in SOURCES]
POLISH = "To był świetny film"
TEXTS = [f"café {n % 5}{' and more' * (n % 5 > 2)}\nit goes on"[: 8 + n % 5 * 9] for n in range(9)]
READERS = ("filter", "shards", "task", "sft_rows", "ni_instances")
CONSUMERS = {
    "corpus": {"pretrain": {"one": tiny_gpt(corpus="data", tokenizer="./words")}},
    "glue": {"finetune": {"one": tiny_glue(dataset="data", models=["hf://acme/bert"])}},
    "sft": {"evaluate": {"one": scored_sft(dataset="data", models=["hf://acme/gpt"])}},
    "ni": {"evaluate": {"one": scored_ni(dataset="data", models=["copy_input"])}},
}
FILES = {
    "corpus": ["corpus.txt", "corpus.jsonl", "corpus.parquet", "marked.txt"],
    "glue": ["tsv", "parquet"],
    "sft": ["rows.csv", "rows.parquet"],
    "ni": ["ni"],
}
OTHER_SOURCES = [
    {"hf": "acme/data"},
    {"url": "https://example.org/data.zip", "sha256": "1" * 64},
    {"builtin": "python-docs"},
    {"megatron": "pair"},
]


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    columns = {"text": TEXTS, "title": [text[::-1] for text in TEXTS]}
    labelled = {"sentence": TEXTS, "label": [n % 2 for n in range(9)]}
    tsv = "sentence\tlabel\ncafé\t1\ndull\t0\n"
    contents = {
        "corpus.txt": "\n\n".join(TEXTS),
        "marked.txt": "\ufeff" + "\n\n".join(TEXTS),
        "corpus.jsonl": "".join(
            json.dumps({"text": text, "title": text[::-1]}, ensure_ascii=False) + "\n"
            for text in TEXTS
        ),
        "corpus.parquet": parquet_bytes(columns),
        "rows.csv": "prompt,completion\ncafé 1,a\ncafé 2,b\ncafé 3,c\n",
        "rows.parquet": parquet_bytes({"prompt": TEXTS, "completion": TEXTS}),
        **{f"tsv/SST-2/{split}.tsv": tsv for split in ("train", "dev")},
        **{f"parquet/SST-2/{split}.parquet": parquet_bytes(labelled) for split in ("train", "dev")},
        "words/vocab.txt": "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncafe\nand\nit\n0\n1\n2\n3\n4\n",
        "pair.bin": "", "pair.idx": "",
    }  # fmt: skip
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    shutil.copytree(NI_SAMPLES, tmp_path / "ni")
    for path in tmp_path.glob("ni/tasks/*.json"):
        task = json.loads(path.read_text()) | {"Definition": ["café"]}
        path.write_text(json.dumps(task, ensure_ascii=False))
    return project


def plan(project, consumer, dataset):
    project.study = {"datasets": {"data": dataset}, **CONSUMERS[consumer]}
    return project.plan()


def read(planned):
    """Run the steps that read data, and return their folders."""
    executor, folders = Executor(planned.store, Resources(threads=1)), []
    for step in planned.graph.steps.values():
        if step.kind.name in (*READERS, "url"):
            executor.run(step)
            folders.append(planned.store.folder(step.output()))
    return folders


def effect(project, consumer, dataset, *, run):
    planned = plan(project, consumer, dataset)
    steps = list(planned.graph.steps.values())[:-1]
    notes = [table.notes for table in planned.graph.outline.tables]
    if not run:
        return notes, [(step.key, step.settings) for step in steps]
    manifests = (json.loads((one / "manifest.json").read_text()) for one in read(planned))
    return notes, [manifest["outputs"] for manifest in manifests]


def assert_not_ignored(project, caplog, consumer, source, setting, *, run):
    changed = source | {setting: VALUES[setting]}
    try:
        after = effect(project, consumer, changed, run=run)
    except UserError:
        return
    is_named = any(setting in line and "no effect" in line for line in caplog.messages)
    assert is_named != (after != effect(project, consumer, source, run=run))


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(("consumer", "path"), [(c, p) for c in FILES for p in FILES[c]])
def test_a_setting_of_local_files_changes_what_is_read(project, caplog, consumer, path, setting):
    assert_not_ignored(project, caplog, consumer, {"path": path}, setting, run=True)


@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("source", OTHER_SOURCES, ids=lambda source: next(iter(source)))
def test_a_setting_of_another_source_reaches_the_reader(project, caplog, consumer, source):
    for setting in SETTINGS:
        caplog.clear()
        assert_not_ignored(project, caplog, consumer, source, setting, run=False)


def test_every_source_is_tried_and_corpus_readers_know_every_setting_they_get():
    assert {"path", *(next(iter(source)) for source in OTHER_SOURCES)} == set(SOURCES)
    given = Dataset(path="x", encoding="utf-8", max_documents=1, max_words=1).reading()
    assert vars(Reading.from_settings(given)) == given


def write_polish(folder, encoding):
    for split in ("train", "dev"):
        (folder / f"tsv/SST-2/{split}.tsv").write_bytes(
            f"sentence\tlabel\n{POLISH}\t1\ndull\t0\n".encode(encoding)
        )


def test_glue_files_are_read_in_their_encoding_also_from_an_archive(project):
    write_polish(project.folder, "cp1250")
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as packed:
        for path in project.folder.glob("tsv/*/*"):
            packed.write(path, f"SST-2/{path.name}")
    with FileServer() as server:
        server.files["/glue.zip"] = archive.getvalue()
        checksum = hashlib.sha256(archive.getvalue()).hexdigest()
        for source in ({"path": "tsv"}, {"url": f"{server.url}/glue.zip", "sha256": checksum}):
            folder = read(plan(project, "glue", source | {"encoding": "cp1250"}))[-1]
            assert load_examples(folder, "validation").first[0] == POLISH


@pytest.mark.parametrize(("own", "shared"), [("cp1250", None), (None, "cp1250"), ("cp1250", "gbk")])
def test_a_custom_task_has_its_own_encoding_or_that_of_its_dataset(project, own, shared):
    write_polish(project.folder, "cp1250")
    task = {"train": "tsv/SST-2/train.tsv", "validation": "tsv/SST-2/dev.tsv", "encoding": own}
    entry = tiny_glue(models=["hf://acme/bert"], tasks=["own"], custom_tasks={"own": task})
    datasets = {"glue": {"path": "tsv", "encoding": shared}}
    project.study = {"datasets": datasets, "finetune": {"one": entry}}
    assert load_examples(*read(project.plan()), "train").first[0] == POLISH


def test_ni_tasks_are_read_in_their_encoding(project):
    for path in project.folder.glob("ni/tasks/*.json"):
        path.write_bytes(path.read_text().replace("café", POLISH).encode("cp1250"))
    (folder,) = read(plan(project, "ni", {"path": "ni", "encoding": "cp1250"}))
    assert {task.definition for task in load_tasks(folder)} == {POLISH}


@pytest.mark.parametrize(
    ("text", "saved_as", "named", "keeps_key"),
    [
        ("café", "utf-8", "UTF8", True),
        ("cafe", "ascii", "cp1250", True),
        ("café", "cp1252", "cp1252", True),
        ("café", "cp1252", "latin-1", True),
        ("café", "utf-16", "utf-16", True),
        ("był", "cp1250", "cp1250", False),
        ("café", "utf-8", "cp1252", False),
    ],
)
def test_an_encoding_enters_keys_only_if_it_changes_the_text(
    project, text, saved_as, named, keeps_key
):
    for path in project.folder.glob("tsv/*/*"):
        path.write_bytes(f"sentence\tlabel\n{text}\t1\ndull\t0\n".encode(saved_as))
    datasets = ({"path": "tsv"}, {"path": "tsv", "encoding": named})
    before, after = (list(plan(project, "glue", one).graph.steps)[:-1] for one in datasets)
    assert (before == after) == keeps_key


def test_an_idle_setting_is_named_with_its_line_unless_some_arm_uses_it(project, caplog):
    entry = tiny_glue(lora={"rank": 2}, matrix={"method": ["all_weights", "lora"]})
    project.study |= {
        "pretrain": {"bert": tiny_bert(steps=None, epochs=1)},
        "finetune": {"glue": entry},
    }
    project.plan()
    del entry["matrix"]
    entry["per_task"] = {"sst2": {"method": "lora"}}
    project.plan()
    assert not caplog.messages
    del entry["per_task"]
    project.plan()
    (warning,) = caplog.messages
    assert warning.endswith("glue.lora: this has no effect on 'glue': it is for 'method: lora'.")


@pytest.mark.parametrize(
    ("written", "hint"),
    [
        ("corpus.txt", "'corpus.txt' is not the prefix of a .bin/.idx pair. For text use 'path'"),
        ("tsv", "For text use 'path'"),
        ("pairs", "Name one, as in 'pairs/wiki'"),
        ("pari", "Did you mean 'pair.bin'"),
    ],
)
def test_what_is_no_megatron_pair_gets_a_cure_that_helps(project, written, hint):
    (project.folder / "pairs").mkdir()
    (project.folder / "pairs/wiki.idx").touch()
    with pytest.raises(UserError, match=hint):
        plan(project, "corpus", {"megatron": written})
