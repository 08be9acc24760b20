"""Runs one job of a launch: `python -m makelm.launch.worker LAUNCH_FOLDER JOB`.

Spinning threads hold the cores that the working ones wait for. But waking a sleeping one is slow
in a virtual machine, so `OMP_WAIT_POLICY=PASSIVE` can halve the speed of an idle one, and it can't
be changed once set. libgomp also stops spinning whenever it has more threads than cores, which a
spare OpenMP team brings about. The number of working threads stays, and so do the results.
"""

import argparse
import ctypes
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from makelm.environment import (
    go_offline,
    keep_freed_memory,
    limit_gpu_memory,
    limit_threads,
    silence_libraries,
)
from makelm.errors import UserError
from makelm.files import write_text
from makelm.launch.jobs import Job
from makelm.launch.launch import Launch
from makelm.launch.ranks.local import OWN_RANK, run_local_ranks
from makelm.launch.ranks.process_group import Failure, ProcessGroup, find_rank, rank_died
from makelm.launch.worker_failures import Failures
from makelm.planning.graph import OUTLINE
from makelm.planning.model_checks import enforce
from makelm.planning.steps import Step
from makelm.store.earlier_results import showing
from makelm.store.execute import Executor
from makelm.store.store import FAILURE, Store
from makelm.store.time_limits import LIMITS, PAUSED, RESTART, Paused, Restart
from makelm.store.unusable import unresolved

_POLL_SECONDS = 0.5
_TOLERATED_CORES = 0.3
log = logging.getLogger("makelm.worker")

_INTERRUPTED = 130


def yield_to_other_programs(threads: int) -> None:
    if threads > 1 and sys.platform == "linux" and "OMP_WAIT_POLICY" not in os.environ:
        threading.Thread(target=_follow_load, args=[threads], daemon=True).start()


def _follow_load(threads: int) -> None:
    cores, wake = os.sched_getaffinity(0), None
    then, used = time.monotonic(), _seconds_of_others(cores)
    while True:
        time.sleep(_POLL_SECONDS)
        now, total = time.monotonic(), _seconds_of_others(cores)
        is_busy = (total - used) / (now - then) > len(cores) - threads + _TOLERATED_CORES
        then, used = now, total
        if is_busy and not wake:
            wake = stop_spinning(len(cores))
        elif wake and not is_busy:
            wake()
            wake = None


def _seconds_of_others(cores: set[int]) -> float:
    import psutil

    own = (times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return float(sum(times.user + times.nice + times.system for times in own) - time.process_time())


def stop_spinning(num_cores: int) -> Callable[[], None] | None:
    """Returns what undoes it, or None while no libgomp is loaded."""
    paths = set(re.findall(rb"/.*/libgomp[^/\n]*(?=\n)", Path("/proc/self/maps").read_bytes()))
    libraries = [ctypes.CDLL(os.fsdecode(path)) for path in paths if os.access(path, os.R_OK)]
    done = threading.Event()

    def hold_a_team() -> None:
        for library in libraries:
            library.GOMP_parallel(library.omp_get_thread_num, None, num_cores + 1, 0)
        done.wait()  # The team sleeps, and ends with this thread.

    if not libraries:
        return None
    threading.Thread(target=hold_a_team, daemon=True).start()
    return done.set


class Worker:
    """Its `run_...` methods give the exit code: 0, 1 after a failure, `PAUSED` or `RESTART`."""

    def __init__(self, launch: Launch, job: Job) -> None:
        self._launch, self._job = launch, job
        self._executor = Executor(
            Store(launch.workdir), job.resources, job.tracking,
            os.environ.get("MAKELM_IMAGE_DIGEST") or None, reuses=True,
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
        except Restart:
            return self._close(RESTART)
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
        return self._close(code, None if rank is None else rank_died(rank))

    def run_as_rank(self) -> int:
        """The first failure ends the job, since the ranks are then out of step."""
        job, resources = self._job, self._job.resources
        try:
            size = resources.num_ranks
            group = ProcessGroup(find_rank(size), size, self._close_for_all_ranks)
            if group.rank == 0:
                self._failures.open()
            group.rendezvous(self._launch.folder, job.name, one_node=resources.nodes == 1)
        except (UserError, OSError) as error:
            return self._close(1, self._describe(error))
        LIMITS.watch_signals(lambda: group.abort(PAUSED))
        self._executor.rank, self._executor.gather = group.rank, group.gather
        if group.rank:
            logging.getLogger("makelm").setLevel(logging.ERROR)
        code = 0
        try:
            group.init_collectives(gpus=bool(resources.gpus))
            for step in job.steps:
                self._run(step)
        except Restart:
            group.abort(RESTART)
        except Paused:
            code = PAUSED
        except KeyboardInterrupt:
            group.abort(_INTERRUPTED)
        except Exception as error:
            group.abort(1, self._describe(error))
        _drain_trackers()
        return group.finish(code)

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
        if step.kind.stage == "report":
            self._report(step)
            return
        executor.run(step)
        for requirement in job.checks.get(step.key, []):
            try:
                enforce(requirement, executor.store.path(step.output()))
            except UserError as error:
                self._failures.record(step, self._describe(error), place=requirement.place)
        if step.kind.stage in ("download", "preprocess"):
            log.info("%s %s: done", job.rule, step.name)

    def _report(self, step: Step) -> None:
        job, store = self._job, self._executor.store
        with showing(store, Path(job.study)) if job.study else nullcontext():
            if not job.after_failures and job.doubts is None:
                self._executor.run(step)
                return
            from makelm.report.write import show_so_far
            from makelm.results.api import gather_results

            outline = OUTLINE.validate_python(step.settings)
            doubts = unresolved(job.doubts or {}, store)
            show_so_far(store, partial(gather_results, outline, store, doubts))

    def _must_wait(self, step: Step) -> bool:
        return bool(self._executor.gather(not self._executor.store.manifest(step.output()))[0])

    def _describe(self, error: Exception) -> Failure:
        return self._failures.announce(error, self._step, self._launch.workdir)

    def _close(self, code: int, failure: Failure | None = None) -> int:
        if failure:
            self._failures.record(self._step, failure)
        self._failures.close()
        recorded = self._failures.recorded
        # Bad input fails again at once, so it needn't keep the rest of a batch from going on.
        if code == PAUSED and all(failure["bad_input"] for failure in recorded):
            return PAUSED
        return 1 if recorded and code != RESTART else code

    def _close_for_all_ranks(self, code: int, failure: Failure | None) -> int:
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
        limit_gpu_memory(job.resources.jobs_per_gpu)
        yield_to_other_programs(job.resources.threads or 1)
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
