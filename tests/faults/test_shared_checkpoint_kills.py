"""SIGKILL at seeded moments of trunks, branches and rungs. The same command then ends the same."""

import random
import shutil

import pytest
from support import kills
from support.gpt import tiny_gpt
from support.studies import Project

from makelm.results.lineage import own_work

pytestmark = pytest.mark.faults

MOMENTS = 4
ENTRIES = {
    "ladder": {"matrix": {"steps": [5, 10]}, "snapshots": [2]},
    "pruned": {"grid": {"learning_rate": [1e-4, 1e-2]}, "prune": {"factor": 2}, "steps": 10},
}
# The first of these rungs ends past the trunk, so both kinds of checkpoint are written.
COOLDOWN = {"ladder": 0.2, "pruned": 0.7}


def project_of(name, folder):
    schedule = {"kind": "wsd", "warmup_steps": 1, "cooldown_fraction": COOLDOWN[name]}
    entry = tiny_gpt(schedule=schedule, checkpoint_interval=2, **ENTRIES[name])
    return Project(folder, pretrain={"gpt": entry})


def ending(project):
    """All outputs and results, and the tokens trained on with shared ones counted once."""
    manifests = project.plan().manifests
    digests = {key: one.digest for key, one in manifests.items() if one.stage != "report"}
    return digests, sum(tokens for _, tokens, _ in own_work(manifests.values())), project.rows()


@pytest.fixture(scope="module", params=ENTRIES)
def unbroken(request, tmp_path_factory):
    project = project_of(request.param, tmp_path_factory.mktemp(request.param))
    project.run()
    return request.param, project


@pytest.fixture(scope="module", params=["pretrain", "trunks"])
def changes(request, unbroken, tmp_path_factory):
    """A folder of the store, and how often a run changes it."""
    project = prepared(unbroken, tmp_path_factory.mktemp("counted"))
    return request.param, kills.run_watched(project, request.param)


def prepared(unbroken, folder):
    name, finished = unbroken
    project = project_of(name, folder)
    source, target = (each.workdir / "store" / "preprocess" for each in (finished, project))
    shutil.copytree(source, target)
    return project


@pytest.mark.parametrize("moment", range(MOMENTS))
def test_a_killed_run_ends_the_same_and_still_shares(unbroken, changes, moment, tmp_path):
    (name, finished), (place, count) = unbroken, changes
    draw = random.Random(f"{name} {place} {moment}")
    share = 0.95 * (moment + draw.random()) / MOMENTS
    project = prepared(unbroken, tmp_path)
    kills.run_watched(project, place, 1 + int(share * count))
    project.run()
    assert ending(project) == ending(finished)
    project.makelm("verify")
