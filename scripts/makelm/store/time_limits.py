"""When a job must stop: at the scheduler's deadline, on its signal, or at the step's `timeout`.

Signals and deadlines belong to the whole process, so there is one `LIMITS`.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from makelm.config.settings import parse_seconds
from makelm.errors import UserError
from makelm.files import read_json, write_json

PAUSED = 75
"""The exit code of a job that stopped in good order and goes on in the next (EX_TEMPFAIL)."""
RESTART = 76
"""The exit code at which the job's script runs the worker again."""
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGXCPU)


class Paused(BaseException):
    """The job's time is up and its work is saved. No `except Exception` takes it for a failure."""


class Restart(Paused):
    """The step can go on, but not in these processes: some may be waiting in a collective."""


class TimeLimits:
    def __init__(self) -> None:
        self.signalled = False
        self._deferring = self._must_end = False
        self._timeout: str | None = None
        self._ledger: Path | None = None
        self._origin = 0.0

    def watch_signals(self, end: Callable[[], None]) -> None:
        """Training answers a signal with a checkpoint. Anything else is stopped by `end`."""

        def handle(number: int, _: Any) -> None:
            self.signalled = True
            # SIGUSR1 is an early warning: what can't save may still finish.
            if number != signal.SIGUSR1 and not self._deferring and not self._must_end:
                self._must_end = True
                self.record_time()
                end()

        for number in STOP_SIGNALS:
            signal.signal(number, handle)

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Within this nothing interrupts: the caller watches the limits, and saves first."""
        self._deferring = True
        try:
            yield
        finally:
            self._deferring = False

    def job_seconds_left(self) -> float:
        if self.signalled:
            return -math.inf
        given = os.environ.get("MAKELM_DEADLINE")
        try:
            return float(given) - time.time() if given else math.inf
        except ValueError:
            raise UserError(f"MAKELM_DEADLINE is '{given}'. Give it in Unix seconds.") from None

    def step_seconds_left(self) -> float:
        if self._timeout is None:
            return math.inf
        return parse_seconds(self._timeout) - (time.monotonic() - self._origin)

    def timed_out(self, timeout: str | None) -> UserError:
        return UserError(
            f"the step has used up its timeout of {timeout}, counted over all its jobs. Raise "
            "'timeout' in the profile's resources and run again: saved work is continued."
        )

    @contextmanager
    def capped(self, timeout: str | None, ledger: Path) -> Iterator[None]:
        """One attempt at a step. `ledger` adds up the seconds of all attempts."""
        self._origin = time.monotonic() - (read_json(ledger) if ledger.exists() else 0.0)
        self._timeout, self._ledger = timeout, ledger
        try:
            with self._alarm():
                yield
        except BaseException:
            self.record_time()
            raise
        finally:
            self._timeout = self._ledger = None

    def record_time(self) -> None:
        if self._ledger and self._ledger.parent.exists():
            with suppress(OSError):  # A full disk must not hide the error itself.
                write_json(self._ledger, time.monotonic() - self._origin)

    @contextmanager
    def _alarm(self) -> Iterator[None]:
        left = self.step_seconds_left()
        if left <= 0:
            raise self.timed_out(self._timeout)
        if left == math.inf or threading.current_thread() is not threading.main_thread():
            yield
            return

        def ring(*_: Any) -> None:
            if not self._deferring:
                raise self.timed_out(self._timeout)

        previous = signal.signal(signal.SIGALRM, ring)
        signal.setitimer(signal.ITIMER_REAL, left)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)


LIMITS = TimeLimits()
