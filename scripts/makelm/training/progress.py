"""Shows how training goes: in the log, `history.jsonl`, `progress.json` and the trackers."""

import json
import logging
import math
import time
from typing import Any

from makelm.files import write_json
from makelm.store.context import StepContext
from makelm.store.store import HISTORY, PROGRESS
from makelm.training.throughput import describe_speed, speed
from makelm.training.tracking.relay import Relay
from makelm.units import format_duration

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 15
_SECONDS_BETWEEN_FILES = 3


class Progress:
    def __init__(
        self, context: StepContext, history: list[dict[str, Any]], *, active: bool
    ) -> None:
        """`history` is what a resumed run had recorded. Only the `active` process writes."""
        self._context, self._active = context, active
        self._last_line = time.monotonic()
        self._last_file = -math.inf
        if active:
            (context.folder / HISTORY).write_text(
                "".join(f"{json.dumps(point)}\n" for point in history)
            )
            self._relay = Relay(context, history)

    def record(self, point: dict[str, Any]) -> None:
        """One point of the curves: `step`, `tokens`, `seconds` and what was measured there."""
        if "tokens_per_second" in point:
            point |= speed(self._context.measurements, point["tokens_per_second"])
        if self._active:
            with (self._context.folder / HISTORY).open("a") as handle:
                handle.write(f"{json.dumps(point)}\n")
            self._relay.send("point", point=point)

    def show(self, point: dict[str, Any], total_steps: int | None, seconds_left: float) -> None:
        now = time.monotonic()
        if self._active and now - self._last_file >= _SECONDS_BETWEEN_FILES:
            self._last_file = now
            state = {**point, "total_steps": total_steps, "seconds_left": seconds_left}
            write_json(self._context.folder / PROGRESS, state)
        if self._active and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            log.info(
                "%s: step %d%s, loss %.3f, %s tokens/s%s, %s left",
                self._context.name, point["step"], f"/{total_steps}" if total_steps else "",
                point["loss"], f"{point['tokens_per_second']:,.0f}", describe_speed(point),
                format_duration(seconds_left),
            )  # fmt: skip

    def close(self, outcome: str) -> None:
        """Training has ended; see `Tracker.finish`. Scores may still be recorded."""
        if self._active:
            self._relay.send("close", outcome=outcome)
