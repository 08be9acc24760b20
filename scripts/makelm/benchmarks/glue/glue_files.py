"""Reads one file of a GLUE task, in the original layout, the hub's, or a user's own."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from makelm.benchmarks.glue.examples import Examples
from makelm.benchmarks.glue.tasks import ALL_TASKS, DIAGNOSTIC, STSB_RANGE, TASKS, Task, task_name
from makelm.data.labelled import labels as label_cells
from makelm.data.labelled.columns import (
    INDEX_NAMES,
    Column,
    find_column,
    take_columns,
    texts,
    unnumbered_columns,
    usual_width,
    with_header,
)
from makelm.data.labelled.numbers import as_number
from makelm.data.labelled.records import ids_of
from makelm.data.labelled.tables import DataTable, read_table
from makelm.errors import UserError
from makelm.planning.label_names import plain_name

_PAIR, _NLI = ("sentence1", "sentence2"), ("premise", "hypothesis")
_NEUTRAL_NAMES: dict[int, list[tuple[str, ...]]] = {
    1: [("text",)],
    2: [("text1", "text2"), ("text_a", "text_b")],
}
_TEXT_NAMES = {
    "mrpc": [("#1 String", "#2 String")],
    "mnli": [_PAIR],
    "ax": [_PAIR],
    "rte": [_NLI],
    "wnli": [_NLI],
}
_LABEL_NAMES = {
    "cola": ("acceptability",),
    "sst2": ("sentiment",),
    "mrpc": ("Quality",),
    "stsb": ("score", "similarity", "similarity_score"),
    "qqp": ("is_duplicate",),
    "mnli": ("gold_label",),
    "ax": ("gold_label",),
}
# The original layouts by their number of columns, for files without a header: texts, then label.
_POSITIONS = {
    ("cola", 4): (3, 1),
    ("mrpc", 5): (3, 4, 0),
    ("stsb", 10): (7, 8, 9),
    ("qqp", 6): (3, 4, 5),
    ("mnli", 12): (8, 9, 11),
    ("mnli", 16): (8, 9, 15),
}
_WRONG_TASK = "Check that the file belongs to this task."


def _text_names(task: Task) -> list[tuple[str, ...]]:
    neutral = _NEUTRAL_NAMES[len(task.text_columns)]
    return [task.text_columns, *_TEXT_NAMES.get(task.name, ()), *neutral]


def _label_names(task: Task) -> tuple[str, ...]:
    return (*_LABEL_NAMES.get(task.name, ()), "label", "labels", "target")


KNOWN_COLUMNS = frozenset(
    plain_name(name)
    for task in ALL_TASKS.values()
    for names in (*_text_names(task), _label_names(task), INDEX_NAMES)
    for name in names
)


@dataclass(frozen=True)
class GlueFile:
    examples: Examples
    table: DataTable

    @cached_property
    def indices(self) -> Sequence[int] | None:
        """The file's own `index` column, if it tells the rows apart."""
        position = find_column(self.table, INDEX_NAMES)
        if position is None:
            return None
        rows = self.table.rows
        written = (label_cells.spell(cells[position]) for _, cells in rows if position < len(cells))
        indices = array("q", (int(text) for text in written if text.isdecimal() and len(text) < 19))
        return indices if len(set(indices)) == len(rows) else None


def read_glue_file(
    path: Path, task: Task, *, needs_labels: bool, encoding: str | None = None
) -> GlueFile:
    table = with_header(read_table(path, KNOWN_COLUMNS, encoding), KNOWN_COLUMNS)
    if table.header is None:
        text_at, label_at = _by_content(table, task, needs_labels)
    else:
        text_at, label_at = _by_name(table, task), find_column(table, _label_names(task))
    first, *second = map(texts, take_columns(table, text_at))
    column = None if label_at is None else take_columns(table, [label_at])[0]
    if column is not None and not label_cells.is_unlabelled(column, task.labels):
        labels = _read_labels(column, task)
    elif needs_labels:
        raise UserError(
            f"{path} has no labels, which {task.title} expects in a column named 'label'. "
            "GLUE's test files have none: use a dev or train file."
        )
    else:
        labels = None
    _refuse_other_task(table, task)
    ids = ids_of(table) if needs_labels else None
    return GlueFile(Examples(first, second[0] if second else None, labels, ids), table)


def _find_texts(table: DataTable, task: Task) -> list[int] | None:
    for names in _text_names(task):
        found = [index for name in names if (index := find_column(table, [name])) is not None]
        if len(found) == len(names):
            return found
    return None


def _by_name(table: DataTable, task: Task) -> list[int]:
    found = _find_texts(table, task)
    fitting = [other for other in TASKS.values() if _find_texts(table, other)]
    most = max((len(other.text_columns) for other in fitting), default=0)
    if found is None or most > len(found):  # QNLI has a column `sentence` too.
        titles = " or ".join(other.title for other in fitting if len(other.text_columns) == most)
        raise UserError(
            f"{table.path} has the columns {', '.join(table.header or ())}, but {task.title} needs "
            f"its text in {' and '.join(task.text_columns)}. "
            + (f"Is it a file of {titles}?" if titles else "Rename the columns.")
        )
    return found


def _by_content(table: DataTable, task: Task, needs_labels: bool) -> tuple[list[int], int | None]:
    """Without a header: the original layout, or the texts with a label and perhaps an index."""
    width, num_texts = usual_width(table), len(task.text_columns)
    candidates = unnumbered_columns(table, num_texts + needs_labels)
    text_at: list[int] = []
    label_at: list[int] = []
    for index, column in zip(candidates, take_columns(table, candidates), strict=True):
        sample = [label_cells.spell(cell) for cell in column.cells[:200]]
        fitting = sum(
            as_number(cell) is not None or label_cells.class_id(cell, task.labels or ()) is not None
            for cell in sample
        )
        (label_at if 2 * fitting > len(sample) else text_at).append(index)
    if len(text_at) == num_texts and len(label_at) <= 1:
        return text_at, label_at[0] if label_at else None
    positions = _POSITIONS.get((task.name, width))
    if positions and positions[-1] in label_at and set(positions[:-1]) <= set(text_at):
        return list(positions[:-1]), positions[-1]
    raise UserError(
        f"{table.place(table.rows[0][0])}: this is no header of {task.title}, and the {width} "
        f"columns are in no layout of that task. Add a header that names "
        f"{', '.join(task.text_columns)} and label. {_WRONG_TASK}"
    )


def _read_labels(column: Column, task: Task) -> Sequence[float]:
    labels: Sequence[float]
    if task.labels is None:
        labels = label_cells.scores(column, STSB_RANGE, small=True)
    else:
        labels = label_cells.class_ids(column, task.labels, _WRONG_TASK)
    many_valued = task.labels is None or len(task.labels) > 2
    if many_valued and len(labels) >= 50 and set(label_cells.spellings(column)) == {"0", "1"}:
        raise UserError(
            f"{column.table.path} has only the labels 0 and 1, unlike {task.title}. {_WRONG_TASK}"
        )
    return labels


def _refuse_other_task(table: DataTable, task: Task) -> None:
    """Some tasks share their columns and labels, so only a file's folder or size tells."""
    size = len(table.rows)
    for other in TASKS.values():
        if task is DIAGNOSTIC or other is task or other.text_columns != task.text_columns:
            continue
        if task_name(table.path.parent.name) == other.name:
            raise UserError(
                f"{table.path} lies in a folder of {other.title}, but is read as {task.title}. "
                f"{_WRONG_TASK} If it does, move it."
            )
        # A round size may well be a user's own sample.
        if size in other.official_rows.values() and size % 100:
            raise UserError(
                f"{table.path} has the columns and the {size} rows of a file of {other.title}, "
                f"but is read as {task.title}. {_WRONG_TASK} If it does, add or drop a row."
            )
