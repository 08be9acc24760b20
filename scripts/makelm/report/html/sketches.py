"""A run's own curves, cheap enough to give every one of a thousand runs its own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from makelm.report.plots.charts import CURVES
from makelm.results.runs import History

WIDTH, HEIGHT = 200, 70
_BUCKETS = 30


@dataclass(frozen=True)
class Sketch:
    """Its figures are logged values, and the ends of its axes."""

    title: str
    points: str
    low: float
    high: float
    last: float
    steps: tuple[int, int]


def sketch_curves(history: History) -> Iterator[Sketch]:
    recorded = {name for point in history for name in point}
    for quantity in (name for name in CURVES if name in recorded):
        logged = ((point["step"], point.get(quantity, math.nan)) for point in history)
        points = [(step, value) for step, value in logged if math.isfinite(value)]
        if len(points) < 2:
            continue
        (first, _), (last, final) = points[0], points[-1]
        low, high = min(value for _, value in points), max(value for _, value in points)
        drawn = " ".join(
            f"{(x - first) / (last - first or 1) * WIDTH:.0f},"
            f"{((high - y) / (high - low) if high > low else 0.5) * HEIGHT:.0f}"
            for x, y in _thinned(points)
        )
        yield Sketch(CURVES[quantity][0], drawn, low, high, final, (first, last))


def _thinned(points: Sequence[tuple[int, float]]) -> list[tuple[int, float]]:
    """Keeps each stretch's lowest and highest point: a mean would hide a spike."""
    size, kept = math.ceil(len(points) / _BUCKETS), {points[0], points[-1]}
    for start in range(0, len(points), size):
        stretch = sorted(points[start : start + size], key=lambda point: point[1])
        kept |= {stretch[0], stretch[-1]}
    return sorted(kept)
