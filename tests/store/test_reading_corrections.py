"""Of what an earlier release read, only what it misread is read again."""

import json

import pytest
from support.instructions import scored_sft
from support.studies import Project, tiny_bert, tiny_glue

from makelm.store.corrections import missed_correction
from makelm.store.execute import Executor
from makelm.store.manifest import read_manifest

SOUND = "It is fine.,1\nBuy it now!,0\nSee you soon.,1\nWin big today!,0\n"


def missed(project, kind, **result):
    """The correction for a step of this kind, had a release without any stored it so."""
    plan = project.plan()
    steps = [step for step in plan.graph.steps.values() if step.kind.stage == "preprocess"]
    for step in steps:
        Executor(plan.store).run(step)
    step = next(step for step in steps if step.kind.name == kind)
    path = plan.store.folder(step.output()) / "manifest.json"
    assert missed_correction(step, read_manifest(path), plan.store) is None
    stored = json.loads(path.read_text())
    path.write_text(json.dumps(stored | {"corrections": [], "result": stored["result"] | result}))
    correction = missed_correction(step, read_manifest(path), plan.store)
    return correction and correction.name


def own_task(folder, content, **task):
    (folder / "own.csv").write_text(content)
    tasks = {"own": {"train": "own.csv", "validation": "own.csv", **task}}
    entry = tiny_glue(models=["hf://acme/bert"], dataset=None, tasks=None, custom_tasks=tasks)
    return Project(folder, finetune={"glue": entry})


@pytest.mark.parametrize(
    ("rows", "correction"),
    [
        ('"Score, 1\nand no more",0\n', "csv-cell-split"),
        ('"Two\nlines",0\n', None),
        ('"Slow, dull",0\n', None),
    ],
)
def test_only_csv_with_a_cell_that_reads_as_rows_is_read_again(tmp_path, rows, correction):
    assert missed(own_task(tmp_path, "text,label\n" + rows + SOUND), "task") == correction
    (tmp_path / "rows.csv").write_text("prompt,completion\n" + rows + SOUND)
    entry = scored_sft(dataset=None, validation="rows.csv", models=["hf://acme/gpt"])
    assert missed(Project(tmp_path, evaluate={"sft": entry}), "sft_rows") == correction


@pytest.mark.parametrize(
    ("found", "listed", "correction"),
    [
        (["-1", "0", "1", "2"], None, "unlabelled-rows-as-class"),
        (["-1", "0", "1", "2"], ["-1", "0", "1", "2"], None),
        (["-1", "0", "1"], None, None),
        (["['a', 'b']", "['a']"], None, "lists-as-classes"),
        (["[NEG]", "[POS]"], None, None),
    ],
)
def test_only_labels_that_are_no_classes_are_named(tmp_path, found, listed, correction):
    project = own_task(tmp_path, "text,label\n" + SOUND, labels=listed)
    assert missed(project, "task", labels=found) == correction


@pytest.mark.parametrize(
    ("word", "tokenizer", "correction"),
    [
        ("दूध", {}, "stripped-marks"),
        ("दूध", {"lowercase": False}, None),
        ("दूध", {"train": "bpe"}, None),
        ("молоко", {}, None),
    ],
)
def test_only_shards_that_lost_marks_are_made_again(tmp_path, word, tokenizer, correction):
    entry = tiny_bert(tokenizer={"train": "wordpiece", "vocab_size": 300, **tokenizer})
    project = Project(tmp_path, pretrain={"bert": entry})
    project.corpus.write_text("".join(f"{word} {number}\n\n" for number in range(20)))
    assert missed(project, "shards") == correction
