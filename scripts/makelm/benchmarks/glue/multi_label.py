"""Reads the classes of examples that may have any number of them."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

from makelm.data.labelled.columns import Column, find_column, take_columns
from makelm.data.labelled.labels import class_id, spell
from makelm.data.labelled.packed_list import PackedList
from makelm.data.labelled.tables import DataTable
from makelm.errors import UserError, suggest
from makelm.spelling import quoted

_MARKS = {"0": False, "1": True, "false": False, "true": True}


def join_label_columns(table: DataTable, labels: Sequence[str] | None) -> DataTable:
    """If each of `labels` has a column of 0 and 1, a table with their lists in a column `label`."""
    positions = [at for name in labels or () if (at := find_column(table, [name])) is not None]
    if not (labels and table.header) or len(positions) < len(labels):
        return table
    take_columns(table, range(len(table.header)))
    others = [at for at, name in enumerate(table.header) if at not in positions and name != "label"]

    def joined(number: int, cells: Sequence[Any]) -> tuple[int, list[Any]]:
        marks = [spell(cells[at]).lower() for at in positions]
        for name, mark in zip(labels, marks, strict=True):
            if mark not in _MARKS:
                raise UserError(f"{table.place(number)}: '{name}' is {quoted(mark)}. Write 0 or 1.")
        return number, [*(cells[at] for at in others), [*compress(labels, map(_MARKS.get, marks))]]

    header = [*(table.header[at] for at in others), "label"]
    rows = PackedList(joined(*row) for row in table.rows)
    return replace(table, header=header, rows=rows, class_names={})


def read_label_sets(column: Column, labels: list[str] | None) -> tuple[list[str], Sequence[Any]]:
    """The classes, inferred if need be, and for each example whether it has each."""
    written = [_names(column, row, cell) for row, cell in enumerate(column.cells)]
    _refuse_vectors(column, written)
    found = {name for names in written for name in names}
    # Of two spellings that differ only in case, one names the class.
    distinct = {name.casefold(): name for name in sorted(found)}.values()
    by_value = sorted(
        distinct, key=lambda name: name.zfill(9) if name.isdecimal() else name.casefold()
    )
    labels = labels or column.class_names or by_value
    if len(labels) < 2:
        hint = "Check 'label_column', or list the classes under 'labels'."
        raise UserError(f"{column.table.path}: '{column.name}' has fewer than two classes. {hint}")
    ids = {name: class_id(name, labels) for name in found}
    for row, names in enumerate(written):
        for name in (name for name in names if ids[name] is None):
            raise UserError(
                f"{column.place(row)}: {quoted(name)} is not a label of this task. "
                f"{suggest(name, labels)} Correct it, or list all labels under 'labels'."
            )
    sets = ({ids[name] for name in names} for names in written)
    return labels, PackedList([index in own for index in range(len(labels))] for own in sets)


def _names(column: Column, row: int, cell: Any) -> list[str]:
    """From a list, a list spelt out in a cell, or names with commas, semicolons or bars between."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell.strip())
    elif isinstance(cell, str):
        cell = [name for name in re.split("[,;|]", cell) if name.strip()]
    elif isinstance(cell, int):
        cell = [cell]
    if not isinstance(cell, list) or not all(
        isinstance(n, str | int | float) and spell(n) for n in cell
    ):
        raise UserError(
            f"{column.place(row)}: '{column.name}' holds {quoted(cell)}. Give a list of "
            'classes, such as ["sport", "politics"], or [] for none.'
        )
    by_id = {str(index): name for index, name in enumerate(column.class_names or ())}
    return [by_id.get(name, name) for name in map(spell, cell)]


def _refuse_vectors(column: Column, written: list[list[str]]) -> None:
    """[0, 1, 1] would pass for the classes 0 and 1."""
    for row, names in enumerate(written):
        if len(set(names)) < len(names) and set(names) <= _MARKS.keys():
            raise UserError(
                f"{column.place(row)}: '{column.name}' looks like a 0 or 1 for each class. List "
                "the classes that the example has, or give each class a column."
            )
