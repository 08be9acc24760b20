"""Tuning, selecting, scoring and submitting, on tiny models."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.studies import SAMPLES, Project, tiny_bert, tiny_glue

from makelm.benchmarks.glue.settings import Tuning
from makelm.benchmarks.glue.tasks import ALL_TASKS
from makelm.errors import UserError
from makelm.training.subsets import train_and_holdout

LEARNS = {"steps": 150, "batch_size": 16, "learning_rate": 1e-2}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A model that has learnt the sample sentiment task."""
    project = Project(
        tmp_path_factory.mktemp("tuned"),
        datasets={"text": {"path": "reviews.txt", "documents": "lines"}},
        pretrain={"bert": tiny_bert(tokenizer={"train": "wordpiece", "vocab_size": 1000})},
        finetune={"glue": tiny_glue(**LEARNS)},
    )
    shutil.copy(SAMPLES / "SST-2" / "train.tsv", project.folder / "reviews.txt")
    project.run()
    return project


def scoring(folder, model, **changes):
    entry = {
        "benchmark": "glue",
        "dataset": "glue",
        "models": [str(model)],
        "tasks": ["sst2"],
        "max_length": 32,
    }
    return Project(folder, evaluate={"scored": entry | changes})


def tuning(folder, tuned, **changes):
    return Project(
        folder, finetune={"glue": tiny_glue(models=[str(tuned.model("bert"))], **changes)}
    )


def examples(project, row, split="validation"):
    (path,) = project.workdir.glob(f"store/*/{row['key']}/examples-{split}.jsonl")
    return [json.loads(line) for line in path.read_text().splitlines()]


def weights(project, row):
    (path,) = project.workdir.glob(f"store/*/{row['key']}/model/model.safetensors")
    return load_file(path)


def test_tuning_learns_and_its_score_is_that_of_its_predictions(tuned):
    (row,) = tuned.rows(entry="glue")
    predicted = examples(tuned, row)
    lines = (SAMPLES / "SST-2" / "dev.tsv").read_text().splitlines()[1:]
    assert [example["label"] for example in predicted] == [int(line[-1]) for line in lines]
    right = sum(example["label"] == example["prediction"] for example in predicted)
    assert float(row["value"]) == pytest.approx(100 * right / len(lines))
    assert float(row["value"]) > 80


def test_a_tuned_models_labels_are_matched_by_name(tuned, tmp_path):
    swapped = shutil.copytree(tuned.model("glue"), tmp_path / "swapped")
    tensors = load_file(swapped / "model.safetensors")
    tensors |= {name: tensors[name].flip(0) for name in ("classifier.weight", "classifier.bias")}
    save_file(tensors, swapped / "model.safetensors")
    config = json.loads((swapped / "config.json").read_text())
    config |= {"id2label": {0: "POSITIVE", 1: "NEGATIVE"}, "label2id": None}
    (swapped / "config.json").write_text(json.dumps(config))
    project = scoring(tmp_path, swapped)
    project.run()
    assert project.rows()[0]["value"] == tuned.rows(entry="glue")[0]["value"]


@pytest.mark.parametrize(
    ("model", "task", "message"),
    [
        ("glue", "mrpc", "don't fit the task's"),
        ("glue", "stsb", "needs 1"),
        ("bert", "sst2", "no classifier"),
    ],
)
def test_a_model_for_another_task_is_refused_at_planning(tuned, tmp_path, model, task, message):
    with pytest.raises(UserError, match=message):
        scoring(tmp_path, tuned.model(model), tasks=[task]).plan()


def test_a_model_that_lacks_layers_is_refused_rather_than_filled_at_random(tuned, tmp_path):
    deeper = shutil.copytree(tuned.model("glue"), tmp_path / "deeper")
    config = json.loads((deeper / "config.json").read_text())
    (deeper / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 2}))
    with pytest.raises(UserError, match="lacks 16 of the model's weights"):
        scoring(tmp_path, deeper).run()


def test_selection_takes_the_best_mean_over_seeds_and_passes_over_divergence(tuned, tmp_path):
    rates = [1e-6, 1e-2, 1e12]
    project = tuning(
        tmp_path, tuned, **LEARNS, grid={"learning_rate": rates}, seeds=[0, 1], select_on="holdout"
    )
    project.run()
    assert {float(row["learning_rate"]) for row in project.rows(selected=True)} == {1e-2}
    assert [row["value"] for row in project.rows(status="diverged")] == ["", ""]
    assert "diverged" in (project.workdir / "results" / "glue.md").read_text().lower()
    held = [
        {example["index"] for example in examples(project, row, "holdout")}
        for row in project.rows(split="holdout")
    ]
    assert len(held) == 4
    assert all(indices == held[0] for indices in held)


def test_a_frozen_encoder_keeps_its_weights(tuned, tmp_path):
    project = tuning(tmp_path, tuned, learning_rate=0.1, matrix={"freeze_encoder": [True, False]})
    project.run()
    start = load_file(tuned.model("bert") / "model.safetensors")
    frozen, free = (weights(project, row) for row in project.rows())
    shared = start.keys() & frozen.keys()
    assert len(shared) > 15
    assert all(torch.equal(start[name], frozen[name]) for name in shared)
    assert not torch.equal(
        start["bert.embeddings.LayerNorm.bias"], free["bert.embeddings.LayerNorm.bias"]
    )
    assert frozen["bert.pooler.dense.bias"].any()


def test_starting_from_another_task_keeps_encoder_and_pooler_but_not_the_head(tuned, tmp_path):
    start = {"task": "sst2", "learning_rate": 0.1}
    per_task = {
        "mrpc": {"start_from": start, "learning_rate": 1e-12},
        "sst2": {"learning_rate": 0.1},
    }
    project = tuning(tmp_path, tuned, tasks=["sst2", "mrpc"], per_task=per_task)
    assert sum(step.kind.stage == "finetune" for step in project.run()) == 2
    first, second = (weights(project, project.rows(task=task)[0]) for task in ("sst2", "mrpc"))
    differing = {name for name in first if not torch.allclose(first[name], second[name], atol=1e-6)}
    assert differing == {"classifier.weight", "classifier.bias"}


def test_few_shot_subsets_are_balanced_nested_and_apart_from_the_holdout():
    classes = np.array([0] * 80 + [1] * 20)
    (small, held), (large, same) = (
        train_and_holdout(classes, Tuning(examples_per_label=count, select_on="holdout"))
        for count in (2, 8)
    )
    assert np.bincount(classes[large]).tolist() == [8, 8]
    assert set(small) < set(large)
    assert len(held) == 10 and np.array_equal(held, same) and not set(held) & set(large)
    assert np.bincount(
        classes[train_and_holdout(classes, Tuning(train_fraction=0.1))[0]]
    ).tolist() == [8, 2]
    with pytest.raises(UserError, match="only 20"):
        train_and_holdout(classes, Tuning(examples_per_label=21))


def test_own_files_are_further_tasks_and_can_be_scored_again(tuned, tmp_path):
    # Two kinds of row: with three, a model this narrow merges two, under plain transformers too.
    rows = ["good good film,up,2", "bad bad film,down,-1"]
    (tmp_path / "own.csv").write_text("\n".join(["review,verdict,stars", *rows * 6]))
    files = {"train": "own.csv", "validation": "own.csv", "text_columns": "review"}
    custom = {
        "verdicts": files | {"label_column": "verdict"},
        "stars": files | {"label_column": "stars", "kind": "regression"},
    }
    project = tuning(
        tmp_path,
        tuned,
        dataset=None,
        tasks=None,
        custom_tasks=custom,
        steps=80,
        learning_rate=1e-2,
        dropout=0,
    )
    project.study["evaluate"] = {
        "again": {"benchmark": "glue", "models": ["glue"], "custom_tasks": custom, "max_length": 32}
    }
    project.run()
    scores = [
        {(row["task"], row["metric"]): float(row["value"]) for row in project.rows(entry=entry)}
        for entry in ("glue", "again")
    ]
    assert scores[0] == scores[1]
    assert scores[0]["verdicts", "macro_f1"] == 100
    assert scores[0]["stars", "pearson"] > 95


def write_all_tasks(root):
    for task in ALL_TASKS.values():
        (root / task.name).mkdir(parents=True)
        for split in task.splits:
            is_test = split in task.test_splits
            with (root / task.name / f"{split}.jsonl").open("w") as handle:
                for index in range(task.official_rows[split] if is_test else 6):
                    label = index % len(task.labels) if task.labels else index / 2
                    row = dict.fromkeys(task.text_columns, "a") | {
                        "idx": index,
                        "label": -1 if is_test else label,
                    }
                    handle.write(json.dumps(row) + "\n")


def test_all_nine_tasks_give_the_zip_and_a_missing_test_set_gives_the_reason(
    tuned, tmp_path, monkeypatch
):
    for task in ALL_TASKS.values():
        for split in task.test_splits:
            monkeypatch.setitem(task.official_rows, split, 7 + task.official_rows[split] % 97)
    write_all_tasks(tmp_path / "all")
    project = tuning(tmp_path, tuned, dataset="all", tasks=None)
    project.study["datasets"]["all"] = {"path": "all"}
    project.run()
    assert {row["split"] for row in project.rows(task="mnli")} == {
        "validation_matched",
        "validation_mismatched",
    }
    (path,) = project.workdir.glob("results/*.zip")
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name).decode().splitlines() for name in archive.namelist()}
    assert len(files) == 11
    assert len(files["RTE.tsv"]) == 1 + ALL_TASKS["rte"].official_rows["test"]
    # The same texts, so the diagnostic predictions must be those of the MNLI model.
    assert files["AX.tsv"][:8] == files["MNLI-m.tsv"][:8]
    (tmp_path / "all" / "qqp" / "test.jsonl").unlink()
    assert [step.kind.stage for step in project.run()] == ["report"]
    assert not list(project.workdir.glob("results/*.zip"))
    assert "no test file for QQP" in (project.workdir / "results" / "report.html").read_text()
