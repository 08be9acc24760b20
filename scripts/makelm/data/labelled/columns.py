"""Finds a table's header beneath any title, and takes checked columns out of its rows."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from makelm.data.labelled.delimited import MAX_TITLE_LINES
from makelm.data.labelled.numbers import as_number
from makelm.data.labelled.tables import Table
from makelm.errors import UserError
from makelm.study.label_names import plain_name

INDEX_NAMES = ("index", "idx")


@dataclass(frozen=True)
class Column:
    table: Table
    name: str
    cells: list[Any]

    def place(self, row: int) -> str:
        return self.table.place(self.table.rows[row][0])

    @property
    def class_names(self) -> list[str] | None:
        return self.table.class_names.get(self.name)


def with_header(table: Table, known_columns: Collection[str]) -> Table:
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


def split_header(table: Table, position: int) -> Table:
    header = [cell.strip() for cell in table.rows[position][1]]
    original = table.rows[position][1]
    # Files that were joined with `cat` repeat their header.
    rows = [row for row in table.rows[position + 1 :] if row[1] != original]
    if not rows:
        raise UserError(f"{table.path} has a header but no rows. Check that it was saved in full.")
    return replace(table, header=header, rows=rows)


def usual_width(table: Table) -> int:
    widths = Counter(_filled_width(cells) for _, cells in table.rows[:1000])
    return max(widths, key=lambda width: (widths[width], width))


def _filled_width(cells: Sequence[str]) -> int:
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def title_length(table: Table) -> int:
    width = usual_width(table)
    top = table.rows[:MAX_TITLE_LINES]
    return next((i for i, (_, cells) in enumerate(top) if _filled_width(cells) >= width), 0)


def unnumbered_columns(table: Table, num_needed: int) -> range:
    """The columns of a table without a header, less a spare first one that counts the rows."""
    width, first = usual_width(table), [cells[0].strip() for _, cells in table.rows]
    counts = any(first == list(map(str, range(start, start + len(first)))) for start in (0, 1))
    return range(counts and width > num_needed, width)


def find_column(table: Table, names: Sequence[str]) -> int | None:
    """The position of the first of `names` that the header has, in any case."""
    for name in names:
        for simplify in (str, plain_name):
            found = [i for i, c in enumerate(table.header or ()) if simplify(c) == simplify(name)]
            if len(found) > 1:
                raise UserError(f"{table.path} has two columns named '{name}'. Rename one.")
            if found:
                return found[0]
    return None


def take_columns(table: Table, positions: Sequence[int]) -> list[Column]:
    """The columns at `positions`. A row may lack only cells that come after all of them."""
    width = len(table.header) if table.header is not None else usual_width(table)
    needed = max(positions) + 1
    for number, cells in table.rows:
        if len(cells) < needed or (len(cells) > width and _filled_width(cells) > width):
            cure = "Quote text that holds the delimiter" if len(cells) > width else "Complete it"
            raise UserError(
                f"{table.place(number)}: this row has {len(cells)} cells where {width} are due. "
                f"{cure}, or remove the row."
            )
    names = table.header or [f"column {index + 1}" for index in range(width)]
    return [Column(table, names[i], [cells[i] for _, cells in table.rows]) for i in positions]


def texts(column: Column) -> list[str]:
    """The cells without outer spaces. `n/a` and `null` are text like any other."""
    for row, cell in enumerate(column.cells):
        if not isinstance(cell, str) and (not isinstance(cell, int | float) or cell != cell):
            found = "has no value" if cell is None or cell != cell else "is not text"
            raise UserError(
                f"{column.place(row)}: '{column.name}' {found}. Give it a text (pandas turns "
                "'n/a' and 'null' into missing values unless keep_default_na=False)."
            )
    stripped = [str(cell).strip() for cell in column.cells]
    if not any(stripped):
        raise UserError(f"{column.table.path}: '{column.name}' is empty in every row. Fill it in.")
    return stripped
