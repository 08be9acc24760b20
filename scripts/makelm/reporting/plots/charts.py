"""The kinds of plot, as data."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from makelm.reporting.sweeps import Sweep

MAX_SERIES = 10
"""As many as have colours that can be told apart."""


@dataclass(frozen=True)
class Line:
    x: Sequence[float]
    y: Sequence[float]
    margins: Sequence[float] | None = None
    """Half of each point's interval."""


@dataclass(frozen=True)
class LineChart:
    title: str
    x_label: str
    y_label: str
    series: Mapping[str, Sequence[Line]]
    """The lines of one name, such as its seeds, share a colour."""
    has_markers: bool = False


@dataclass(frozen=True)
class DotChart:
    title: str
    x_label: str
    categories: Sequence[str]
    series: Mapping[str, Line]
    """`y` is a place in `categories`."""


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
