"""Runs one job of a launch: `python -m makelm.launch.worker LAUNCH_FOLDER JOB`."""

import argparse
import logging
import sys
from pathlib import Path
from typing import Any

from makelm.environment import go_offline, keep_freed_memory, limit_threads, silence_libraries
from makelm.errors import UserError
from makelm.files import write_json
from makelm.launch.jobs import Job
from makelm.launch.launch import Launch
from makelm.store.execute import Executor
from makelm.store.store import Store
from makelm.study.checks import enforce
from makelm.study.steps import Step

log = logging.getLogger("makelm.worker")


def run_job(launch: Launch, job: Job) -> bool:
    """Try every step, also after one has failed, and return whether all succeeded."""
    executor = Executor(Store(launch.workdir), job.resources, job.tracking)
    failures: list[dict[str, Any]] = []
    launch.failure_path(job.name).unlink(missing_ok=True)
    for step in job.steps:
        try:
            _run_step(executor, job, step)
        except Exception as error:
            message, bad_input = _describe(error)
            log.error("%s failed: %s", step.name, message, exc_info=not bad_input)
            log_path = str(launch.workdir / launch.log(job.rule, job.name))
            failures.append(
                {"step": step.name, "message": message, "bad_input": bad_input, "log": log_path}
            )
            write_json(launch.failure_path(job.name), failures)
    return not failures


def _run_step(executor: Executor, job: Job, step: Step) -> None:
    if job.part:
        executor.run_part(step, *job.part)
        return
    executor.run(step)
    for requirement in job.checks.get(step.key, []):
        enforce(requirement, executor.store.path(step.output()))
    if step.kind.stage in ("download", "preprocess"):
        log.info("%s %s: done", job.rule, step.name)


def _describe(error: Exception) -> tuple[str, bool]:
    if isinstance(error, UserError):
        return str(error), True
    text = str(error).lower()
    if isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text:
        return "out of memory. Lower 'micro_batch_size' in the profile's resources.", False
    if "no space left" in text or "disk quota" in text:
        return "the disk is full. Free some space.", False
    return f"{type(error).__name__}: {error}", False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("launch", type=Path)
    parser.add_argument("job")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--memory-mb", type=int)
    arguments = parser.parse_args()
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
    if job.steps[0].kind.distributed:
        keep_freed_memory()
    if job.steps[0].kind.stage != "download":
        go_offline()
    try:
        return 0 if run_job(launch, job) else 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
