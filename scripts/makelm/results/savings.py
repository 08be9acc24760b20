"""The compute that an arm saves against the baseline, at equal loss and equal size.

Were each side to take its cheapest size, the better one would reach the loss with a small model,
and the other would need a large one only because its small runs had ended. On a ladder with few
tokens, a true factor of 2 then reads as 8.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from makelm.planning.runs import Labels, is_baseline
from makelm.results.ladders import SCALE_STEP, Arm, Point
from makelm.results.laws import Array, Interval, interval

# A law that is off by this factor from the compute that the runs took says nothing of savings.
_WORST_MISFIT = 2


@dataclass(frozen=True)
class Saving:
    arm: Arm
    baseline: Arm
    loss: float = math.nan
    """The lowest that both reach at one size."""
    factor: Interval | None = None
    """The baseline's compute over the arm's."""
    reason: str = ""
    """Why there is no factor."""
    p: float = 1.0
    """Two-sided, from the share of refits on the other side of 1."""
    sizes: tuple[float, float] | None = None
    """The arm's parameters and the baseline's. None where size grows along with the tokens."""


@dataclass(frozen=True, eq=False)
class _Curve:
    """Runs along which loss falls with compute: those of one size, or else the arm's best."""

    arm: Arm
    points: list[Point]

    @property
    def lowest(self) -> float:
        return min(point.loss for point in self.points)

    @property
    def highest(self) -> float:
        return self.points[0].loss

    @property
    def lowest_by_law(self) -> float:
        assert self.arm.law
        return float(self.arm.law.predict(self.arm.variables(self.points))[0].min())

    @property
    def flops_per_token(self) -> float:
        return self.points[-1].flops / self.points[-1].tokens

    @property
    def size(self) -> float | None:
        sizes = [point.parameters for point in self.points]
        return sizes[-1] if max(sizes) < SCALE_STEP * min(sizes) else None

    @property
    def is_short_of_tokens(self) -> bool:
        """Whether it turns to a larger model where the smaller one's runs merely ended."""
        last = self.points[-1]
        smaller = [p for p in self.arm.points if SCALE_STEP * p.parameters <= last.parameters]
        return not self.size and any(last.tokens < SCALE_STEP * p.tokens for p in smaller)

    def flops_to_reach(self, loss: float) -> Array:
        """For each of the law's rows."""
        assert self.arm.law
        if not self.arm.has_two_terms:
            return self.arm.law.last_needed(np.empty((1, 0)), loss)[:, 0]
        tokens = self.arm.law.last_needed([[self.points[-1].parameters]], loss)[:, 0]
        return tokens * self.flops_per_token

    def misfit(self, loss: float) -> str:
        """How the runs refute the law's compute for this loss, if they do."""
        flops = self.flops_to_reach(loss)[0]
        first = next(n for n, point in enumerate(self.points) if point.loss <= loss)
        if _WORST_MISFIT * self.points[first].flops < flops:
            return "far sooner"
        return "far later" if first and self.points[first - 1].flops > _WORST_MISFIT * flops else ""


def savings(arms: Sequence[Arm], baseline: Labels) -> Iterator[Saving]:
    bases = [arm for arm in arms if is_baseline(arm.labels, baseline)]
    for arm in (arm for arm in arms if arm not in bases):
        for base in bases:
            if all(
                arm.labels.get(a) == level for a, level in base.labels.items() if a not in baseline
            ):
                yield compute_saved(arm, base)


def compute_saved(arm: Arm, baseline: Arm) -> Saving:
    def untold(reason: str) -> Saving:
        return Saving(arm, baseline, reason=reason)

    if arm.examples != baseline.examples:
        return untold("they were scored on different examples or tokens")
    if not (arm.law and baseline.law):
        return untold("there are too few runs for a law")
    pairs = _of_like_size(_curves(arm), _curves(baseline))
    if any(curve.is_short_of_tokens for pair in pairs for curve in pair):
        return untold(
            "larger models had no more tokens than smaller ones. Run 3 sizes at 3 budgets, or let "
            "the tokens grow with the size"
        )
    losses = {pair: loss for pair in pairs if (loss := _lowest_in_common(pair))}
    if not losses:
        ahead = min(pairs[-1], key=lambda curve: curve.lowest).arm
        return untold(
            f"size for size, even the shortest run of {ahead.name} beats all the other's. "
            "Add smaller budgets"
        )
    (own, base), loss = min(losses.items(), key=lambda item: item[1])
    for curve in (own, base):
        if misfit := curve.misfit(loss):
            return untold(f"{curve.arm.name} got there {misfit} than its law says. Tune each size")
    with np.errstate(all="ignore"):
        factors = base.flops_to_reach(loss) / own.flops_to_reach(loss)
    refits = factors[1:][~np.isnan(factors[1:])]
    p = min(1.0, 2 * float(min((refits <= 1).mean(), (refits >= 1).mean())))
    sizes = (own.size, base.size) if own.size and base.size else None
    return Saving(arm, baseline, loss, interval(factors), p=p, sizes=sizes)


def _curves(arm: Arm) -> list[_Curve]:
    if not arm.has_two_terms:
        return [_Curve(arm, arm.fitted)]
    sizes = sorted({point.parameters for point in arm.points})
    return [_Curve(arm, [p for p in arm.points if p.parameters == size]) for size in sizes]


def _of_like_size(first: list[_Curve], second: list[_Curve]) -> list[tuple[_Curve, _Curve]]:
    """Those that are each other's nearest in FLOPs per token."""
    logs = [np.log([curve.flops_per_token for curve in curves]) for curves in (first, second)]
    gaps = np.abs(np.subtract.outer(*logs))
    return [
        (first[row], second[column])
        for row, column in enumerate(gaps.argmin(1))
        if gaps[:, column].argmin() == row
    ]


def _lowest_in_common(pair: Sequence[_Curve]) -> float | None:
    """Within the runs of both, and no lower than their laws get, which a lucky run can be."""
    lowest, highest = max(curve.lowest for curve in pair), min(curve.highest for curve in pair)
    by_law = max(curve.lowest_by_law for curve in pair)
    return min(max(lowest, by_law), highest) if lowest <= highest else None
