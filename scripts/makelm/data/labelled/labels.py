"""Turns a column of labels, written as names or numbers, into class ids or scores."""

import re
import unicodedata
from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from makelm.data.labelled.columns import Column
from makelm.data.labelled.numbers import as_number
from makelm.data.labelled.packed_list import PackedList
from makelm.errors import UserError, name_some
from makelm.planning.label_names import are_placeholders, find_label
from makelm.spelling import quoted

_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_ANSWERS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_YES_LABELS = ("acceptable", "equivalent", "duplicate", "entailment")


def spell(cell: Any) -> str:
    """A label's name. Whole numbers have one spelling, and a missing label is empty."""
    if cell is None or cell != cell:
        return ""
    return _spell_text(str(cell).lower() if isinstance(cell, bool) else str(cell))


@lru_cache(maxsize=1024)
def _spell_text(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).strip()
    if text.isalpha() or len(text) > 15 or (number := as_number(text)) is None:
        return text
    return str(int(number)) if number.is_integer() else text


def spellings(column: Column) -> Sequence[str]:
    """Each row's label, by the name that the file itself gives to its id, if it gives any."""
    names = column.class_names or []
    by_id = {} if are_placeholders(names) else {str(i): name for i, name in enumerate(names)}
    for row, cell in enumerate(column.cells):
        if isinstance(cell, list | dict):
            raise several_labels(column, row)
    return PackedList(by_id.get(text, text) for text in map(spell, column.cells))


def several_labels(column: Column, row: int) -> UserError:
    return UserError(
        f"{column.place(row)}: '{column.name}' holds {quoted(column.cells[row])}, a list or an "
        "object. An example has one label: write it as a name or a number, or for several set "
        "'kind: multi_label'."
    )


def is_unlabelled(column: Column, labels: Sequence[str] | None) -> bool:
    """Whether all labels are empty or, as in the hub's test splits, -1."""
    blanks = {""} if "-1" in (labels or ()) else {"", "-1"}
    return all(spell(cell) in blanks for cell in column.cells)


def class_id(text: str, labels: Sequence[str]) -> int | None:
    if (found := find_label(labels, text)) is not None:
        return found
    if text.lower() in _ANSWERS and len(labels) == 2 and labels[1] in _YES_LABELS:
        return _ANSWERS[text.lower()]
    # Where the names are numbers themselves, as with 1 to 5 stars, no number is an id.
    if re.fullmatch(r"[0-9]{1,9}", text) and all(as_number(label) is None for label in labels):
        return int(text) if int(text) < len(labels) else None
    return None


def class_ids(column: Column, labels: Sequence[str], hint: str) -> Sequence[int]:
    written = spellings(column)
    ids = {}
    for text in dict.fromkeys(written):
        if (found := class_id(text, labels)) is None:
            problem = (
                f"{quoted(text)} is not a label of this task" if text else "the label is missing"
            )
            valid = [
                label if as_number(label) is not None else f"{label} ({index})"
                for index, label in enumerate(labels)
            ]
            raise UserError(
                f"{column.place(written.index(text))}: {problem}. "
                f"The labels are {name_some(valid, 30)}. {hint}"
            )
        ids[text] = found
    return PackedList(ids[text] for text in written)


def scores(
    column: Column, bounds: tuple[float, float] | None = None, *, small: bool = False
) -> Sequence[float]:
    """The column's numbers. `small` says that 1,234 can't mean over a thousand."""
    values = array("d")
    for row, cell in enumerate(column.cells):
        value = as_number(cell)
        if value is None or (bounds and not bounds[0] <= value <= bounds[1]):
            due = f"a score from {bounds[0]:g} to {bounds[1]:g}" if bounds else "a number"
            raise UserError(
                f"{column.place(row)}: {quoted(spell(cell))} is not {due}. "
                "Correct it, or check that the file belongs to this task."
            )
        # The hub keeps scores as float32, where 3.8 is 3.799999952. Both must come out alike.
        values.append(float(f"{value:.7g}") if bounds else value)
    commas = PackedList((row, c.strip()) for row, c in enumerate(column.cells) if "," in str(c))
    if commas and not small and all(_MAYBE_THOUSANDS.fullmatch(cell) for _, cell in commas):
        row, cell = commas[0]
        raise UserError(
            f"{column.place(row)}: '{cell}' may be {cell.replace(',', '.')} or "
            f"{cell.replace(',', '')}. Write it as one of these."
        )
    return PackedList(values)
