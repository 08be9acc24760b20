"""Budgets under `wsd` share a trunk, and each run equals that run made alone."""

import gzip
import itertools
import math
from pathlib import Path
from unittest import mock

import pytest
from support.gpt import tiny_gpt
from support.interruptions import count_updates, fail_after
from support.studies import Project, tiny_bert, write_corpus
from support.vaes import tiny_vae, vae_project

from makelm.config.training import Schedule
from makelm.errors import UserError
from makelm.launch.jobs import Capacity, make_jobs
from makelm.launch.profile import find_profile, read_profile
from makelm.results.lineage import own_work
from makelm.store.store import Store
from makelm.training.optimizers import make_schedule
from makelm.workdir.estimate import estimate_cost
from makelm.workdir.garbage import find_garbage, remove_garbage

WSD = {"kind": "wsd", "warmup_steps": 2}
TOKENS_PER_UPDATE = 8 * 32
PROFILE = read_profile(find_profile("local"))


def ladder(folder, budgets, entry=tiny_gpt, **changes):
    gpt = entry(steps=None, **{"schedule": WSD, "matrix": {"steps": budgets}} | changes)
    return Project(folder, pretrain={"gpt": gpt})


def digests(project):
    """Of all outputs and the result."""
    return {key: step["digest"] for key, step in project.manifests("pretrain").items()}


def estimated_updates(project):
    steps = estimate_cost(project.plan(), PROFILE).steps.values()
    return sum(step.tokens for step in steps) / TOKENS_PER_UPDATE


def counted_updates(project):
    manifests = project.plan().manifests.values()
    return sum(tokens for _, tokens, _ in own_work(manifests)) / TOKENS_PER_UPDATE


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    project = ladder(tmp_path_factory.mktemp("unbroken"), [5, 10])
    assert count_updates(project) == 11
    return digests(project)


@pytest.mark.parametrize(("shape", "last"), [("linear", 0.05), ("sqrt", 1 - math.sqrt(0.95))])
def test_wsd_rises_holds_and_cools_down(shape, last):
    schedule = Schedule(kind="wsd", warmup_steps=10, cooldown_shape=shape)
    rate = make_schedule(schedule, 1.0, 100)
    assert [rate(n) for n in (0, 5, 10, 80, 99, 100)] == pytest.approx([0, 0.5, 1, 1, last, 0])
    timed = make_schedule(Schedule(kind="wsd"), 1.0, 0.5, timed=True)
    assert [timed(0.39), timed(0.45)] == pytest.approx([1, 0.5])


@pytest.mark.parametrize("entry", [tiny_gpt, pytest.param(tiny_bert, marks=pytest.mark.studies)])
def test_each_budget_equals_its_run_made_alone(tmp_path, entry):
    def project_of(name, budgets):
        project = ladder(tmp_path / name, budgets, entry, snapshots=[3], corpus=["text", "other"])
        write_corpus(project.folder / "other.txt", 100, seed=1)
        project.study["datasets"]["other"] = {"path": "other.txt"}
        return project

    shared, alone = project_of("shared", [20, 5, 10]), {}
    assert estimated_updates(shared) == count_updates(shared) == 16 + 4 + 2 + 1
    assert counted_updates(shared) == 23
    for steps in (10, 20):
        project = project_of(str(steps), [steps])
        assert count_updates(project) == steps
        alone |= digests(project)
        assert int(shared.rows(steps=steps)[0]["tokens_trained"]) == steps * TOKENS_PER_UPDATE
    assert len(alone) == 2 and alone.items() < digests(shared).items()


def test_a_raised_budget_goes_on_from_the_trunk_which_gc_keeps(tmp_path, unbroken):
    project = ladder(tmp_path, [5])
    project.run()
    store = Store(project.workdir)
    project.study["pretrain"]["gpt"]["matrix"]["steps"] = [10]
    assert estimated_updates(project) == count_updates(project) == 6
    assert digests(project) == unbroken
    assert counted_updates(project) == 10
    remove_garbage(store, garbage := find_garbage(store))
    assert garbage.trunk_bytes and len(digests(project)) == 1
    project.study["pretrain"]["gpt"]["matrix"]["steps"] = [15]
    assert count_updates(project) == 15 - 8
    remove_garbage(store, find_garbage(store, trunks=True))
    project.study["pretrain"]["gpt"]["matrix"]["steps"] = [16]
    assert estimated_updates(project) == 16


def test_gc_keeps_the_trunk_of_the_last_run_while_the_file_says_otherwise(tmp_path):
    project = ladder(tmp_path, [5])
    project.run()
    store, gpt = Store(project.workdir), project.study["pretrain"]["gpt"]
    gpt["learning_rate"] = 0.01
    project.save()
    remove_garbage(store, find_garbage(store))
    del gpt["learning_rate"]
    gpt["matrix"]["steps"] = [10]
    assert count_updates(project) == 6


def test_a_reused_run_brings_its_trunk_along(tmp_path):
    project, alone = ladder(tmp_path, [5], snapshots=[2]), ladder(tmp_path / "alone", [10])
    project.run()
    for each in (project, alone):
        packed = gzip.compress(each.corpus.read_bytes(), mtime=0)
        each.corpus.with_suffix(".txt.gz").write_bytes(packed)
        each.study["datasets"]["text"]["path"] = "corpus.txt.gz"
    assert count_updates(project) == 0
    remove_garbage(store := Store(project.workdir), find_garbage(store))
    project.study["pretrain"]["gpt"]["matrix"]["steps"] = [5, 10]
    assert count_updates(project) == 6 and counted_updates(project) == 11
    alone.study = project.study
    alone.run()
    assert digests(project) == digests(alone)


def test_a_snapshot_from_a_broken_cooldown_stays_off_the_trunk(tmp_path):
    schedule = WSD | {"cooldown_fraction": 0.5}
    project = ladder(tmp_path, [8], schedule=schedule, snapshots=[6], checkpoint_interval=99)
    fail_after(project, 7)
    project.run()
    # Longer runs would carry it along, and hand it out as their own.
    assert not list(project.workdir.glob("store/trunks/*/*/*/snapshot-6"))


def test_gc_frees_a_trunk_that_no_study_has(tmp_path):
    project = ladder(tmp_path, [5])
    project.run()
    (old,) = project.workdir.glob("store/trunks/*")
    project.study["pretrain"]["gpt"]["learning_rate"] = 0.01
    assert count_updates(project) == 5
    unused = [item.path for item in find_garbage(Store(project.workdir)).unused]
    assert [path for path in unused if path.parent.name == "trunks"] == [old]


@pytest.mark.studies
def test_a_trunk_is_passed_over_if_damaged_redone_or_short_of_a_snapshot(tmp_path, unbroken):
    project = ladder(tmp_path, [5])
    project.run()
    (checkpoint,) = project.workdir.glob("store/trunks/*/*/*/*.pt")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9] + b"different")
    project.study["pretrain"]["gpt"]["matrix"]["steps"] = [5, 10]
    assert count_updates(project) == 10 and digests(project) == unbroken
    project.study["pretrain"]["gpt"]["matrix"]["steps"] = [10]
    project.run(redo=["pretrain"])
    assert "inherited" not in project.manifests()[project.rows()[0]["key"]]["measurements"]
    project.study["pretrain"]["gpt"]["snapshots"] = [9]
    assert count_updates(project) == 2
    project.study["pretrain"]["gpt"]["snapshots"] = [3]
    assert count_updates(project) == 10


@pytest.mark.parametrize("after", [3, 4, 9])
def test_a_break_in_a_trunk_or_branch_repeats_no_update(tmp_path, unbroken, after):
    project = ladder(tmp_path, [5, 10], checkpoint_interval=1)
    fail_after(project, after)
    assert count_updates(project) == 11 - after
    assert digests(project) == unbroken and counted_updates(project) == 11


def test_a_break_before_a_checkpoint_is_shared_loses_nothing(tmp_path, unbroken):
    project = ladder(tmp_path, [5, 10])
    rename = Path.rename

    def cut(path, target):
        if "trunks" in path.parts:
            raise KeyboardInterrupt
        return rename(path, target)

    with mock.patch.object(Path, "rename", cut), pytest.raises(KeyboardInterrupt):
        project.run()
    assert count_updates(project) == 11 - 4 and digests(project) == unbroken
    assert not list(project.workdir.glob("store/trunks/*/*/.*"))


def test_the_jobs_of_a_trunk_wait_for_each_other_and_share_the_cores(tmp_path):
    plan = ladder(tmp_path, [20, 5, 10], seeds=[0, 1]).plan()
    jobs = [job for job in make_jobs(plan, PROFILE, Capacity(4)) if job.rule == "pretrain_model"]
    for seed in (0, 1):
        own = [job for job in jobs if job.steps[0].settings["seed"] == seed]
        assert [job.steps[0].settings["steps"] for job in own] == [5, 10, 20]
        assert all(first.name in later.parents for first, later in itertools.pairwise(own))
    assert {job.resources.threads for job in jobs} == {2}


def test_what_depends_on_the_budget_shares_nothing(tmp_path, caplog):
    assert not ladder(tmp_path, [5, 10], schedule="wsd").plan().waits
    assert "With 'warmup_steps' they would share a trunk" in caplog.text
    vae = tiny_vae(steps=None, schedule=WSD, matrix={"steps": [5, 10]})  # The weight of its KL.
    assert not vae_project(tmp_path, pretrain={"vae": vae}).plan().waits


@pytest.mark.studies
@pytest.mark.parametrize(
    ("unit", "budgets", "column"),
    [
        ("tokens", ["1.5k", "3k"], lambda row: float(row["tokens_trained"])),
        ("flops", ["150M", "0.3B"], lambda row: float(row["model_flops"])),
        (
            "tokens_per_parameter",
            [0.1, 0.2],
            lambda row: float(row["tokens_trained"]) / float(row["parameters"]),
        ),
    ],
)
def test_other_budgets_are_met_share_a_trunk_and_take_snapshots(tmp_path, unit, budgets, column):
    project = ladder(tmp_path, [], matrix={unit: budgets}, snapshots=[2])
    estimate, updates = estimated_updates(project), count_updates(project)
    steps = [int(row["tokens_trained"]) // TOKENS_PER_UPDATE for row in project.rows()]
    assert updates == steps[1] + 1 and estimate == pytest.approx(updates, abs=2)
    for row, count in zip(project.rows(), steps, strict=True):
        step = project.manifests()[row["key"]]
        assert column(row) * (count - 1) / count < step["settings"][unit] <= column(row)
        assert step["result"]["snapshots"] == {"2": 2 * TOKENS_PER_UPDATE}
        assert "snapshot-2/model.safetensors" in step["outputs"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": "2m"}, "Write it as 2000000, 2e6 or 2M"),
        ({"tokens": "1k", "snapshots": [4]}, "before the last, 4"),
        ({"flops": "1M", "snapshots": [4]}, "its budget comes to 1 steps"),
        ({"flops": 1e9, "tokens": 5}, "not both"),
    ],
)
def test_a_wrong_budget_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        Project(tmp_path, pretrain={"gpt": tiny_gpt(steps=None, **changes)}).run()


def continued(tmp_path, checkpoint, **changes):
    """For each continued run: its parent's rate and seed, and its own seed."""
    first = tiny_gpt(matrix={"learning_rate": [1e-3, 1e-2]}, seeds=[0, 1])
    more = tiny_gpt(tokenizer=None, **changes) | {"model": {"checkpoint": checkpoint}}
    steps = Project(tmp_path, pretrain={"gpt": first, "more": more}).plan().graph.steps
    runs = (step for step in steps.values() if "model" in step.inputs)
    pairs = ((steps[run.inputs["model"].key].settings, run.settings) for run in runs)
    return sorted((had["learning_rate"], had["seed"], own["seed"]) for had, own in pairs)


def test_a_continued_run_names_an_arm_and_pairs_its_seeds(tmp_path):
    assert continued(tmp_path, "gpt/learning_rate=1e-2") == [(0.01, 0, 0), (0.01, 1, 1)]
    assert continued(tmp_path, "gpt/learning_rate=0.01", seeds=1) == [(0.01, 1, 1)]
    paired = continued(tmp_path, "gpt", pair_seeds=True)
    assert paired == [(rate, seed, seed) for rate in (0.001, 0.01) for seed in (0, 1)]
    assert len(continued(tmp_path, "gpt", seeds=[0, 1])) == 8  # As stored studies have it.
    for checkpoint, changes, message in [
        ("gpt/learning_rat=0.01", {}, "Did you mean 'learning_rate'"),
        ("gpt/learning_rate=3", {}, "no arm with learning_rate=3"),
        ("gpt/learning_rate=0.01", {"seeds": [2]}, "no seed 2 to pair with"),
    ]:
        with pytest.raises(UserError, match=message):
            continued(tmp_path, checkpoint, **changes)
