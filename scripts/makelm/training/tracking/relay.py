"""Training's end of the pipes to the trackers. Nothing here raises, and only `drain` waits.

Each tracker runs in a child process, which serves all the trials of a job in turn. So a client
that hangs, crashes or is slow to import costs training nothing.
"""

import atexit
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from makelm.config.tracking import active_trackers
from makelm.store.context import StepContext

log = logging.getLogger(__name__)

_MAX_WAITING_EVENTS = 100_000
_DRAIN_SECONDS = 60


class _Child:
    def __init__(self, request: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "makelm.training.tracking.serve", request],
            stdin=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for training; the child then closes its run.
        )
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._write_lines, daemon=True).start()

    def send(self, line: bytes) -> None:
        if self._lines.qsize() < _MAX_WAITING_EVENTS:
            self._lines.put(line)

    def end_input(self) -> None:
        self._lines.put(None)

    def wait(self, deadline: float) -> None:
        try:
            self._process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            log.warning("Warning: a tracker didn't finish in time. The store has the whole curves.")
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _write_lines(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            while line := self._lines.get():
                pipe.write(line)
                pipe.flush()


class Relay(logging.Handler):
    """One training run's events. As a handler, it passes on the run's log lines too."""

    def __init__(self, context: StepContext, history: list[dict[str, Any]]) -> None:
        super().__init__()
        self._children = [
            child
            for name, settings in active_trackers(context.tracking).items()
            if (child := _child(json.dumps([name, settings, str(context.workdir)])))
        ]
        _stop_forwarding_logs()
        if self._children:
            logging.getLogger("makelm").addHandler(self)
        self.send(
            "start", name=context.name, key=context.key, settings=context.settings, history=history
        )

    def send(self, kind: str, **fields: Any) -> None:
        if self._children:
            line = json.dumps({"kind": kind, "time": time.time(), **fields}, default=str)
            for child in self._children:
                child.send(f"{line}\n".encode())

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", level=record.levelname, text=record.getMessage())


_children: dict[str, _Child | None] = {}


def _child(request: str) -> _Child | None:
    if request not in _children:
        try:
            _children[request] = _Child(request)
        except (OSError, RuntimeError) as error:
            log.warning("Warning: a tracker can't start (%s). Training goes on without it.", error)
            _children[request] = None
    return _children[request]


def _stop_forwarding_logs() -> None:
    logger = logging.getLogger("makelm")
    for handler in [handler for handler in logger.handlers if isinstance(handler, Relay)]:
        logger.removeHandler(handler)


@atexit.register
def drain() -> None:
    """Give the trackers a bounded time to send what is left, once all results are stored."""
    _stop_forwarding_logs()
    children = [child for child in _children.values() if child]
    _children.clear()
    deadline = time.monotonic() + _DRAIN_SECONDS
    for child in children:
        child.end_input()
    for child in children:
        child.wait(deadline)
