"""The record of cluster jobs that may be alive, which outlasts the process that submitted them."""

import logging
import re
import shutil
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from makelm.errors import UserError
from makelm.files import write_text
from makelm.launch.schedulers import SCHEDULERS

log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 30


def record(launch_folder: Path, scheduler: str, job_id: str, steps: str) -> None:
    write_text(launch_folder / "submitted" / f"{scheduler}-{job_id}", f"{steps}\n")


def forget(launch_folder: Path, scheduler: str, job_id: str) -> None:
    (launch_folder / "submitted" / f"{scheduler}-{job_id}").unlink(missing_ok=True)


def recorded(workdir: Path) -> dict[str, dict[str, Path]]:
    """The records of all launches, by scheduler and job id."""
    found: dict[str, dict[str, Path]] = {}
    for path in sorted(workdir.glob("launches/*/submitted/*")):
        if match := re.fullmatch(r"(slurm|pjm)-([0-9]+)", path.name):
            found.setdefault(match[1], {})[match[2]] = path
    return found


def cancel_recorded(workdir: Path) -> None:
    """The records stay, so that the next run waits until the jobs have really ended."""
    for scheduler, records in recorded(workdir).items():
        try:
            SCHEDULERS[scheduler].cancel(list(records))
        except UserError as error:
            log.error("makelm: jobs %s may still run: %s", " ".join(records), error)


def announce_recorded(workdir: Path) -> None:
    for scheduler, records in recorded(workdir).items():
        log.info(
            "Submitted jobs run on, and the next run waits for them. To cancel them: %s %s",
            SCHEDULERS[scheduler].CANCEL, " ".join(records),
        )  # fmt: skip


def await_earlier_jobs(workdir: Path) -> None:
    """Wait for the jobs that a dead run left behind. Their work is then in the store."""
    for scheduler, records in recorded(workdir).items():
        if shutil.which(program := SCHEDULERS[scheduler].QUERY):
            try:
                _await(scheduler, records)
            except KeyboardInterrupt:
                cancel_recorded(workdir)
                raise
        else:
            log.warning(
                "Warning: without %s, nothing is known of an earlier run's jobs %s. "
                "A step that one of them holds is awaited.", program, " ".join(records),
            )  # fmt: skip


def _await(scheduler: str, records: dict[str, Path]) -> None:
    announced: Collection[str] = ()
    pause = 1.0
    while True:
        # An unreachable scheduler ends the run if it has never answered, and else is asked again.
        with suppress(*[UserError] * bool(announced)):
            alive = SCHEDULERS[scheduler].live(list(records))
            for job_id in records.keys() - alive:
                records.pop(job_id).unlink(missing_ok=True)
        if not records:
            return
        if set(records) != announced:
            announced = set(records)
            log.info("Waiting for jobs of an earlier run, to keep their work:")
            for job_id, path in records.items():
                log.info("  %s  %s", job_id, path.read_text("utf-8").strip())
            log.info("To go on at once: %s %s", SCHEDULERS[scheduler].CANCEL, " ".join(records))
        time.sleep(pause := min(_LONGEST_PAUSE_SECONDS, 1.2 * pause))
