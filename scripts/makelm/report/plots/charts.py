"""An entry's plots as data: the kinds of chart, and scores by tokens, compute and category."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from makelm.report.scaling import scaling_lines
from makelm.results.lineage import SNAPSHOT_AXIS
from makelm.results.scaling import ScalingResults
from makelm.results.sweeps import Sweep
from makelm.results.tables import CategoryScores, EntryTable

MAX_SERIES = 10
"""As many as have colours that can be told apart."""
MAX_DASHES = 4
CURVES = {
    "loss": ("training loss", "loss"),
    "validation_loss": ("held-out loss", "loss"),
    "reconstruction": ("reconstruction", "nats a sentence"),
    "kl": ("KL", "nats a sentence"),
    "beta": ("weight of the KL term", "beta"),
    "learning_rate": ("learning rate", "learning rate"),
    "tokens_per_second": ("throughput", "tokens a second"),
}
"""By their names in a history: the title, and the unit."""


@dataclass(frozen=True)
class Line:
    x: Sequence[float]
    y: Sequence[float]
    margins: Sequence[float] | None = None
    """Half of each point's interval."""
    style: Literal["joined", "points", "curve"] = field(default="joined", kw_only=True)
    dash: str = field(default="", kw_only=True)
    """One of its chart's `dashes`."""
    is_selected: bool | None = field(default=None, kw_only=True)
    """None where the chart shows no choice."""


@dataclass(frozen=True)
class LineChart:
    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Sequence[Line]]
    """The lines of one name, such as its seeds, share a colour."""
    has_markers: bool = False
    is_log_x: bool = False
    palette: Sequence[str] = ()
    """The series of all the plots that belong together, so that each has its own colour."""
    dashes: Sequence[str] = ()
    """The levels of the axis that dashes stand for. Without one they follow the colours."""
    y_range: tuple[float, float] | None = None
    """Of all the plots that belong together."""


@dataclass(frozen=True)
class DotChart:
    title: str
    x_label: str
    categories: Sequence[str]
    series: Mapping[str, Line]
    """`y` is a place in `categories`."""
    palette: Sequence[str] = ()


Chart = LineChart | DotChart | Sweep


def curve(history: Iterable[Mapping[str, Any]], x: str, y: str, limit: int) -> Line | None:
    """At most `limit` points, each the mean of as many neighbours as that takes."""
    points = [(point[x], point[y]) for point in history if math.isfinite(point.get(y, math.nan))]
    if not points:
        return None
    size = math.ceil(len(points) / limit)
    xs, ys = (
        values
        if size == 1
        else [fmean(values[start : start + size]) for start in range(0, len(values), size)]
        for values in zip(*points, strict=True)
    )
    return Line(xs, ys)


def in_batches(title: str, names: Iterable[str]) -> list[tuple[str, list[str]]]:
    """The series' names in groups that each fit one plot, with that plot's title."""
    names = list(names)
    count = math.ceil(len(names) / MAX_SERIES)
    return [
        (
            f"{title} ({index + 1} of {count})" if count > 1 else title,
            names[index * MAX_SERIES : (index + 1) * MAX_SERIES],
        )
        for index in range(count)
    ]


def scores_by_tokens(built: EntryTable) -> Iterator[LineChart]:
    """For an entry that starts from `NAME/snapshots`: a line for each of its other arms."""
    for column in built.columns if SNAPSHOT_AXIS in built.axes else ():
        points = defaultdict(list)
        for row in (row for row in built.rows if SNAPSHOT_AXIS in row.labels):
            cell = row.cells.get(column)
            scored = cell.parts[0].scored if cell else []
            tokens = [outcome.lineage.pretraining_tokens or 0 for outcome, _ in scored]
            if cell and cell.estimate and all(tokens):
                point = (fmean(tokens), cell.estimate.value, cell.estimate.margin() or 0.0)
                points[built.series_name(row, cell, without=SNAPSHOT_AXIS)].append(point)
        for title, names in in_batches(f"{column.heading} by pretraining tokens", points):
            series = {name: [Line(*zip(*sorted(points[name]), strict=True))] for name in names}
            yield LineChart(
                title,
                "pretraining tokens",
                column.declared.label,
                series,
                True,
                palette=list(points),
            )


def scores_by_compute(found: Sequence[ScalingResults]) -> Iterator[LineChart]:
    for scaling in found:
        column, arms = scaling.column, {arm.name: arm for arm in scaling.arms}
        for title, names in in_batches(f"{column.heading} by compute", arms):
            series = {
                name: [
                    Line(x, y, style="curve" if is_fit else "points")
                    for x, y, is_fit in scaling_lines(arms[name])
                ]
                for name in names
            }
            yield LineChart(
                title,
                "FLOPs",
                column.declared.label,
                series,
                True,
                is_log_x=True,
                palette=list(arms),
            )


def scores_by_category(found: Sequence[CategoryScores]) -> Iterator[DotChart]:
    for scores in found:
        categories = scores.categories
        for title, names in in_batches(f"{scores.column.heading} by category", scores.cells):
            series = {}
            for name in names:
                points = [
                    (cell.estimate.value, categories.index(category), cell.estimate.margin() or 0.0)
                    for category, cell in scores.cells[name].items()
                    if cell.estimate
                ]
                if points:
                    series[name] = Line(*zip(*points, strict=True))
            yield DotChart(
                title, scores.column.declared.label, categories, series, list(scores.cells)
            )
