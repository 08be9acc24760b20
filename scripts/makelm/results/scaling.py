"""`report.scaling`: a law for each arm of a table, its check, and the compute that an arm saves."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from makelm.config.schema import Scaling
from makelm.planning.runs import Labels, describe, is_baseline
from makelm.results.cells import Cell, Column
from makelm.results.laws import NUM_REFITS, Array, Law, fit_law, interval
from makelm.results.tables import EntryTable
from makelm.units import format_count

Interval = tuple[float, float, float]
"""An estimate, and the ends of its 95% interval."""

# An axis that changes neither size nor tokens by this factor tells arms apart, not scales.
_SCALE_STEP = 1.2
# In doublings. Less than this beside the main trend, and size and tokens can't be told apart.
_LEAST_SPREAD = 0.2
_SPARE_POINTS = 2
# A best size that is less certain than by this factor is no advice.
_WIDEST_SPLIT = 100
# A law that asks for so many times the compute of a run that got there says nothing of savings.
_WORST_MISFIT = 2


@dataclass(frozen=True)
class Point:
    parameters: float
    tokens: float
    flops: float
    loss: float
    by_seed: dict[int, float]


@dataclass(frozen=True, eq=False)
class Arm:
    labels: Labels
    name: str
    points: list[Point]
    """By compute."""
    examples: Any = None
    """Scores compare only where this is the same."""
    seed: int = 0

    @cached_property
    def has_two_terms(self) -> bool:
        """Whether the runs tell the effect of size from that of tokens."""
        logs = np.log2([[point.parameters, point.tokens] for point in self.points])
        if len(logs) < 5 + _SPARE_POINTS or any(len(set(one.round(1))) < 3 for one in logs.T):
            return False
        return bool(np.linalg.eigvalsh(np.cov(logs.T))[0] > _LEAST_SPREAD**2)

    @cached_property
    def law(self) -> Law | None:
        """In parameters and tokens or, failing that, in compute along the best runs."""
        if len(self.fitted) < 3 + _SPARE_POINTS:
            return None
        variables, losses = self.variables(self.fitted), [point.loss for point in self.fitted]
        return fit_law(variables, losses, seed=self.seed, shifts=self._seed_shifts())

    @cached_property
    def fitted(self) -> list[Point]:
        """A law in compute would be misled by models that are far too small or too large."""
        if self.has_two_terms or len({round(math.log2(p.parameters), 1) for p in self.points}) == 1:
            return self.points
        return [
            p for n, p in enumerate(self.points) if all(p.loss < q.loss for q in self.points[:n])
        ]

    def variables(self, points: Sequence[Point]) -> Array:
        return np.array(
            [[p.parameters, p.tokens] if self.has_two_terms else [p.flops] for p in points]
        )

    @cached_property
    def left_out(self) -> float:
        """The largest run's loss, as the others predict it."""
        *others, largest = self.fitted
        law = fit_law(self.variables(others), [point.loss for point in others], refits=0)
        return float(law.predict(self.variables([largest]))[0, 0])

    @cached_property
    def flops_per_parameter_token(self) -> float:
        largest = max(self.points, key=lambda point: point.parameters)
        return largest.flops / largest.parameters / largest.tokens

    @cached_property
    def reach(self) -> tuple[float, float]:
        """The lowest loss that both its law and one of its runs get to, and its cheapest run's."""
        assert self.law
        losses = self.law.predict(self.variables(self.fitted))[0]
        return max(float(losses.min()), min(p.loss for p in self.fitted)), float(losses[0])

    def flops_to_reach(self, loss: float) -> Array:
        """For each of the law's rows, with the best of the sizes that got so far in their runs."""
        assert self.law
        if not self.has_two_terms:
            return self.law.last_needed(np.empty((1, 0)), loss)[:, 0]
        longest = list({point.parameters: point for point in self.points}.values())
        tokens = self.law.last_needed([[point.parameters] for point in longest], loss)
        within = tokens[0] <= [1.001 * point.tokens for point in longest]
        # Where larger models did no better, the law can deny a loss to a size that reached it.
        within |= [point.loss <= loss for point in longest]
        flops = tokens * [point.flops / point.tokens for point in longest]
        return np.asarray(flops[:, within].min(1))

    def _seed_shifts(self) -> Array:
        """A seed's luck is shared by its runs, and by other arms, which draw the same numbers."""
        seeds = sorted(set.intersection(*(set(point.by_seed) for point in self.fitted)))
        if (count := len(seeds)) < 2:
            return np.zeros(1)
        luck = np.log([[point.by_seed[seed] for seed in seeds] for point in self.fitted]).mean(0)
        random = np.random.default_rng(seeds)
        normal = random.standard_normal((NUM_REFITS, count)) @ (luck - luck.mean())
        return np.asarray(normal / np.sqrt(count * random.chisquare(count - 1, NUM_REFITS)))


@dataclass(frozen=True)
class Saving:
    arm: Arm
    baseline: Arm
    loss: float = math.nan
    """The lowest that both reach."""
    factor: Interval | None = None
    """The baseline's compute over the arm's."""
    reason: str = ""
    """Why there is no factor."""
    p: float = 1.0
    """Two-sided, from the share of refits on the other side of 1."""


@dataclass(frozen=True)
class Prediction:
    arm: Arm
    is_best_split: bool
    parameters: Interval
    tokens: Interval
    flops: float
    loss: Interval

    @property
    def is_settled(self) -> bool:
        return self.parameters[2] <= _WIDEST_SPLIT * self.parameters[1]

    @property
    def remark(self) -> str:
        if not self.is_settled:
            return "the runs can't tell the best split: add sizes, and tune each one's rate"
        beyond = self.flops / self.arm.points[-1].flops
        sizes = [point.parameters for point in self.arm.points]
        if beyond > 1.05:
            return f"extrapolated to {format_count(beyond)} times the largest run"
        is_within = min(sizes) / 1.05 <= self.parameters[0] <= max(sizes) * 1.05
        if not is_within:
            return "extrapolated beyond the sizes that were run"
        longer = self.tokens[0] / max(point.tokens for point in self.arm.points)
        return f"extrapolated to {longer:,.1f} times the most tokens run" if longer > 1.05 else ""


@dataclass(frozen=True)
class ScalingResults:
    column: Column
    arms: list[Arm]
    savings: list[Saving]
    predictions: list[Prediction]
    notes: list[str]


def fit_scaling(built: EntryTable, settings: Scaling, baseline: Labels) -> Iterator[ScalingResults]:
    lower = [column for column in built.columns if column.declared.higher_is_better is False]
    for column in (one for one in lower if one.metric == (settings.metric or lower[0].metric)):
        cells = [(row.labels, row.cells[column]) for row in built.rows if column in row.cells]
        known = [(labels, cell, point) for labels, cell in cells if (point := _point(cell))]
        notes = []
        if missing := len(cells) - len(known):
            notes.append(
                f"{missing} of {len(cells)} rows have no score or no known size, and are left out."
            )
        if any(
            one.lineage.flops is None for _, cell, _ in known for one, _ in cell.parts[0].scored
        ):
            notes.append("Where FLOPs were not counted, they are taken as 6 x parameters x tokens.")
        axes = settings.arms or [
            axis for axis in built.varied_axes if axis in baseline or not _sets_scale(axis, known)
        ]
        groups = defaultdict(list)
        for labels, cell, point in known:
            own = {axis: labels[axis] for axis in axes if axis in labels}
            groups[repr(own), cell.fingerprint].append((own, cell.mark, point))
        arms: list[Arm] = []
        for (_, examples), members in groups.items():
            own, mark, _ = members[0]
            name = (describe(own) or built.table.entry) + (f" [{mark}]" if mark else "")
            points = sorted((point for *_, point in members), key=lambda point: point.flops)
            arms.append(Arm({"entry": built.table.entry, **own}, name, points, examples, len(arms)))
        predicted = [one for arm in arms for one in predictions(arm, settings)]
        yield ScalingResults(column, arms, list(_savings(arms, baseline)), predicted, notes)


def _point(cell: Cell) -> Point | None:
    lineages = [outcome.lineage for outcome, _ in cell.parts[0].scored]
    sizes = [(one.parameters or 0, one.pretraining_tokens or 0, one.flops) for one in lineages]
    if not cell.estimate or min(cell.values.values()) <= 0 or not all(n and d for n, d, _ in sizes):
        return None
    columns = zip(*((n, d, flops or 6 * n * d) for n, d, flops in sizes), strict=True)
    parameters, tokens, flops = map(fmean, columns)
    return Point(parameters, tokens, flops, cell.estimate.value, cell.values)


def _sets_scale(axis: str, known: Sequence[tuple[Labels, Cell, Point]]) -> bool:
    lines = defaultdict(list)
    for labels, _, point in known:
        lines[repr({**labels, axis: None})].append((point.parameters, point.tokens))
    spans = (values for line in lines.values() for values in zip(*line, strict=True))
    return any(max(values) > _SCALE_STEP * min(values) for values in spans)


def _savings(arms: Sequence[Arm], baseline: Labels) -> Iterator[Saving]:
    bases = [arm for arm in arms if is_baseline(arm.labels, baseline)]
    for arm in (arm for arm in arms if arm not in bases):
        for base in bases:
            if all(
                arm.labels.get(a) == level for a, level in base.labels.items() if a not in baseline
            ):
                yield compute_saved(arm, base)


def compute_saved(arm: Arm, baseline: Arm) -> Saving:
    if arm.examples != baseline.examples:
        return Saving(arm, baseline, reason="they were scored on different examples or tokens")
    if not (arm.law and baseline.law):
        return Saving(arm, baseline, reason="there are too few runs for a law")
    loss = max(arm.reach[0], baseline.reach[0])
    if loss > min(arm.reach[1], baseline.reach[1]):
        ahead = arm if arm.reach[0] < baseline.reach[0] else baseline
        reason = f"even the cheapest run of {ahead.name} beats all the other's. Add smaller runs"
        return Saving(arm, baseline, reason=reason)
    with np.errstate(all="ignore"):
        needed = {one: one.flops_to_reach(loss) for one in (arm, baseline)}
        factors = needed[baseline] / needed[arm]
    for one, flops in needed.items():
        if any(p.loss <= loss and _WORST_MISFIT * p.flops < flops[0] for p in one.points):
            reason = f"a run of {one.name} got there far sooner than its law says. Tune each size"
            return Saving(arm, baseline, reason=reason)
    refits = factors[1:][~np.isnan(factors[1:])]
    p = min(1.0, 2 * float(min((refits <= 1).mean(), (refits >= 1).mean())))
    return Saving(arm, baseline, loss, interval(factors), p=p)


def predictions(arm: Arm, settings: Scaling) -> Iterator[Prediction]:
    if not (law := arm.law):
        return
    each = arm.flops_per_parameter_token
    for size in settings.predict:
        point = Point(size.parameters, size.tokens, each * size.parameters * size.tokens, 0, {})
        loss = interval(law.predict(arm.variables([point]))[:, 0])
        yield Prediction(
            arm, False, (point.parameters,) * 3, (point.tokens,) * 3, point.flops, loss
        )
    for flops in (settings.flops or [arm.points[-1].flops]) if arm.has_two_terms else ():
        parameters = law.best_parameters(flops / each)
        tokens = flops / each / parameters
        losses = law.predict(np.column_stack([parameters, tokens])).diagonal()
        yield Prediction(arm, True, interval(parameters), interval(tokens), flops, interval(losses))
