"""CSV files: an entry's figures at full precision, and text that no spreadsheet will run."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from makelm.reporting.cells import Cell
from makelm.reporting.comparisons import Comparison
from makelm.reporting.intervals import Estimate
from makelm.reporting.references import published_scores
from makelm.reporting.sheets import EntryResults
from makelm.reporting.tables import AVERAGE
from makelm.study.runs import describe

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SCORE = (
    "task", "split", "metric", "mean", "low", "high", "seeds", "replicate", "examples", "official",
    "fingerprint", "chosen", "selected_on", "remarks",
)  # fmt: skip
_DIFFERENCE = (
    "baseline", "difference", "difference_low", "difference_high", "p", "p_holm",
    "difference_seeds", "difference_remarks",
)  # fmt: skip


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    safe = [[_inert(value) for value in line] for line in frame.itertuples(index=False, name=None)]
    headings = [_inert(name) for name in frame.columns]
    # As objects, whole numbers stay whole in columns that some lines lack.
    pd.DataFrame(safe, columns=headings, dtype=object).to_csv(path, index=False)


def entry_frame(entry: EntryResults) -> pd.DataFrame:
    """A line for each cell, or for each of its comparisons where it has several."""
    axes = entry.built.axes
    columns = [*_SCORE, *(_DIFFERENCE if entry.comparisons else ())]
    lines = [
        [*(labels.get(axis) for axis in axes), *(values.get(name) for name in columns)]
        for labels, values in _lines(entry)
    ]
    headings = [f"{entry.name}.{axis}" if axis in columns else axis for axis in axes]
    return pd.DataFrame(lines, columns=[*headings, *columns], dtype=object)


def _inert(value: Any) -> Any:
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value


def _lines(entry: EntryResults) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    differences = defaultdict(list)
    for comparison in entry.comparisons:
        differences[comparison.cells[0]].append(_difference(comparison))
    for row in entry.built.rows:
        for cell in row.cells.values():
            yield from ((row.labels, _score(cell) | more) for more in differences[cell] or [{}])
    for column, scores in published_scores(entry.built).items():
        for name, value in scores.items():
            yield {"model": f"published: {name}"}, {**column._asdict(), "mean": value}


def _score(cell: Cell) -> dict[str, Any]:
    first = cell.outcomes[0]
    values: dict[str, Any] = {
        **cell.column._asdict(),
        **dict(zip(("mean", "low", "high"), _bounds(cell.estimate), strict=False)),
        "seeds": len(cell.values) if cell.replicate else None,
        "replicate": cell.replicate,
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
