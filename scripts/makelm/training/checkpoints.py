"""Periodic checkpoints in a step's scratch folder. The two newest are kept."""

import logging
import time
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from makelm.files import atomic

log = logging.getLogger(__name__)

_KEPT = 2
# Without an interval in steps: saving takes about 2% of the time, within these bounds.
_WAIT_PER_SAVE = 50
_MIN_WAIT_SECONDS, _MAX_WAIT_SECONDS = 10, 1800
# How zipfile shows a cut or changed file. An OSError may pass, so it condemns nothing.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError)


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
        with atomic(self._folder / f"checkpoint-{step:09d}.pt") as path, path.open("wb") as handle:
            torch.save(state, handle)
        for old in self._paths()[:-_KEPT]:
            old.unlink()
        self._saved_at = time.monotonic()
        self.save_seconds = self._saved_at - started
        wait = _WAIT_PER_SAVE * self.save_seconds
        self._next = self._saved_at + min(_MAX_WAIT_SECONDS, max(_MIN_WAIT_SECONDS, wait))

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
