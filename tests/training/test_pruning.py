"""Successive halving: survivors equal unpruned runs, and no update is made twice."""

import pytest
from support.gpt import tiny_gpt
from support.instructions import DATASETS, tiny_sft
from support.interruptions import count_updates, fail_after, weight_files
from support.spans import tiny_tagging, write_span_files
from support.studies import SAMPLES, Project, tiny_bert, tiny_glue

from makelm.errors import UserError
from makelm.launch.profile import find_profile, read_profile
from makelm.planning.selection import rungs_of
from makelm.results.lineage import own_work
from makelm.store.store import Store
from makelm.workdir.estimate import estimate_cost
from makelm.workdir.garbage import find_garbage, remove_garbage

GRID = {"learning_rate": [1e-5, 1e-2, 1e-4, 1e-3]}
HALVING = {"factor": 2}
# Four configurations make 2 updates, two of them 2 more, and one the last 4.
PRUNED_UPDATES = 4 * 2 + 2 * 2 + 4


def pretraining(folder, **changes):
    return Project(folder, pretrain={"tried": tiny_gpt(**{"steps": 8, "grid": GRID} | changes)})


def with_snapshots_on_a_trunk(folder, **changes):
    schedule = {"kind": "wsd", "warmup_steps": 1, "cooldown_fraction": 0.6}
    return pretraining(folder, schedule=schedule, snapshots=[1, 6], **changes)


def glue(folder, **changes):
    tried = tiny_glue(steps=8, grid=GRID, tasks=["stsb"], **changes)
    return Project(folder, pretrain={"bert": tiny_bert(steps=1)}, finetune={"tried": tried})


def tagging(folder, **changes):
    tried = tiny_tagging(steps=8, grid=GRID, test="test.conll", level="word", **changes)
    project = Project(folder, pretrain={"bert": tiny_bert(steps=1)}, finetune={"tried": tried})
    write_span_files(folder)
    return project


def instructions(folder, **changes):
    stopping = {"early_stopping": {"patience": 9}, "eval_interval": 1, "method": "lora"}
    tried = tiny_sft(models=["gpt"], steps=8, grid=GRID, **stopping, **changes)
    gpt = tiny_gpt({"max_positions": 512}, steps=1)
    return Project(folder, datasets=DATASETS, pretrain={"gpt": gpt}, finetune={"tried": tried})


def scores(project, **wanted):
    rows = project.rows(entry="tried", **wanted)
    return {(row["learning_rate"], (row["split"], row["metric"])): row["value"] for row in rows}


@pytest.mark.parametrize(
    ("count", "factor", "limit", "rungs"),
    [
        (9, 3, None, [(1 / 9, 3), (1 / 3, 1)]),
        (9, 3, 1, [(1 / 3, 3)]),
        (12, 3, None, [(1 / 9, 4), (1 / 3, 2)]),
        (2, 3, None, [(1 / 3, 1)]),
    ],
)
def test_each_rung_keeps_a_share_for_longer(count, factor, limit, rungs):
    assert rungs_of(count, factor, limit) == rungs


@pytest.mark.parametrize(
    "make",
    [
        pretraining,
        *(
            pytest.param(make, marks=pytest.mark.studies)
            for make in (with_snapshots_on_a_trunk, glue, tagging, instructions)
        ),
    ],
)
def test_survivors_equal_unpruned_runs_and_unpruning_reuses_all_work(tmp_path, make):
    whole, project = make(tmp_path / "whole"), make(tmp_path / "pruned", prune=HALVING)
    before = count_updates(whole) - 4 * 8
    assert count_updates(project) == before + PRUNED_UPDATES
    survivor = scores(project, status="ok")
    assert survivor and survivor.items() <= scores(whole).items()
    assert len({rate for rate, _ in scores(project, status="pruned")}) == 3
    assert scores(project, selected=True) == survivor
    (rate,) = {rate for rate, _ in survivor}
    unpruned = whole.rows(entry="tried", learning_rate=rate)[0]["key"]
    (folder,) = whole.workdir.glob(f"store/*/{unpruned}/")
    assert weight_files(project.model("tried")) == weight_files(folder / "model")
    table = (project.workdir / "results" / "tried.md").read_text()
    assert "after 25% of the updates" in table and "after 50% of the updates" in table

    entries = project.study.get("finetune") or project.study["pretrain"]
    entries["tried"]["prune"] = False
    store = Store(project.workdir)
    project.save()
    remove_garbage(store, find_garbage(store))
    assert count_updates(project) == 4 * 8 - PRUNED_UPDATES
    assert project.rows() == whole.rows()
    assert weight_files(project.model("tried")) == weight_files(whole.model("tried"))


def test_the_best_mean_survives_and_the_estimate_and_the_total_count_what_ran(tmp_path):
    project = pretraining(tmp_path, prune=HALVING, seeds=[0, 1])
    cost = estimate_cost(project.plan(), read_profile(find_profile("local")))
    tokens = 2 * PRUNED_UPDATES * 8 * 32
    assert sum(step.tokens for step in cost.steps.values()) == tokens
    project.run()
    assert sum(own for _, own, _ in own_work(project.plan().manifests.values())) == tokens
    assert [row["learning_rate"] for row in project.rows(status="ok")] == ["0.01", "0.01"]
    assert {row["tokens_trained"] for row in project.rows(status="ok")} == {str(8 * 8 * 32)}
    dropped = {
        row["learning_rate"]: project.manifests()[row["key"]]["result"]["after"]
        for row in project.rows(status="pruned")
    }
    assert dropped == {"1e-05": 0.25, "0.0001": 0.25, "0.001": 0.5}
    # The survivors' checkpoints are gone, and no rung keeps a model beside its own.
    assert len(list(project.workdir.glob("store/trunks/*"))) == 2 * 3
    assert len(list(project.workdir.glob("store/pretrain/*/model"))) == 2


def test_no_configuration_is_dropped_for_a_tie(tmp_path):
    # The first rung's only update has the rate 0, so all four score alike.
    project = pretraining(tmp_path, prune=HALVING, steps=4, schedule={"warmup_steps": 1})
    assert count_updates(project) == 4 * 2 + 2
    assert [row["learning_rate"] for row in project.rows(status="ok")] == ["0.01"]


@pytest.mark.parametrize("after", [3, pytest.param(9, marks=pytest.mark.studies), 13])
def test_a_break_in_a_rung_repeats_no_update(tmp_path, after):
    project = pretraining(tmp_path / "cut", prune=HALVING, checkpoint_interval=1)
    fail_after(project, after)
    assert count_updates(project) == PRUNED_UPDATES - after
    alone = pretraining(tmp_path / "alone", grid={}, learning_rate=1e-2)
    alone.run()
    assert weight_files(project.model("tried")) == weight_files(alone.model("tried"))


@pytest.mark.studies
def test_a_configuration_that_is_pruned_in_one_grid_runs_in_another(tmp_path):
    project = pretraining(tmp_path, prune=HALVING)
    project.run()
    project.study["pretrain"]["tried"]["grid"] = {"learning_rate": [1e-5, 1e-4]}
    assert count_updates(project) == 2 * 2 + 4
    assert [row["learning_rate"] for row in project.rows(status="ok")] == ["0.0001"]


def test_one_more_metric_repeats_no_rung(tmp_path):
    files = {"train": "train.tsv", "validation": "dev.tsv"}
    task = {split: str(SAMPLES / "SST-2" / name) for split, name in files.items()}
    task |= {"kind": "regression", "metrics": ["pearson"]}  # So that the rung is no tie.
    tried = tiny_glue(dataset=None, tasks=None, custom_tasks={"own": task}, steps=8, prune=HALVING)
    tried["grid"] = {"learning_rate": [1e-5, 1e-2]}
    project = Project(tmp_path, pretrain={"bert": tiny_bert(steps=1)}, finetune={"tried": tried})
    assert count_updates(project) == 1 + 2 * 4 + 4
    task["metrics"] = ["pearson", "spearmanr"]
    assert count_updates(project) == 0
    assert project.rows(metric="spearmanr", status="ok")
    remove_garbage(store := Store(project.workdir), find_garbage(store))
    tried["prune"] = False
    assert count_updates(project) == 4


def test_pruning_that_cannot_work_is_refused_or_named(tmp_path, caplog):
    with pytest.raises(UserError, match="'prune' needs to know the steps"):
        pretraining(tmp_path, prune=True, steps=None, hours=1).plan()
    with pytest.raises(UserError, match="write true, false, or a group"):
        pretraining(tmp_path, prune="halving").plan()
    pretraining(tmp_path, prune="yes", grid={}).plan()
    assert "there is no 'grid' to prune" in caplog.text
