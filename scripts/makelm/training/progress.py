"""Shows how training goes, and its TFLOP/s and MFU: in the log, in files and to the trackers."""

import json
import logging
import math
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from makelm.config.resources import Resources
from makelm.files import write_json
from makelm.planning.flops import Flops, peak_tflops
from makelm.store.context import StepContext
from makelm.store.store import HISTORY, PROGRESS
from makelm.training.tracking.relay import Relay
from makelm.units import format_duration

if TYPE_CHECKING:
    from makelm.training.engine import Engine

# Fujitsu's number, and its first part, as Linux shows them.
_A64FX = re.compile(r"CPU implementer\s*: 0x46\b.*CPU part\s*: 0x001\b", re.DOTALL)
log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 15
_SECONDS_BETWEEN_FILES = 3


def work_and_peak(flops: Flops, resources: Resources, engine: "Engine") -> dict[str, float]:
    """The measurements that `speed` goes by."""
    known = {
        "flops_per_token": flops.training(recomputed=resources.activation_checkpointing),
        "model_flops_per_token": flops.training(),
    }
    peak = _job_peak(resources, engine)
    return known | {"peak_tflops": peak} if peak else known


def speed(measurements: Mapping[str, Any], tokens_per_second: float) -> dict[str, float]:
    """`tflops` of the whole job, recomputation included, and `mfu` without it, where known."""
    values = {}
    if "flops_per_token" in measurements:
        values["tflops"] = measurements["flops_per_token"] * tokens_per_second / 1e12
    if "peak_tflops" in measurements:
        useful = measurements["model_flops_per_token"] * tokens_per_second / 1e12
        values["mfu"] = useful / measurements["peak_tflops"]
    return values


def describe_speed(values: Mapping[str, Any]) -> str:
    """The end of a line in the log."""
    formats = {"tflops": ", {:.4g} TFLOP/s", "mfu": ", MFU {:.1%}"}
    return "".join(text.format(values[name]) for name, text in formats.items() if name in values)


def _job_peak(resources: Resources, engine: "Engine") -> float | None:
    if resources.peak_tflops:
        return resources.peak_tflops * resources.num_ranks
    if engine.device.type == "cuda":
        name, count = torch.cuda.get_device_name(engine.device), resources.num_ranks
    else:
        facts = Path("/proc/cpuinfo")
        is_a64fx = facts.exists() and _A64FX.search(facts.read_text())
        name, count = "A64FX" if is_a64fx else "", resources.nodes
    peak = peak_tflops(name, "tf32" if engine.uses_tf32 else engine.precision)
    return peak and peak * count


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
