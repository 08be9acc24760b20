"""SIGKILL at 30 seeded moments, five in each stage. The same command then ends the same."""

import functools
import os
import random
from unittest import mock

import pytest
from support import kills
from support.loopback import FileServer
from support.nodes import on_node

from makelm.locks.lease import leased_paths
from makelm.planning.steps import STAGES

pytestmark = pytest.mark.faults

MOMENTS_PER_STAGE = 5


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    with FileServer() as server:
        yield kills.serve_corpus(server, tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def unbroken(corpus, tmp_path_factory):
    project = kills.every_stage(tmp_path_factory.mktemp("unbroken"), corpus)
    kills.run_watched(project, "report")
    return project


@pytest.fixture(scope="module")
def changes_in(corpus, unbroken, tmp_path_factory):
    @functools.cache
    def count(stage):
        project = kills.every_stage(tmp_path_factory.mktemp(stage), corpus)
        kills.start_before(stage, project, unbroken)
        return kills.run_watched(project, stage)

    return count


@pytest.mark.parametrize("moment", range(MOMENTS_PER_STAGE))
@pytest.mark.parametrize("stage", STAGES)
def test_a_killed_run_ends_with_the_same_tables(
    stage, moment, corpus, unbroken, changes_in, tmp_path
):
    draw = random.Random(f"{stage} {moment}")
    # One moment in each fifth of the stage. Progress files come by the clock, so counts vary a bit.
    share = 0.95 * (moment + draw.random()) / MOMENTS_PER_STAGE
    project = kills.every_stage(tmp_path, corpus)
    kills.start_before(stage, project, unbroken)
    delay = draw.choice([0, draw.uniform(0, 0.01)])
    kills.run_watched(project, stage, 1 + int(share * changes_in(stage)), delay)
    kills.assert_ends_the_same(project, unbroken)


@pytest.mark.parametrize(
    ("stage", "flock"), [("preprocess", "local"), ("pretrain", "always"), ("finetune", "ENOSYS")]
)
def test_another_node_finishes_a_killed_run_where_flock_does_not_reach(
    stage, flock, corpus, unbroken, changes_in, tmp_path
):
    project, halfway = kills.every_stage(tmp_path, corpus), changes_in(stage) // 2
    kills.start_before(stage, project, unbroken)
    with mock.patch.dict(os.environ, on_node("a", flock)):
        kills.run_watched(project, stage, halfway)
    assert len(leased_paths(project.workdir / "store" / "locks")) > 1  # The launch's and a step's.
    with mock.patch.dict(os.environ, on_node("b", flock, expiry=2)):
        kills.assert_ends_the_same(project, unbroken)
        # A step that was killed just after its manifest is never locked again by a run.
        project.makelm("gc", "--delete")
    assert not leased_paths(project.workdir / "store" / "locks")
