"""Adds up the estimates of steps, and puts them in words."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from makelm.units import format_bytes, format_count, format_duration
from makelm.workdir.cost.estimate import Cost, Estimate
from makelm.workdir.cost.nodes import NOT_FETCHED

_MAX_NOTES = 6


@dataclass(frozen=True)
class Total:
    tokens: int
    gpu_hours: float
    cpu_core_hours: float
    disk_bytes: int
    checkpoint_bytes: int
    """The most that one step holds while it trains."""
    unestimated_steps: int
    """These are missing from the sums."""

    @classmethod
    def of(cls, estimates: Iterable[Estimate]) -> "Total":
        steps = list(estimates)

        def hours(device: str) -> float:
            return sum(step.device_hours or 0.0 for step in steps if step.device == device)

        return cls(
            sum(step.tokens or 0 for step in steps), hours("gpu"), hours("cpu"),
            sum(step.disk_bytes or 0 for step in steps),
            max((step.checkpoint_bytes for step in steps), default=0),
            sum(step.disk_bytes is None for step in steps),
        )  # fmt: skip

    def __str__(self) -> str:
        parts = [f"{format_count(self.tokens)} tokens"] if self.tokens else []
        for hours, unit in ((self.gpu_hours, "GPU-hours"), (self.cpu_core_hours, "core-hours")):
            if hours >= 2:
                parts.append(f"{hours:,.{int(hours < 100)}f} {unit}")
            elif hours:
                amount = f"{hours:.2g}" if hours >= 0.01 else "under 0.01"
                parts.append(f"{amount} {unit} ({format_duration(3600 * hours)})")
        parts += [f"{format_bytes(self.disk_bytes)} of disk"] if self.disk_bytes else []
        text = ", ".join(parts)
        if not self.unestimated_steps:
            return text
        return f"{text}, not counting {_steps(self.unestimated_steps)}" if text else "cost unknown"


def describe_cost(cost: Cost, free_bytes: int) -> list[str]:
    steps = list(cost.steps.values())
    total = Total.of(steps)
    lines = [f"Estimate: {total}. The disk has {format_bytes(free_bytes)} free."]
    if total.checkpoint_bytes:
        size = format_bytes(total.checkpoint_bytes)
        lines.append(f"  Each run holds up to {size} of checkpoints while it trains.")
    if total.disk_bytes + total.checkpoint_bytes > free_bytes:
        lines.append("  Warning: this may not fit. `makelm gc` lists what can go.")
    hours: Counter[str] = Counter()
    for step in steps:
        if step.device_hours:
            hours[step.basis] += round(3600 * step.device_hours)
    lines += _first([f"Speed {basis}." for basis, _ in hours.most_common()])
    lines += _first([f"Assumed: {assumption}." for assumption in cost.assumptions])
    unknown = Counter(step.basis for step in steps if step.disk_bytes is None)
    lines += _first([f"Not counted: {_steps(n)}, since {why}." for why, n in unknown.most_common()])
    if any(step.device_hours is None and step.basis.endswith(NOT_FETCHED) for step in steps):
        rules = "download_model download_dataset download_url"
        lines.append(f"  To fetch inputs first, add to `makelm run`: -- --until {rules}")
    return lines


def _steps(count: int) -> str:
    return f"{count:,} step{'s' * (count > 1)}"


def _first(notes: list[str]) -> list[str]:
    more = [f"And {len(notes) - _MAX_NOTES} more; --json lists them all."]
    return [f"  {note}" for note in notes[:_MAX_NOTES] + more * (len(notes) > _MAX_NOTES)]
