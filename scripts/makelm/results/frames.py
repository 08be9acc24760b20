"""Results as data frames of objects, in which whole numbers stay whole beside missing ones."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import pandas as pd

from makelm.planning.runs import RESULT_COLUMNS, describe
from makelm.results.cells import Cell, Column
from makelm.results.comparisons import Comparison
from makelm.results.entries import EntryResults
from makelm.results.intervals import Estimate
from makelm.results.laws import interval
from makelm.results.runs import WORSENED, Outcome
from makelm.results.tables import AVERAGE

_OF_THE_MODEL = ("parameters", "tokens_trained", "flops")
_SCORE = (
    "task", "split", "metric", "mean", "low", "high", "seeds", "replicate", "examples", "official",
    "fingerprint", "chosen", "selected_on", "remarks",
)  # fmt: skip
_NOISE = ("sd", "signal_to_noise")
_DIFFERENCE = (
    "baseline", "difference", "difference_low", "difference_high", "p", "p_holm",
    "difference_seeds", "difference_remarks",
)  # fmt: skip


def entry_frame(entry: EntryResults) -> pd.DataFrame:
    """A line for each cell, or for each of its comparisons where it has several."""
    axes = entry.built.axes
    columns = [*_SCORE, *(_DIFFERENCE if entry.comparisons else ()), *_NOISE]
    lines = [
        [*(labels.get(axis) for axis in axes), *(values.get(name) for name in columns)]
        for labels, values in _lines(entry)
    ]
    older = columns[: -len(_NOISE)]
    headings = [f"{entry.name}.{axis}" if axis in older else axis for axis in axes]
    # An axis keeps its column, though a later release has one of that name.
    noise = [f"score_{name}" if name in axes else name for name in _NOISE]
    return pd.DataFrame(lines, columns=[*headings, *older, *noise], dtype=object)


def categories_frame(entry: EntryResults) -> pd.DataFrame:
    """A line for each cell of the tables by category."""
    columns = (
        "task",
        "split",
        "metric",
        "mean",
        "low",
        "high",
        "sd",
        "seeds",
        "examples",
        "remarks",
    )
    lines = [
        [name, category, *map(_score(cell).get, columns)]
        for scores in entry.categories
        for name, cells in scores.cells.items()
        for category, cell in cells.items()
    ]
    return pd.DataFrame(lines, columns=["row", "category", *columns], dtype=object)


def _lines(entry: EntryResults) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    differences = defaultdict(list)
    for comparison in entry.comparisons:
        differences[comparison.cells[0]].append(_difference(comparison))
    for row in entry.built.rows:
        for cell in row.cells.values():
            score = _score(cell) | {"signal_to_noise": entry.signal_to_noise.get(cell.column)}
            yield from ((row.labels, score | more) for more in differences[cell] or [{}])
    for name, scores in entry.built.reference_rows.items():
        for column, value in scores.items():
            yield {"model": name}, {**_place(column), "mean": value}


def _place(column: Column) -> dict[str, str]:
    return {"task": column.task, "split": column.split, "metric": column.metric}


def _score(cell: Cell) -> dict[str, Any]:
    first = cell.outcomes[0]
    values: dict[str, Any] = {
        **_place(cell.column),
        **dict(zip(("mean", "low", "high"), _bounds(cell.estimate), strict=False)),
        "seeds": len(cell.values) if cell.replicate else None,
        "replicate": cell.replicate,
        "sd": cell.sd,
        "remarks": ", ".join(cell.remarks),
    }
    if cell.column.metric != AVERAGE:
        values["task"] = first.run.task
        if cell.values:
            values |= {n: cell.scores[0].get(n) for n in ("examples", "official", "fingerprint")}
        if first.selection:
            values["chosen"] = describe(first.run.grid)
            values["selected_on"] = first.selection.settings["split"]
    return values


def _difference(comparison: Comparison) -> dict[str, Any]:
    return {
        "baseline": comparison.baseline.name,
        **dict(zip(_DIFFERENCE[1:], _bounds(comparison.estimate), strict=False)),
        "p": comparison.p,
        "p_holm": comparison.p_holm,
        "difference_seeds": comparison.seeds,
        "difference_remarks": ", ".join(comparison.remarks),
    }


def _bounds(estimate: Estimate | None) -> list[float]:
    """The value and the interval's ends, as far as they exist."""
    if estimate is None:
        return []
    margin = estimate.margin()
    return [estimate.value, *([estimate.value - margin, estimate.value + margin] if margin else [])]


def runs_frame(outcomes: list[Outcome]) -> pd.DataFrame:
    rows = [
        {
            "entry": outcome.run.entry,
            "model": outcome.run.model,
            **{name: score.get(name) for name in ("task", "split", "metric", "value", "examples")},
            **outcome.run.seeds,
            "key": outcome.run.step.key,
            "status": WORSENED if outcome.setback else outcome.status,
            "selected": outcome.selected,
            **outcome.run.arm,
            **outcome.run.grid,
        }
        for outcome in outcomes
        for score in outcome.scores
    ]
    columns = dict.fromkeys([*RESULT_COLUMNS, *(name for row in rows for name in row)])
    frame = pd.DataFrame(rows, columns=list(columns), dtype=object)
    for name in _OF_THE_MODEL:
        values = [getattr(one.lineage, name) for one in outcomes for _ in one.scores]
        # An axis of this name keeps its column.
        frame[f"model_{name}" if name in columns else name] = pd.Series(values, dtype=object)
    return frame


def scaling_frame(entry: EntryResults) -> pd.DataFrame:
    lines = []
    for scaling in entry.scaling:
        figures = [
            (arm.name, name, *interval(values))
            for arm in scaling.arms
            if arm.law
            for name, values in arm.law.coefficients.items()
        ]
        figures += [(s.arm.name, "compute_saved", *s.factor) for s in scaling.savings if s.factor]
        lines += [(*_place(scaling.column).values(), *figure) for figure in figures]
    return pd.DataFrame(lines, columns=[*_SCORE[:3], "arm", "figure", "value", "low", "high"])
