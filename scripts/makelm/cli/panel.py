"""Draws a run's progress: a bar for each stage, the steps at work, and the time left."""

import os
import threading
from contextlib import suppress
from typing import IO, Self

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from makelm.planning.steps import STAGES
from makelm.workdir.progress import Progress
from makelm.workdir.status import StepStatus

_MAX_LISTED = 8
_BAR_WIDTH = 40


class _Console(Console):
    def show_cursor(self, show: bool = True) -> bool:
        return False  # Hidden, it would stay so after a kill or Ctrl-Z.


class Panel:
    """Leaves nothing behind. A terminal that has gone away is no error: the run goes on."""

    def __init__(self, terminal: IO[str]) -> None:
        self._terminal, self._lock = terminal, threading.Lock()
        self._console = _Console(file=terminal, force_terminal=True, force_interactive=True)
        self._live = Live(
            console=self._console, auto_refresh=False, transient=True,
            redirect_stdout=False, redirect_stderr=False,
        )  # fmt: skip
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock, suppress(OSError):
            self._is_closed = True
            self._live.stop()

    def show(self, progress: Progress) -> None:
        with self._lock, suppress(OSError):
            if self._is_closed or self._is_in_background():
                return
            # rich would ask stderr, which is a pipe by now.
            columns, rows = os.get_terminal_size(self._terminal.fileno())
            self._console.size = (columns or 80, rows or 24)
            self._live.update(render(progress, self._console.height))
            self._live.start()
            self._live.refresh()

    def print(self, lines: bytes) -> None:
        """Above the panel, as they are."""
        text = lines.decode(self._console.encoding, "replace")
        with self._lock, suppress(OSError, ValueError):
            if self._is_in_background():
                self._terminal.write(f"{text}\n")
                self._terminal.flush()
            else:
                self._console.print(Segments([Segment(text), Segment.line()]), crop=False)

    def _is_in_background(self) -> bool:
        """After `&` or `bg`, the foot of the terminal is the shell's."""
        try:
            return os.tcgetpgrp(self._terminal.fileno()) != os.getpgrp()
        except OSError:
            return False


def render(progress: Progress, height: int) -> RenderableType:
    bars = Table.grid(padding=(0, 2))
    bars.add_column(no_wrap=True)
    bars.add_column(max_width=_BAR_WIDTH)
    bars.add_column(justify="right", no_wrap=True)
    for stage in STAGES:
        if states := [step.state for step in progress.steps if step.stage == stage]:
            done, total = states.count("done"), len(states)
            bar = ProgressBar(total, done, complete_style="cyan", finished_style="green")
            bars.add_row(stage, bar, f"{done}/{total}")
    notable = [
        step for state in ("running", "failed") for step in progress.steps if step.state == state
    ]
    # A step may take two lines, and so may the summary.
    room = max(1, min(_MAX_LISTED, (height - bars.row_count - 5) // 2))
    lines = [_line(step) for step in notable[:room]]
    if len(notable) > room:
        lines.append(Text(f"  and {len(notable) - room} more; `makelm status` lists them"))
    return Group(Text(), bars, *lines, Text(str(progress), style="bold"))


def _line(step: StepStatus) -> Text:
    if step.state == "failed":
        text = f"  failed: {step.name}: {' '.join(step.detail.split())}"
        return Text(text, style="red", no_wrap=True, overflow="ellipsis")
    line = Text(f"  running: {step.stage} {step.name}")
    return line.append(f": {step.describe_progress()}" if step.progress else "", style="cyan")
