"""Reads a user's own task, inferring its columns and labels where only one reading is possible."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from makelm.benchmarks.glue import multi_label
from makelm.benchmarks.glue.examples import Examples
from makelm.benchmarks.glue.glue_files import KNOWN_COLUMNS
from makelm.data.labelled import labels as label_cells
from makelm.data.labelled.columns import (
    Column,
    find_column,
    split_header,
    take_columns,
    texts,
    title_length,
    unnumbered_columns,
    usual_width,
    with_header,
)
from makelm.data.labelled.numbers import as_number
from makelm.data.labelled.records import ids_of
from makelm.data.labelled.tables import DataTable, read_table
from makelm.errors import UserError, suggest
from makelm.planning.label_names import (
    lone_negative,
    marks_unlabelled_rows,
    plain_name,
    spells_collection,
)
from makelm.spelling import quoted

_LABEL_NAMES = ("label", "labels", "gold_label", "target", "class", "category", "score")
_TEXT_NAMES = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text_a", "text_b"),
)
_MAX_ROWS_TO_JUDGE = 100_000
_NO_LABEL = re.compile(r"-|\?|n/a|nan|null|#[\w/]+[!?]|#n/a", re.IGNORECASE)
_ID_NAME = re.compile(r"|(.*[\W_])?(id|idx|index)|unnamed: \d+|__index_level_\d+__", re.IGNORECASE)


@dataclass(frozen=True)
class CustomTask:
    kind: str
    text_columns: Sequence[str] | None = None
    label_column: str | None = None
    labels: Sequence[str] | None = None
    encoding: str | None = None


def read_custom_task(
    task: CustomTask, paths: Mapping[str, Path]
) -> tuple[list[str] | None, dict[str, Examples]]:
    """The label names and each split's examples. The first file settles what is left open."""
    labels = None if task.labels is None else [label_cells.spell(name) for name in task.labels]
    text_names, label_name = task.text_columns, task.label_column
    splits: dict[str, Examples] = {}
    is_multi_label = task.kind == "multi_label"
    for split, path in paths.items():
        named = [*(text_names or ()), *([label_name] if label_name else ())]
        table = _read(
            path, [*named, *(task.labels or ())] if is_multi_label else named, task.encoding
        )
        if is_multi_label and not task.label_column:
            table = multi_label.join_label_columns(table, labels)
        if table.header is None:
            text_at, label_at = _by_content(table, task, needs_labels=split != "test")
        else:
            label_at = _find_label(table, label_name, text_names, needs_labels=split != "test")
            text_at = _find_texts(table, text_names, label_at)
            text_names = [table.header[index] for index in text_at]
            label_name = label_name if label_at is None else table.header[label_at]
        first, *second = map(texts, take_columns(table, text_at))
        if any(bool(second) != (other.second is not None) for other in splits.values()):
            raise UserError(
                f"{path} has another number of text columns than the task's other files."
            )
        column = None if label_at is None else take_columns(table, [label_at])[0]
        values: Sequence[object] | None
        if column is None or (split == "test" and label_cells.is_unlabelled(column, labels)):
            values = None
        elif is_multi_label:
            labels, values = multi_label.read_label_sets(column, labels)
        elif task.kind == "regression":
            values = label_cells.scores(column)
        else:
            labels = labels or _infer_labels(column)
            hint = "Correct it, or list all labels under 'labels'."
            values = label_cells.class_ids(column, labels, hint)
        splits[split] = Examples(first, second[0] if second else None, values, ids_of(table))
    return (None if task.kind == "regression" else labels), splits


def negative_label_doubt(labels: Sequence[str]) -> str | None:
    """A warning about inferred labels such as -1, 0 and 1, which may be two classes or three."""
    negative = lone_negative(labels)
    if negative is None or list(labels) == ["-1", "1"]:
        return None
    return (
        f"The label {negative} is taken as a class. If it marks rows without a label, remove "
        "them. If it is a class, say so by listing all labels under 'labels'."
    )


def _read(path: Path, names: Sequence[str], encoding: str | None) -> DataTable:
    known = KNOWN_COLUMNS | {plain_name(name) for name in (*names, *_LABEL_NAMES, "id")}
    table = with_header(read_table(path, known, encoding), known)
    if table.header is not None or len(table.rows) < 2:
        return table
    # A header of unknown names: short words, none of which comes again in its column.
    start = title_length(table)
    (number, top), rest = table.rows[start], table.rows[start + 1 :]
    for index, cell in enumerate(top[: usual_width(table)]):
        below = (cells[index].strip() for _, cells in rest if index < len(cells))
        is_name = re.fullmatch(r"([^\W\d][\w-]*( [\w-]+){0,2})?", cell.strip())
        if not is_name or cell.strip().casefold() in map(str.casefold, below):
            return table
    if not any(_is_numeric(rest, index) for index in range(len(top))):
        raise UserError(
            f"{table.place(number)}: '{', '.join(top)}' may be a header or an example. "
            "Name the columns with 'text_columns' and 'label_column', or add a header."
        )
    return split_header(table, start)


def _is_numeric(rows: Sequence[tuple[int, Sequence[str]]], index: int) -> bool:
    sample = [cells[index] for _, cells in rows[:200] if index < len(cells)]
    return 2 * sum(as_number(cell) is not None for cell in sample) > len(sample)


def _named(table: DataTable, name: str) -> int:
    position = find_column(table, [name])
    if position is None:
        raise UserError(f"{table.path} has no column '{name}'. {suggest(name, table.header or ())}")
    return position


def _content_columns(table: DataTable) -> list[int]:
    return [index for index, name in enumerate(table.header or ()) if not _ID_NAME.fullmatch(name)]


def _find_label(
    table: DataTable, name: str | None, text_names: Sequence[str] | None, *, needs_labels: bool
) -> int | None:
    if name is not None:
        return _named(table, name) if needs_labels else find_column(table, [name])
    taken = [_named(table, text) for text in text_names or ()]
    free = [index for index in _content_columns(table) if index not in taken]
    found = [i for label in _LABEL_NAMES if (i := find_column(table, [label])) in free]
    if found and found[0] == find_column(table, ["label"]):
        return found[0]
    if not found and needs_labels:
        found = free if text_names else [i for i in free if _is_label_like(table, i)]
    if len(found) == 1 or not (found or needs_labels):
        return found[0] if found else None
    raise UserError(
        f"{table.path}: it is not clear which column holds the labels. "
        f"Set 'label_column' to one of: {', '.join(table.header or ())}."
    )


def _find_texts(table: DataTable, names: Sequence[str] | None, label_at: int | None) -> list[int]:
    if names:
        return [_named(table, name) for name in names]
    free = [index for index in _content_columns(table) if index != label_at]
    for pair in _TEXT_NAMES:
        found = [i for name in pair if (i := find_column(table, [name])) is not None and i in free]
        if len(found) == 2:
            return found
    if len(free) > 1:
        free = [index for index in free if not _is_numeric(table.rows, index)]
    if len(free) != 1:
        raise UserError(
            f"{table.path}: it is not clear which columns hold the text. "
            f"Set 'text_columns' to one or two of: {', '.join(table.header or ())}."
        )
    return free


def _is_label_like(table: DataTable, index: int) -> bool:
    """Numbers, or a few short names that recur."""
    rows = islice(table.rows, _MAX_ROWS_TO_JUDGE)
    cells = [str(row[index]).strip().casefold() for _, row in rows if index < len(row)]
    recurring = 2 * len(set(cells)) <= len(cells) and all(len(c.split()) <= 4 for c in cells)
    return recurring or _is_numeric(table.rows, index)


def _by_content(
    table: DataTable, task: CustomTask, *, needs_labels: bool
) -> tuple[list[int], int | None]:
    width = usual_width(table)
    candidates = unnumbered_columns(table, len(task.text_columns or ["text"]) + needs_labels)
    label_at = [index for index in candidates if _is_label_like(table, index)]
    text_at = [index for index in candidates if index not in label_at]
    expected = (len(task.text_columns),) if task.text_columns else (1, 2)
    if len(text_at) in expected and needs_labels <= len(label_at) <= 1:
        return text_at, label_at[0] if label_at else None
    names = ", ".join([*(task.text_columns or ["text"]), task.label_column or "label"])
    raise UserError(
        f"{table.place(table.rows[0][0])}: there is no header, and it is not clear which of the "
        f"{width} columns hold the text and the labels. Add a header that names {names}."
    )


def _refuse_slips(column: Column, written: Sequence[str], names: list[str]) -> None:
    """A mark for a missing value, or a second spelling, must not become a class unasked."""
    counts, seen = Counter(written), set()
    for name in sorted(names, key=counts.__getitem__, reverse=True):
        if _NO_LABEL.fullmatch(name) or (plain_name(name) or name) in seen:
            raise UserError(
                f"{column.place(written.index(name))}: {quoted(name)} looks like a missing or "
                "misspelt label. Correct it, or list all labels under 'labels'."
            )
        seen.add(plain_name(name) or name)


def _infer_labels(column: Column) -> list[str]:
    if column.class_names:
        return column.class_names
    written = label_cells.spellings(column)
    by_lower_case: dict[str, str] = {}
    for name in sorted(set(written) - {""}, reverse=True):
        by_lower_case.setdefault(name.casefold(), name)
    names = sorted(by_lower_case.values(), key=str.casefold)
    for name in filter(spells_collection, names):
        raise label_cells.several_labels(column, written.index(name))
    numbers = [as_number(name) for name in names]
    if None not in numbers:
        names.sort(key=lambda name: as_number(name) or 0)
        if marks_unlabelled_rows(names):
            raise UserError(
                f"{column.place(written.index(names[0]))}: beside {names[1]} to {names[-1]}, "
                f"'{names[0]}' looks like the mark of a row without a label "
                f"({written.count(names[0]):,} of {len(written):,} rows). Remove those rows or, "
                "if it is a class, list all labels under 'labels'."
            )
    elif any(number is not None for number in numbers):
        odd = min(names, key=Counter(written).__getitem__)
        raise UserError(
            f"{column.place(written.index(odd))}: the labels mix names and numbers, such as "
            f"{quoted(odd)}. Correct it, or list all labels under 'labels'."
        )
    else:
        _refuse_slips(column, written, names)
    if len(names) < 2 or len(names) > max(20, len(written) // 2):
        raise UserError(
            f"{column.table.path}: '{column.name}' has {len(names)} different labels in "
            f"{len(written)} rows. Check 'label_column', list the labels under 'labels', "
            "or for scores set 'kind: regression'."
        )
    return names
