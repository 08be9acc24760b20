"""Plots of a table's scores: against pretraining tokens, and by category."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from makelm.reporting.categories import CategoryScores
from makelm.reporting.cells import Cell
from makelm.reporting.plots.charts import DotChart, Line, LineChart, in_batches
from makelm.reporting.runs import Results
from makelm.reporting.tables import EntryTable
from makelm.reporting.wording import metric_title
from makelm.store.manifest import Manifest
from makelm.study.steps import Stored

_STEP_AXIS = "pretrain_step"


def scores_by_tokens(built: EntryTable, results: Results) -> Iterator[LineChart]:
    """For an entry that starts from `NAME/snapshots`: a line for each of its other arms."""
    for column in built.columns if _STEP_AXIS in built.axes else ():
        points = defaultdict(list)
        for row in (row for row in built.rows if _STEP_AXIS in row.labels):
            cell = row.cells.get(column)
            if (
                cell
                and cell.estimate
                and (tokens := _tokens(cell, row.labels[_STEP_AXIS], results))
            ):
                point = (tokens, cell.estimate.value, cell.estimate.margin() or 0.0)
                points[built.series_name(row, cell, without=_STEP_AXIS)].append(point)
        for title, names in in_batches(f"{column.heading} by pretraining tokens", points):
            series = {name: [Line(*zip(*sorted(points[name]), strict=True))] for name in names}
            yield LineChart(title, "pretraining tokens", metric_title(column.metric), series, True)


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
            yield DotChart(title, metric_title(scores.column.metric), categories, series)


def _tokens(cell: Cell, step: object, results: Results) -> float | None:
    """The mean over the cell's models of what they had been trained on at that step."""
    counts = []
    for outcome, _ in cell.parts[0].scored:
        assert outcome.manifest
        for origin in _with_snapshots(outcome.manifest, results):
            snapshots = origin.result["snapshots"]
            counts.append(origin.result["tokens"] if step == "final" else snapshots.get(str(step)))
    return fmean(counts) if counts and None not in counts else None


def _with_snapshots(manifest: Manifest, results: Results) -> Iterator[Manifest]:
    """The nearest pretraining runs before this step that saved snapshots."""
    if "chosen" in manifest.result:
        chosen = manifest.result["chosen"].values()
        sources = [source for source in manifest.inputs.values() if source["key"] in chosen]
    else:
        sources = [source for role, source in manifest.inputs.items() if role == "model"]
    for source in sources:
        parent = (
            results.manifest(Stored(source["stage"], source["key"])) if "key" in source else None
        )
        if parent and "snapshots" in parent.result:
            yield parent
        elif parent:
            yield from _with_snapshots(parent, results)
