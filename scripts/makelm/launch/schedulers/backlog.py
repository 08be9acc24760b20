"""Jobs that the scheduler has refused, kept until its queue has room for them.

Sites word a full queue as they like. So a refusal in unknown words is final only once the launch
has no job left in the queue.
"""

import logging
import re
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from makelm.errors import UserError

log = logging.getLogger(__name__)

_FULL = re.compile(
    r"(Max|Grp)Submit"  # Slurm's limits on a user, an account or a QOS
    r"|temporarily unable to accept job|Resource temporarily unavailable"  # its MaxJobCount
    r"|Too many simultaneous jobs"  # TACC's filter
    r"|PJM \d+ pjsub .*\baccept(ance)?\b"  # PJM's name for the limit on submitted jobs
)
# A limit may be 0, as for an account without funds. Or other users' jobs may fill it.
_MAX_WAIT_SECONDS = 30 * 60
_LONGEST_PAUSE_SECONDS = 30


class FullQueueTimer:
    """Limits the wait for a full queue that holds none of the user's jobs."""

    def __init__(self, user_has_jobs: Callable[[], bool]) -> None:
        self._user_has_jobs = user_has_jobs
        self._explained_at = time.monotonic()

    def has_expired(self) -> bool:
        try:
            if not self._user_has_jobs():
                return time.monotonic() - self._explained_at >= _MAX_WAIT_SECONDS
        except UserError as error:
            log.debug("%s", error)
        self._explained_at = time.monotonic()
        return False


@dataclass
class _Queue:
    """Refused jobs with the same resources: if one is refused, all would be."""

    timer: FullQueueTimer
    refusals: dict[Any, str] = field(default_factory=dict)
    is_full: bool = False
    should_retry: bool = False


class Backlog:
    def __init__(self, user_has_jobs: Callable[[], bool]) -> None:
        self.lock = threading.RLock()
        """Held over a submission and its report, so that no job is on its way during a review."""
        self.queued: set[str] = set()
        """The ids of the launch's jobs that wait or run."""
        self._user_has_jobs = user_has_jobs
        self._queues: dict[Hashable, _Queue] = {}
        self._announced: set[bool] = set()

    def refused(self, job: Any, request: Hashable, message: str) -> None:
        queue = self._queues.setdefault(request, _Queue(FullQueueTimer(self._user_has_jobs)))
        queue.refusals[job] = message
        queue.is_full, queue.should_retry = bool(_FULL.search(message)), False
        if (queue.is_full or self.queued) and queue.is_full not in self._announced:
            self._announced.add(queue.is_full)
            _announce(message, is_full=queue.is_full)

    def ended(self, job_id: str) -> None:
        with self.lock:
            self.queued.discard(job_id)
            for queue in self._queues.values():
                queue.should_retry = True

    def review(self, submit: Callable[[Any], None], fail: Callable[[Any, str], None]) -> None:
        """Call after each poll. `submit` leads to `refused` if there is still no room."""
        with self.lock:
            for queue in list(self._queues.values()):
                queue.should_retry |= queue.is_full
                while queue.refusals and queue.should_retry:
                    del queue.refusals[job := next(iter(queue.refusals))]
                    submit(job)
            for request, queue in list(self._queues.items()):
                if queue.refusals and self.queued:
                    queue.timer = FullQueueTimer(self._user_has_jobs)
                elif not queue.refusals or not queue.is_full or queue.timer.has_expired():
                    for job, message in self._queues.pop(request).refusals.items():
                        fail(job, _gave_up(message) if queue.is_full else message)


def submit_when_there_is_room(submit: Callable[[], str], user_has_jobs: Callable[[], bool]) -> str:
    """For a single job. `submit` returns its id, or raises the refusal."""
    timer, pause = None, 1.0
    while True:
        try:
            return submit()
        except UserError as error:
            if not _FULL.search(message := str(error)):
                raise
        if timer is None:
            timer = FullQueueTimer(user_has_jobs)
            _announce(message, is_full=True)
        if timer.has_expired():
            raise UserError(_gave_up(message))
        time.sleep(pause := min(_LONGEST_PAUSE_SECONDS, 1.5 * pause))


def _announce(message: str, *, is_full: bool) -> None:
    summary = (
        "The queue is full, so jobs wait here until it has room."
        if is_full
        else "A job was refused. In case the queue is full, it is sent again whenever another ends."
    )
    log.warning("\n    | ".join([summary, *message.splitlines()]))


def _gave_up(message: str) -> str:
    return (
        f"the queue has had no room for {_MAX_WAIT_SECONDS // 60} minutes, though none of your "
        f"jobs is in it. Check that the profile's 'account' may use its 'partition'.\n{message}"
    )
