"""Decides after each update whether to go on, to save, or to save and stop."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from makelm.store.time_limits import LIMITS
from makelm.training.checkpoints import Checkpoints

# Until a checkpoint has been timed, assume a busy shared file system.
_BYTES_PER_SECOND = 100e6
_UPDATE_ALLOWANCE, _SAVE_ALLOWANCE = 1.25, 2
_SECONDS_TO_EXIT = 2


class Action(IntEnum):
    """In order of urgency: all ranks take the highest."""

    GO_ON = 0
    SAVE = 1
    PAUSE = 2
    TIME_OUT = 3


class Stopping:
    def __init__(self, checkpoints: Checkpoints, state_bytes: int) -> None:
        self._checkpoints = checkpoints
        self._assumed_save_seconds = state_bytes / _BYTES_PER_SECOND
        self._longest_update = 0.0

    @contextmanager
    def timing(self) -> Iterator[None]:
        """Around an update with its hooks, which may hold a long evaluation."""
        started = time.monotonic()
        yield
        self._longest_update = max(self._longest_update, time.monotonic() - started)

    def action(self, step: int, *, finished: bool, is_leader: bool) -> Action:
        if not is_leader:
            # Only the leader reads the clock, but a signal may reach any rank alone.
            return Action.PAUSE if LIMITS.signalled else Action.GO_ON
        job_left, step_left = LIMITS.job_seconds_left(), LIMITS.step_seconds_left()
        if step_left <= 0:
            return Action.TIME_OUT
        save_seconds = self._checkpoints.save_seconds or self._assumed_save_seconds
        needed = _UPDATE_ALLOWANCE * self._longest_update + _SAVE_ALLOWANCE * save_seconds
        if job_left < needed + _SECONDS_TO_EXIT:
            return Action.PAUSE
        if finished:
            # Nobody knows how long the final evaluation will take.
            at_risk = min(job_left, step_left) < math.inf and self._checkpoints.is_worthwhile()
            return Action.SAVE if at_risk else Action.GO_ON
        return Action.SAVE if self._checkpoints.is_due(step) else Action.GO_ON
