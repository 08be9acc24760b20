"""When training saves or stops, and its checkpoints, of which the two newest are kept."""

import logging
import math
import time
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Any

import torch

from makelm.files import atomic
from makelm.store.time_limits import LIMITS
from makelm.store.trunks import points_of, take_point, updates_at

log = logging.getLogger(__name__)

_KEPT = 2
# Without an interval in steps: saving takes about 2% of the time, within these bounds.
_WAIT_PER_SAVE = 50
_MIN_WAIT_SECONDS, _MAX_WAIT_SECONDS = 10, 1800
# How zipfile shows a cut or changed file. An OSError may pass, so it condemns nothing.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError)
# Until a checkpoint has been timed, assume a busy shared file system.
_BYTES_PER_SECOND = 100e6
_UPDATE_ALLOWANCE, _SAVE_ALLOWANCE = 1.25, 2
_SECONDS_TO_EXIT = 2


class Checkpoints:
    def __init__(self, folder: Path, interval: int | None, *, runs_user_code: bool = False) -> None:
        self._folder, self._interval = folder, interval
        # A user's optimizer may keep any object as its state, and its code runs anyway.
        self._weights_only = not runs_user_code
        self._saved_at = time.monotonic()
        self._next = self._saved_at + _MIN_WAIT_SECONDS
        self.save_seconds: float | None = None
        """How long the last one took."""

    def is_due(self, step: int) -> bool:
        return step % self._interval == 0 if self._interval else time.monotonic() >= self._next

    def is_worthwhile(self) -> bool:
        """Whether the unsaved work would take much longer to do again than to save."""
        unsaved = time.monotonic() - self._saved_at
        return unsaved > max(_MIN_WAIT_SECONDS, 2 * (self.save_seconds or 0))

    def save(self, step: int, state: dict[str, Any], started: float) -> None:
        """`started` is when the gathering of `state` began, by the monotonic clock."""
        for leftover in self._folder.glob(".checkpoint-*.tmp"):
            leftover.unlink()
        with atomic(self.path_at(step)) as path, path.open("wb") as handle:
            torch.save(state, handle)
        for old in self._paths()[:-_KEPT]:
            old.unlink()
        self._saved_at = time.monotonic()
        self.save_seconds = self._saved_at - started
        wait = _WAIT_PER_SAVE * self.save_seconds
        self._next = self._saved_at + min(_MAX_WAIT_SECONDS, max(_MIN_WAIT_SECONDS, wait))

    def path_at(self, step: int) -> Path:
        return self._folder / f"checkpoint-{step:09d}.pt"

    def furthest(self, trunks: Mapping[Path, float], needed: Mapping[int, str]) -> Path | None:
        """The newest of its own, or a later one of these trunks, each up to its limit in updates.

        `needed` names what the run saves beside its checkpoints, by the update at which it does.
        """
        own = self.newest()
        points = (point for trunk, limit in trunks.items() for point in points_of(trunk, limit))
        for point in sorted(points, key=updates_at, reverse=True):
            path = self.path_at(updates_at(point))
            if (own is None or own < path) and take_point(point, self._folder, needed):
                return path
        return own

    def newest(self) -> Path | None:
        """The newest checkpoint that is whole. Damaged ones give up their place to new ones."""
        for path in reversed(self._paths()):
            try:
                with zipfile.ZipFile(path) as archive:
                    if damaged := archive.testzip():
                        raise zipfile.BadZipFile(f"{damaged} fails its checksum")
            except _DAMAGE as error:
                log.warning("Warning: %s is damaged (%s), so it is passed over.", path, error)
                path.replace(path.with_suffix(".damaged"))
            else:
                return path
        return None

    def load(self, path: Path, *, mapped: bool) -> dict[str, Any]:
        """`mapped` tensors are read only where used, and keep the file open while they live."""
        state: dict[str, Any] = torch.load(
            path, "cpu", weights_only=self._weights_only, mmap=mapped
        )
        return state

    def _paths(self) -> list[Path]:
        return sorted(self._folder.glob("checkpoint-*.pt"))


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

    def action(self, step: int, *, finished: bool, is_rank_zero: bool) -> Action:
        if not is_rank_zero:
            # Only rank 0 reads the clock, but a signal may reach any rank alone.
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
