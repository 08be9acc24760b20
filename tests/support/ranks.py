"""Runs one step as a real worker does, and many in one start of the ranks.

Starting a rank costs seconds and a tiny step milliseconds, so `run_together` takes a list of cases.
"""

import json
import logging
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from makelm.config.resources import Resources
from makelm.launch.jobs import Job
from makelm.launch.launch import Launch
from makelm.launch.ranks.local import OWN_RANK, run_local_ranks
from makelm.launch.ranks.process_group import ProcessGroup, find_rank
from makelm.launch.worker import Worker
from makelm.planning.parallelism import check_parallelism
from makelm.planning.steps import Step
from makelm.store.execute import Executor
from makelm.store.store import Store
from makelm.store.time_limits import LIMITS, Paused


@dataclass
class Case:
    """A step in a workdir that holds its inputs."""

    workdir: Path
    step: Step
    resources: dict = field(default_factory=dict)

    @property
    def folder(self):
        return Store(self.workdir).folder(self.step.output())

    @property
    def manifest(self):
        return Store(self.workdir).manifest(self.step.output())

    def copy(self, workdir, **resources):
        """The same step, not yet begun, in a workdir of its own."""
        shutil.copytree(self.workdir / "store", workdir / "store")
        twin = Case(workdir, self.step, resources)
        shutil.rmtree(twin.folder, ignore_errors=True)
        return twin

    def run_here(self, pause_after=None):
        _run(Executor(Store(self.workdir), Resources(**self.resources)), self.step, pause_after)
        return self

    def losses(self):
        points = map(json.loads, (self.folder / "history.jsonl").read_text().splitlines())
        return [point["loss"] for point in points if "loss" in point]

    def scores(self):
        return [score["value"] for score in self.manifest.result["scores"]]

    def freeze(self):
        """A launch whose only job is this step."""
        self.launch = Launch.new(self.workdir)
        job = Job("1", self.step.kind.rule, [self.step], Resources(threads=1, **self.resources))
        self.launch.freeze([job])
        return [sys.executable, "-m", "makelm.launch.worker", str(self.launch.folder), "1"]

    def work_here(self):
        """As a one-process job, but in this process. Returns the exit code."""
        self.freeze()
        return Worker(self.launch, self.launch.read_job("1")).run_alone()

    def work(self, *before, **variables):
        """As a real job, started by the command `before`. The limit is there to find a hang."""
        return subprocess.run(
            [*before, *self.freeze()], env=environment(**variables), capture_output=True,
            text=True, timeout=900,
        )  # fmt: skip

    def failure(self):
        (failure,) = self.launch.failures()
        return failure["message"]


def environment(**variables):
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    return os.environ | {"PYTHONPATH": paths.rstrip(os.pathsep)} | variables


def cases_of(project, *, run=True):
    """Each entry's first step that runs a model. Without `run`, only preprocessing is done."""
    cases = {}
    for step in list(project.plan().graph.steps.values())[:-1]:
        is_case = step.kind.distributed and step.entry not in cases
        if is_case:
            cases[step.entry] = Case(project.workdir, step)
        if (is_case and run) or step.kind.stage == "preprocess":
            Executor(Store(project.workdir)).run(step)
    return cases


def run_together(folder, num_ranks, runs):
    """`runs` holds cases, or pairs of a case and the updates after which its job is stopped."""
    listed = []
    for run in runs:
        case, pause_after = run if isinstance(run, tuple) else (run, None)
        case.resources["ranks_per_node"] = num_ranks
        check_parallelism(case.step, Resources(**case.resources))
        listed.append([case.freeze()[-2], pause_after])
    (folder / "runs.json").write_text(json.dumps(listed))
    # Without a PATH no compiler is found.
    done = subprocess.run(
        [sys.executable, "-m", "support.ranks", str(folder), str(num_ranks)],
        env=environment(PATH=""), capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, (done.stdout + done.stderr)[-6000:]
    assert "find_unused_parameters" not in done.stderr


def _run(executor, step, pause_after):
    from makelm.training.engine import Engine

    update, calls = Engine.update, []

    def counted(engine, *arguments):
        calls.append(None)
        LIMITS.signalled = len(calls) == pause_after
        sums = update(engine, *arguments)
        if executor.resources.tensor_parallel_size > 1:
            _check_whole_weights_stay_alike(engine)
        return sums

    with mock.patch.object(Engine, "update", counted):
        try:
            executor.run(step)
            assert pause_after is None
        except Paused:
            assert len(calls) == pause_after
        finally:
            LIMITS.signalled = False
    if executor.rank == 0:
        (executor.store.workdir / "updates.txt").write_text(str(len(calls)))


def _check_whole_weights_stay_alike(engine):
    """They drift apart if the ranks that share a layer draw different dropout for it."""
    own = [weight.tolist() for weight in engine._trained if weight not in engine._shardings]
    for stage, weights in engine.gather((engine._stage_index, own)):
        assert stage != engine._stage_index or weights == own


def _be_a_rank(folder, num_ranks):
    group = ProcessGroup(find_rank(num_ranks), num_ranks)
    group.rendezvous(folder, "test", one_node=True)
    try:
        group.init_collectives(gpus=False)
        for path, pause_after in json.loads((folder / "runs.json").read_text()):
            launch = Launch.at(Path(path))
            job = launch.read_job("1")
            print(launch.workdir.name, file=sys.stderr)
            executor = Executor(
                Store(launch.workdir),
                job.resources,
                {},
                None,
                group.rank,
                group.gather,
                reuses=True,
            )
            _run(executor, job.steps[0], pause_after)
    except Exception:
        logging.exception("rank %d", group.rank)
        group.abort(1)
    group.finish(0)


if __name__ == "__main__":
    if OWN_RANK in os.environ:
        _be_a_rank(Path(sys.argv[1]), int(sys.argv[2]))
    sys.exit(run_local_ranks("support.ranks", sys.argv[1:], int(sys.argv[2]))[0])
