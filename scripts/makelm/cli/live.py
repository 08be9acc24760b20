"""Live progress at the foot of a terminal. The lines that a log would get scroll above it."""

import os
import select
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from makelm.errors import UserError
from makelm.store.store import Store
from makelm.workdir.progress import Follower

if TYPE_CHECKING:
    from makelm.cli.panel import Panel

_STDERR = 2
_POLL_SECONDS = 0.1
_CLOSING_SECONDS = 5


def is_terminal(stream: IO[str]) -> bool:
    return stream.isatty() and os.environ.get("TERM", "") not in ("dumb", "unknown")


@contextmanager
def live_progress(store: Store, config: Path) -> Iterator[None]:
    """Around a launch. It does nothing unless stderr is a terminal."""
    if not is_terminal(sys.stderr):
        yield
        return
    from makelm.cli.panel import Panel

    with (
        os.fdopen(os.dup(_STDERR), "w", encoding=sys.stderr.encoding, errors="replace") as terminal,
        Panel(terminal) as panel,
        _diverting_stderr(panel.print),
    ):
        ended = threading.Event()
        follower = Follower(store, config)
        threading.Thread(target=_follow, args=[follower, panel, ended], daemon=True).start()
        try:
            yield
        finally:
            ended.set()


def _follow(follower: Follower, panel: "Panel", ended: threading.Event) -> None:
    while not ended.is_set():
        with suppress(OSError, ValueError, UserError):  # A job is writing the file just now.
            panel.show(follower.look())
        ended.wait(follower.pause_seconds)


@contextmanager
def _diverting_stderr(show: Callable[[bytes], None]) -> Iterator[None]:
    """By its descriptor, which the jobs on this machine inherit."""
    reading, writing = os.pipe()
    original, ended = os.dup(_STDERR), threading.Event()
    relay = threading.Thread(target=_relay, args=[reading, show, ended], daemon=True)
    relay.start()
    sys.stderr.flush()
    os.dup2(writing, _STDERR)
    os.close(writing)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(original, _STDERR)
        os.close(original)
        ended.set()
        relay.join(_CLOSING_SECONDS)


def _relay(reading: int, show: Callable[[bytes], None], ended: threading.Event) -> None:
    """Whole lines. It can't wait for the pipe's end, which a stray process may hold open."""
    pending = b""
    while True:
        if not select.select([reading], [], [], _POLL_SECONDS)[0]:
            if ended.is_set():
                break
            continue
        if not (piece := os.read(reading, 1 << 16)):
            break
        lines, newline, pending = (pending + piece).rpartition(b"\n")
        if newline:
            show(lines)
    os.close(reading)
    if pending:
        show(pending)
