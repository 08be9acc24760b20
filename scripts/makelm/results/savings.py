"""The compute that an arm saves against the baseline, at equal loss and equal size.

Were each side to take its cheapest size, the better one would reach the loss with a small model,
and the other would need a large one only because its small runs had ended. On a ladder with few
tokens, a true factor of 2 then reads as 8.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from makelm.planning.runs import Labels, is_baseline
from makelm.results.ladders import SCALE_STEP, Arm, Point
from makelm.results.laws import Array, Interval, interval

# In log FLOPs: how far beyond the runs an interval's end is looked for.
_BEYOND = np.log(100)
_GRID_POINTS = 1000


@dataclass(frozen=True)
class SavingAtSize:
    parameters: tuple[float, float] | None
    """The arm's and the baseline's. None where size grows along with the tokens."""
    loss: float
    """The lowest that both reach."""
    factor: Interval


@dataclass(frozen=True)
class Saving:
    arm: Arm
    baseline: Arm
    factor: Interval | None = None
    """The baseline's compute over the arm's: the geometric mean over the sizes."""
    by_size: Sequence[SavingAtSize] = ()
    """From small to large."""
    reason: str = ""
    """Why there is no factor."""
    p: float = 1.0
    """Two-sided, from the share of redraws on the other side of 1."""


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

    def log_flops_to_reach(self, loss: float) -> Array:
        """By the runs, and then by each redraw of their noise.

        The curve goes through the runs, and the law only bends it between them: one law for all
        sizes can miss a size's runs by more than the arms differ.
        """
        arm, runs = self.arm, np.log([point.flops for point in self.points])
        assert arm.law
        grid = np.union1d(runs, np.linspace(runs[0] - _BEYOND, runs[-1] + _BEYOND, _GRID_POINTS))
        size, each = self.points[-1].parameters, self.flops_per_token
        along = [Point(size, flops / each, flops, 0, {}) for flops in np.exp(grid)]
        by_law = np.log(arm.law.predict(arm.variables(along))[0] / loss)
        own = [arm.fitted.index(point) for point in self.points]
        errors = arm.residuals[own] + np.vstack([np.zeros(len(own)), arm.noise[:, own]])
        gaps = np.minimum.accumulate([by_law + np.interp(grid, runs, one) for one in errors], 1)
        return np.array([np.interp(0, -gap, grid) for gap in gaps])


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
    by_size, logs = [], []
    for own, base in pairs:
        loss = max(own.lowest, base.lowest)
        if loss <= min(own.highest, base.highest):
            logs.append(base.log_flops_to_reach(loss) - own.log_flops_to_reach(loss))
            sizes = (own.size, base.size) if own.size and base.size else None
            by_size.append(SavingAtSize(sizes, loss, interval(np.exp(logs[-1]))))
    if not by_size:
        ahead = min(pairs[-1], key=lambda curve: curve.lowest).arm
        return untold(
            f"size for size, even the shortest run of {ahead.name} beats all the other's. "
            "Add smaller budgets"
        )
    factors = np.exp(np.mean(logs, 0))
    p = min(1.0, 2 * float(min((factors[1:] <= 1).mean(), (factors[1:] >= 1).mean())))
    return Saving(arm, baseline, interval(factors), by_size, p=p)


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
