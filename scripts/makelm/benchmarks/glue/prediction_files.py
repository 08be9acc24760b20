"""Scores a file of predictions, in the submission format, against a labelled GLUE file."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from makelm.benchmarks.glue.glue_files import read_glue_file
from makelm.benchmarks.glue.tasks import Task
from makelm.data.labelled.columns import INDEX_NAMES, Column, find_column, take_columns, with_header
from makelm.data.labelled.labels import class_ids, scores, spell
from makelm.data.labelled.tables import read_table
from makelm.errors import UserError, name_some
from makelm.metrics.aggregates import compute_metrics
from makelm.spelling import quoted

_INDEX_NAMES = (*INDEX_NAMES, "id")
_PREDICTION_NAMES = ("prediction", "predictions", "pred", "label")


def score_prediction_file(task: Task, gold_path: Path, path: Path) -> dict[str, float]:
    gold = read_glue_file(gold_path, task, needs_labels=True)
    index_column, column = _read_columns(path)
    indices = _read_indices(index_column)
    values: Sequence[float]
    if task.labels is None:
        values = scores(column, small=True)
    else:
        values = class_ids(column, task.labels, "Check that the predictions are for this task.")
    # Submissions count rows from 0. A gold file that was sorted or sampled has its own numbers.
    numberings = [gold.indices or [], list(range(len(gold.examples)))]
    due = min(filter(None, numberings), key=lambda numbers: len(set(numbers) ^ set(indices)))
    _require_each_once(path, indices, due)
    by_index = dict(zip(indices, values, strict=True))
    metrics = compute_metrics(task.metrics, gold.examples.labels or [], [by_index[i] for i in due])
    return {**metrics, "examples": len(due)}


def _read_columns(path: Path) -> list[Column]:
    known = (*_INDEX_NAMES, *_PREDICTION_NAMES)
    table = with_header(read_table(path, known), known)
    if table.header is None and len(table.rows[0][1]) == 2:
        return take_columns(table, [0, 1])
    index, prediction = find_column(table, _INDEX_NAMES), find_column(table, _PREDICTION_NAMES)
    if index is None or prediction is None:
        raise UserError(
            f"{path} is not in the submission format. It needs the header 'index<TAB>prediction' "
            "and a row for each example, counted from 0."
        )
    return take_columns(table, [index, prediction])


def _read_indices(column: Column) -> list[int]:
    written = [spell(cell) for cell in column.cells]
    for row, text in enumerate(written):
        if not text.isdecimal() or len(text) > 18:
            raise UserError(f"{column.place(row)}: {quoted(text)} is no index. Count rows from 0.")
    return [int(text) for text in written]


def _require_each_once(path: Path, indices: Sequence[int], due: Sequence[int]) -> None:
    faults = {
        "missing": set(due) - set(indices),
        "repeated": {index for index, count in Counter(indices).items() if count > 1},
        "extra": set(indices) - set(due),
    }
    listed = {fault: name_some(sorted(some), 10) for fault, some in faults.items() if some}
    if found := [f"{fault} indices: {some}" for fault, some in listed.items()]:
        raise UserError(
            f"{path} has {'; '.join(found)}. Give one prediction for each of the {len(due)} "
            f"gold examples, numbered {min(due)} to {max(due)}."
        )
