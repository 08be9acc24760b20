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
_MODEL_STAGES = ("pretrain", "finetune", "evaluate")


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
    origins = {
        origin.key: origin.result
        for outcome, _ in cell.parts[0].scored
        if outcome.manifest
        for origin in _with_snapshots(outcome.manifest, results)
    }
    counts = [
        result["tokens"] if step == "final" else result["snapshots"].get(str(step))
        for result in origins.values()
    ]
    return fmean(counts) if counts and None not in counts else None


def _with_snapshots(manifest: Manifest, results: Results) -> Iterator[Manifest]:
    """The nearest pretraining runs before this step that saved snapshots."""
    chosen = manifest.result.get("chosen", {}).values()
    parents = {
        Stored(source["stage"], source["key"])
        for source in manifest.inputs.values()
        if source.get("stage") in _MODEL_STAGES and (not chosen or source["key"] in chosen)
    }
    for parent in filter(None, map(results.manifest, parents)):
        yield from [parent] if "snapshots" in parent.result else _with_snapshots(parent, results)
