"""What a workdir records of its studies and launches, and what is running in it right now."""

import os
import platform
import re
from dataclasses import dataclass

from makelm.launch.jobs import Job
from makelm.launch.launch import Launch, workdir_lock_path
from makelm.launch.schedulers.submitted import recorded
from makelm.locks import is_locked
from makelm.locks.lease import holders
from makelm.planning.steps import Stored
from makelm.store.store import Store

_LAUNCH_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")


@dataclass(frozen=True)
class ClusterJob:
    """Submitted, and not yet seen to end."""

    launch: str
    scheduler: str
    id: str


def launches(store: Store) -> list[Launch]:
    """Oldest first. Names can't tell, since they follow the launcher's time zone."""
    found = (store.workdir / "launches").glob("*/plan.json")
    plans = (path for path in found if _LAUNCH_ID.fullmatch(path.parent.name))
    return sorted((Launch.at(path.parent) for path in plans), key=Launch.started)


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
    if leased := holders(path):
        return str(leased[0]) if is_locked(path) else None
    # Release 0.1.0 takes only the flock.
    holder = path.read_text().strip() if path.exists() else ""
    # Probing a free lock could turn away a run that starts in that instant, so it comes last.
    own_host = re.fullmatch(rf"process (\d+) on {re.escape(platform.node())}", holder)
    if not holder or (own_host and not _is_alive(int(own_host[1]))):
        return None
    return holder if is_locked(path) else None


def is_running(store: Store, step: Stored) -> bool:
    """Also true while jobs do parts of it, under a shared lock."""
    return is_locked(store.lock_path(step), or_shared=True)


def _is_alive(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True
