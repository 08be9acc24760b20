"""`report.scaling`: sorts a table's runs into arms, and gives their savings and predictions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from makelm.config.schema import Scaling
from makelm.planning.runs import Labels, describe
from makelm.results.cells import Cell, Column
from makelm.results.ladders import SCALE_STEP, Arm, Point
from makelm.results.laws import Interval, interval
from makelm.results.savings import Saving, savings
from makelm.results.tables import EntryTable
from makelm.units import format_count

# A best size that is less certain than by this factor is no advice.
_WIDEST_SPLIT = 100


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
        yield ScalingResults(column, arms, list(savings(arms, baseline)), predicted, notes)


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
    return any(max(values) > SCALE_STEP * min(values) for values in spans)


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
