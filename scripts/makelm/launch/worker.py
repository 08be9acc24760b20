"""Runs one job of a launch: `python -m makelm.launch.worker LAUNCH_FOLDER JOB`."""

import argparse
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from makelm.environment import go_offline, keep_freed_memory, limit_threads, silence_libraries
from makelm.errors import UserError
from makelm.files import write_text
from makelm.launch.jobs import Job
from makelm.launch.launch import Launch
from makelm.launch.ranks import find_place, join_team, start_collectives
from makelm.launch.ranks_local import OWN_RANK, run_local_ranks
from makelm.launch.ranks_team import Failure, lost
from makelm.launch.worker_failures import Failures, describe
from makelm.store.execute import Executor
from makelm.store.store import FAILURE, Store
from makelm.store.time_limits import LIMITS, PAUSED, Paused
from makelm.study.checks import enforce
from makelm.study.steps import Step

log = logging.getLogger("makelm.worker")

_INTERRUPTED = 130


class Worker:
    """Its `run_...` methods give the exit code: 0, 1 after a failure, or `PAUSED`."""

    def __init__(self, launch: Launch, job: Job) -> None:
        self._launch, self._job = launch, job
        self._executor = Executor(
            Store(launch.workdir), job.resources, job.tracking,
            os.environ.get("MAKELM_IMAGE_DIGEST") or None,
        )  # fmt: skip
        self._step = job.steps[0]
        self._failures = Failures(
            launch.failure_path(job.name), launch.workdir / launch.log(job.rule, job.name)
        )

    def run_alone(self) -> int:
        """Try every step, also after one has failed."""
        self._failures.open()
        try:
            for step in self._job.steps:
                try:
                    self._run(step)
                except Exception as error:
                    self._failures.record(step, self._describe(error))
        except Paused:
            return self._close(PAUSED)
        return self._close(0)

    def start_ranks(self, arguments: list[str]) -> int:
        self._failures.open()
        resources = self._job.resources
        if resources.nodes > 1:
            message = (
                f"the job asks for {resources.nodes} nodes, but was started on one. Use a "
                "cluster's profile, or set 'nodes: 1' in this one's resources."
            )
            return self._close(1, {"message": message, "bad_input": True})
        code, rank = run_local_ranks("makelm.launch.worker", arguments, resources.local_ranks)
        if self._failures.path.exists():
            return max(1, code)
        store = self._executor.store
        unfinished = (step for step in self._job.steps if not store.manifest(step.output()))
        self._step = next(unfinished, self._step)
        return self._close(
            code, None if rank is None else {"message": lost(rank), "bad_input": False}
        )

    def run_as_rank(self) -> int:
        """The first failure ends the job, since the ranks are then out of step."""
        job, resources = self._job, self._job.resources
        try:
            if find_place(resources.num_ranks).rank == 0:
                self._failures.open()
            team = join_team(
                self._launch.folder, job.name, resources.num_ranks, self._close_for_team,
                nodes=resources.nodes,
            )  # fmt: skip
        except (UserError, OSError) as error:
            return self._close(1, self._describe(error))
        LIMITS.watch_signals(lambda: team.abort(PAUSED))
        self._executor.rank, self._executor.gather = team.rank, team.gather
        if team.rank:
            logging.getLogger("makelm").setLevel(logging.ERROR)
        code = 0
        try:
            start_collectives(team, gpus=bool(resources.gpus))
            for step in job.steps:
                self._run(step)
        except Paused:
            code = PAUSED
        except KeyboardInterrupt:
            team.abort(_INTERRUPTED)
        except Exception as error:
            team.abort(1, self._describe(error))
        _drain_trackers()
        return team.finish(code)

    def pause_now(self) -> NoReturn:
        _exit_now(self._close(PAUSED))

    def _run(self, step: Step) -> None:
        job, executor = self._job, self._executor
        self._step = step
        if any(executor.gather(LIMITS.job_seconds_left() <= 0)) and self._must_wait(step):
            raise Paused
        if job.part:
            executor.run_part(step, *job.part)
            return
        executor.run(step)
        for requirement in job.checks.get(step.key, []):
            enforce(requirement, executor.store.path(step.output()))
        if step.kind.stage in ("download", "preprocess"):
            log.info("%s %s: done", job.rule, step.name)

    def _must_wait(self, step: Step) -> bool:
        return bool(self._executor.gather(not self._executor.store.manifest(step.output()))[0])

    def _describe(self, error: Exception) -> Failure:
        return describe(error, self._step, self._launch.workdir)

    def _close(self, code: int, failure: Failure | None = None) -> int:
        if failure:
            self._failures.record(self._step, failure)
        self._failures.close()
        recorded = self._failures.recorded
        # Bad input fails again at once, so it needn't keep the rest of a batch from going on.
        if code == PAUSED and all(failure["bad_input"] for failure in recorded):
            return PAUSED
        return 1 if recorded else code

    def _close_for_team(self, code: int, failure: Failure | None) -> int:
        code = self._close(code, failure)
        store, output = self._executor.store, self._step.output()
        if failure and not store.manifest(output):
            with suppress(OSError):
                write_text(store.folder(output) / FAILURE, failure["message"])
        if failure:
            _drain_trackers()
        return code


def _drain_trackers() -> None:
    """Ranks end without Python's exit hooks, one of which would do this."""
    if relay := sys.modules.get("makelm.training.tracking.relay"):
        relay.drain()


def _exit_now(code: int) -> NoReturn:
    # Every step survives a kill, and unwinding from an arbitrary line may be caught or may hang.
    os._exit(code)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("launch", type=Path)
    parser.add_argument("job")
    parser.add_argument("--threads", type=int, help="for each process")
    parser.add_argument("--memory-mb", type=int)
    parser.add_argument(
        "--ranks-started", action="store_true", help="this is one rank, from srun or mpiexec"
    )
    return parser.parse_args()


def main() -> int:
    LIMITS.watch_signals(lambda: _exit_now(PAUSED))
    arguments = _parse()
    launch = Launch.at(arguments.launch)
    job = launch.read_job(arguments.job)
    # Snakemake has the last word, through --cores, --set-threads and --set-resources.
    granted = {
        "threads": arguments.threads,
        "memory": arguments.memory_mb and f"{arguments.memory_mb}MB",
    }
    job.resources = job.resources.model_copy(
        update={name: value for name, value in granted.items() if value}
    )
    logging.basicConfig(format="%(message)s")
    logging.getLogger("makelm").setLevel(logging.INFO)
    silence_libraries()
    limit_threads(job.resources.threads or 1)
    kind, worker = job.steps[0].kind, Worker(launch, job)
    if kind.distributed:
        keep_freed_memory()
    if kind.stage != "download":
        go_offline()
    try:
        if job.part or not kind.distributed or job.resources.num_ranks == 1:
            LIMITS.watch_signals(worker.pause_now)
            return worker.run_alone()
        if arguments.ranks_started or OWN_RANK in os.environ:
            return worker.run_as_rank()
        return worker.start_ranks(sys.argv[1:])
    except KeyboardInterrupt:
        return _INTERRUPTED


if __name__ == "__main__":
    sys.exit(main())
