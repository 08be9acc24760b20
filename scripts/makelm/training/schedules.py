"""Learning-rate schedules, as functions of the run's progress in steps or hours."""

import math
from collections.abc import Callable
from pathlib import Path

from makelm.plugins import load_plugin
from makelm.study.training import Schedule

# ExtremeBERT's constants: the peak holds for about 7/8 of the run, then falls by 1/sqrt(2) at
# ever shorter intervals.
_ELASTIC_RATIO = 1 / 1.4142
_ELASTIC_DELAY = 5


def warmup_length(schedule: Schedule, length: float) -> float:
    if schedule.warmup_steps is not None:
        return schedule.warmup_steps
    return round(schedule.warmup_fraction * (schedule.decay_steps or length), 9)


def make_schedule(
    schedule: Schedule,
    peak: float,
    length: float,
    *,
    timed: bool = False,
    plugin_file: Path | None = None,
) -> Callable[[float], float]:
    """The rate at a position: the updates already made, or with `timed` the hours spent."""
    warmup, end = warmup_length(schedule, length), schedule.decay_steps or length
    floor = schedule.min_learning_rate
    own = load_plugin(plugin_file, schedule.plugin[1]) if plugin_file and schedule.plugin else None

    def rate(position: float) -> float:
        if position < warmup:
            return peak * position / warmup
        elapsed, span = position - warmup, end - warmup
        if schedule.kind == "constant":
            return peak
        if elapsed >= span:
            return floor
        if own:
            factor = float(own(elapsed / span, **(schedule.options or {})))
        else:
            factor = _factor(schedule, peak, elapsed, span, timed)
        return floor + (peak - floor) * factor

    return rate


def _factor(schedule: Schedule, peak: float, elapsed: float, span: float, timed: bool) -> float:
    match schedule.kind:
        case "linear":
            return 1 - elapsed / span
        case "cosine":
            return (1 + math.cos(math.pi * elapsed / span)) / 2
        case "step":
            return float(schedule.decay_rate ** -math.floor(elapsed * schedule.intervals / span))
        case "inverse_time":
            return 1 / (1 + peak * elapsed * schedule.decay_rate)
        case "elastic_step_decay":
            remaining = 1 - elapsed / (span if timed else max(1, math.floor(span)))
            if remaining <= 0:
                return 0.0
            drops = math.floor(math.log(remaining) / math.log(_ELASTIC_RATIO))
            return min(1.0, (0.5 / _ELASTIC_RATIO) ** (drops - _ELASTIC_DELAY))
    raise AssertionError(schedule.kind)
