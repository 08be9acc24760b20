"""What a workdir records of its studies and launches, and what is running in it right now."""

import fcntl
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from makelm.errors import UserError
from makelm.files import is_locked, read_json
from makelm.launch.jobs import Job
from makelm.launch.launch import Launch, workdir_lock_path
from makelm.launch.submitted import recorded
from makelm.store.store import Store
from makelm.study.steps import Stored

_LAUNCH_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")


@dataclass(frozen=True)
class StudyRecord:
    """A study file's steps, as they were when it was last run."""

    path: Path
    config: Path
    steps: dict[Stored, str]
    """Each with its name."""
    time: float


@dataclass(frozen=True)
class ClusterJob:
    """Submitted, and not yet seen to end."""

    launch: str
    scheduler: str
    id: str


def open_store(workdir: Path) -> Store:
    store = Store(workdir)
    if not (store.root / "studies").is_dir() and not (store.root / "locks").is_dir():
        raise UserError(f"no study has run in {store.workdir}. Name the workdir with --workdir.")
    return store


def study_records(store: Store) -> list[StudyRecord]:
    """Oldest first."""
    records = []
    for path in (store.root / "studies").glob("*.json"):
        try:
            stored = read_json(path)
            steps = {Stored(stage, key): name for key, (stage, name) in stored["steps"].items()}
            records.append(StudyRecord(path, Path(stored["config"]), steps, path.stat().st_mtime))
        except (ValueError, KeyError, TypeError) as error:
            cure = "Delete it, and run each of this workdir's studies again to record them."
            raise UserError(f"{path} is damaged ({error}). {cure}") from None
    return sorted(records, key=lambda record: record.time)


def launches(store: Store) -> list[Launch]:
    """Oldest first. Names can't tell, since they follow the launcher's time zone."""
    found = (store.workdir / "launches").glob("*/plan.json")
    plans = (path for path in found if _LAUNCH_ID.fullmatch(path.parent.name))
    return [Launch.at(path.parent) for path in sorted(plans, key=lambda p: p.stat().st_mtime)]


def jobs_of(launch: Launch) -> list[Job]:
    """Empty only if they can't be read: a launch without jobs is never frozen."""
    try:
        return [launch.read_job(path.stem) for path in (launch.folder / "jobs").glob("*.json")]
    except ValueError:
        return []  # Frozen by another release.


def cluster_jobs(store: Store) -> list[ClusterJob]:
    return [
        ClusterJob(path.parents[1].name, scheduler, job_id)
        for scheduler, paths in recorded(store.workdir).items()
        for job_id, path in paths.items()
    ]


def launcher(store: Store) -> str | None:
    """The process that is running a study here, if there is one."""
    path = workdir_lock_path(store.workdir)
    holder = path.read_text().strip() if path.exists() else ""
    # Probing a free lock could turn away a run that starts in that instant, so it comes last.
    own_host = re.fullmatch(rf"process (\d+) on {re.escape(platform.node())}", holder)
    if not holder or (own_host and not _is_alive(int(own_host[1]))):
        return None
    return holder if is_locked(path) else None


def is_running(store: Store, step: Stored) -> bool:
    """Also true while jobs do parts of it, under a shared lock."""
    try:
        with store.lock_path(step).open("r+") as handle:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return is_locked(store.lock_path(step))  # No lock file, or a workdir that is read-only.
    return False


def _is_alive(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True
