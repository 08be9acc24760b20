"""Runs setups with the same number of ranks: `python -m makelm.selftest.runner FOLDER JSON`."""

import json
import logging
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from makelm.environment import go_offline, limit_threads, silence_libraries
from makelm.launch.ranks.local import OWN_RANK, run_local_ranks
from makelm.launch.ranks.process_group import ProcessGroup, find_rank
from makelm.planning.steps import Step
from makelm.selftest.study import REFERENCE, Setup, all_steps, checked_steps, store_of, write_study
from makelm.store.execute import Executor
from makelm.store.store import remove
from makelm.store.time_limits import LIMITS, Paused

log = logging.getLogger("makelm.selftest")


def run_reference(folder: Path) -> None:
    write_study(folder)
    executor = Executor(store_of(folder, REFERENCE.name), REFERENCE.resources)
    for step in all_steps(folder):
        executor.run(step)


def run_setup(
    folder: Path, setup: Setup, rank: int = 0, gather: Callable[[Any], list[Any]] = lambda v: [v]
) -> None:
    """A step that fails leaves its reason in the store. On one rank, the others are still tried."""
    store, steps = store_of(folder, setup.name), setup.steps(checked_steps(folder))
    if rank == 0:
        shutil.copytree(store_of(folder, REFERENCE.name).root, store.root, symlinks=True)
    executor = Executor(store, setup.resources, rank=rank, gather=gather)
    # Last first, so that each starts from the CPU's models, and differences don't add up.
    for step in reversed(steps):
        if rank == 0:
            remove(store.folder(step.output()))
        gather(None)
        try:
            _run_with_stops(executor, step) if setup.stops else executor.run(step)
        except Exception:
            log.exception("%s: %s failed on rank %d", setup.name, step.name, rank)
            if setup.resources.num_ranks > 1:
                raise


def _run_with_stops(executor: Executor, step: Step) -> None:
    """After a scheduler's signal, a job makes one update, saves it and ends."""
    LIMITS.signalled = True
    try:
        for _ in range(step.settings["steps"] - 1):
            try:
                executor.run(step)
            except Paused:
                continue
            remove(executor.store.folder(step.output()))
            raise RuntimeError("the step did not stop when it was told to")
    finally:
        LIMITS.signalled = False
    executor.run(step)


def _run_as_rank(folder: Path, setups: list[Setup]) -> int:
    resources = setups[0].resources
    group = ProcessGroup(find_rank(resources.num_ranks), resources.num_ranks)
    group.rendezvous(folder, setups[0].name, one_node=True)
    try:
        group.init_collectives(gpus=bool(resources.gpus))
        for setup in setups:
            run_setup(folder, setup, group.rank, group.gather)
    except Exception:
        log.exception("rank %d failed", group.rank)
        group.abort(1)
    return group.finish(0)


def main() -> int:
    folder, setups = Path(sys.argv[1]), [Setup(**fields) for fields in json.loads(sys.argv[2])]
    silence_libraries()
    go_offline()
    limit_threads(1)
    if (num_ranks := setups[0].resources.num_ranks) == 1:
        for setup in setups:
            run_reference(folder) if setup == REFERENCE else run_setup(folder, setup)
        return 0
    if OWN_RANK in os.environ:
        return _run_as_rank(folder, setups)
    return run_local_ranks("makelm.selftest.runner", sys.argv[1:], num_ranks)[0]


if __name__ == "__main__":
    sys.exit(main())
