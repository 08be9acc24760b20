"""Finds a table's header beneath any title, and takes checked columns out of its rows."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, starmap
from typing import Any

from makelm.data.labelled.delimited import MAX_TITLE_LINES
from makelm.data.labelled.numbers import as_number
from makelm.data.labelled.packed_list import PackedList
from makelm.data.labelled.tables import DataTable
from makelm.errors import UserError
from makelm.planning.label_names import plain_name

INDEX_NAMES = ("index", "idx")


@dataclass(frozen=True)
class Column:
    table: DataTable
    name: str
    position: int

    @cached_property
    def cells(self) -> Sequence[Any]:
        return PackedList(cells[self.position] for _, cells in self.table.rows)

    def place(self, row: int) -> str:
        return self.table.place(self.table.rows[row][0])

    @property
    def class_names(self) -> list[str] | None:
        return self.table.class_names.get(self.name)


def with_header(table: DataTable, known_columns: Collection[str]) -> DataTable:
    """Take as the header the row that has most of `known_columns`, unless data is above it."""
    if table.header is not None:
        return table
    width, start = usual_width(table), title_length(table)
    top = [cells for _, cells in table.rows[:MAX_TITLE_LINES]]
    hits = [sum(plain_name(cell) in known_columns for cell in cells) for cells in top]
    position = max(range(len(top)), key=lambda row: (hits[row], row == start))
    above = [cells for cells in top[:position] if _filled_width(cells) >= width]
    # One name alone may be an example whose text is "label".
    is_sure = hits[position] > 1 or (
        hits[position] and not above and not _has_number(top[position])
    )
    if is_sure and len(above) < 4 and not any(map(_has_number, above)):
        return split_header(table, position)
    names = top[0][1:] if top[0][0] == "" else top[0]
    has_text = any(as_number(cell) is None for cells in top[1:] for cell in cells)
    if has_text and width > 1 and list(names) == [str(index) for index in range(len(names))]:
        return replace(table, rows=table.rows[1:])  # pandas' 0, 1, 2 for no names
    return table


def _has_number(cells: Sequence[str]) -> bool:
    return any(as_number(cell) is not None for cell in cells)


def split_header(table: DataTable, position: int) -> DataTable:
    header = [cell.strip() for cell in table.rows[position][1]]
    original = table.rows[position][1]
    # Files that were joined with `cat` repeat their header.
    rows = PackedList(row for row in islice(table.rows, position + 1, None) if row[1] != original)
    if not rows:
        raise UserError(f"{table.path} has a header but no rows. Check that it was saved in full.")
    return replace(table, header=header, rows=rows)


def usual_width(table: DataTable) -> int:
    widths = Counter(_filled_width(cells) for _, cells in table.rows[:1000])
    return max(widths, key=lambda width: (widths[width], width))


def _filled_width(cells: Sequence[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def title_length(table: DataTable) -> int:
    width = usual_width(table)
    top = table.rows[:MAX_TITLE_LINES]
    return next((i for i, (_, cells) in enumerate(top) if _filled_width(cells) >= width), 0)


def unnumbered_columns(table: DataTable, num_needed: int) -> range:
    """The columns of a table without a header, less a spare first one that counts the rows."""
    width = usual_width(table)
    counts = any(
        all(cells[0].strip() == str(count) for count, (_, cells) in enumerate(table.rows, start))
        for start in (0, 1)
    )
    return range(counts and width > num_needed, width)


def find_column(table: DataTable, names: Sequence[str]) -> int | None:
    """The position of the first of `names` that the header has, in any case."""
    for name in names:
        for simplify in (str, plain_name):
            found = [i for i, c in enumerate(table.header or ()) if simplify(c) == simplify(name)]
            if len(found) > 1:
                raise UserError(f"{table.path} has two columns named '{name}'. Rename one.")
            if found:
                return found[0]
    return None


def take_columns(table: DataTable, positions: Sequence[int]) -> list[Column]:
    """The columns at `positions`. A row may lack only cells that come after all of them."""
    width = len(table.header) if table.header is not None else usual_width(table)
    needed = max(positions) + 1
    for number, cells in table.rows:
        if len(cells) < needed or (len(cells) > width and _filled_width(cells) > width):
            hint = "Quote text that holds the delimiter" if len(cells) > width else "Complete it"
            raise UserError(
                f"{table.place(number)}: this row has {len(cells)} cells where {width} are "
                f"expected. {hint}, or remove the row."
            )
    names = table.header or [f"column {index + 1}" for index in range(width)]
    return [Column(table, names[position], position) for position in positions]


def texts(column: Column) -> Sequence[str]:
    """The cells without outer spaces. `n/a` and `null` are text like any other."""

    def text(number: int, cells: Sequence[Any]) -> str:
        cell = cells[column.position]
        if not isinstance(cell, str) and (not isinstance(cell, int | float) or cell != cell):
            found = "has no value" if cell is None or cell != cell else "is not text"
            raise UserError(
                f"{column.table.place(number)}: '{column.name}' {found}. Give it a text (pandas "
                "turns 'n/a' and 'null' into missing values unless keep_default_na=False)."
            )
        return str(cell).strip()

    stripped = PackedList(starmap(text, column.table.rows))
    if not any(stripped):
        raise UserError(f"{column.table.path}: '{column.name}' is empty in every row. Fill it in.")
    return stripped
