"""A file of examples as rows of named values, for readers that know their columns' names."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from makelm.data.labelled.delimited import MAX_TITLE_LINES
from makelm.data.labelled.tables import DataTable, read_table
from makelm.errors import UserError, suggest
from makelm.files import read_json
from makelm.store.store import IDS

ID_NAME = re.compile(r"(.*[\W_])?(id|idx|index)", re.IGNORECASE)


def read_named_rows(
    path: Path, required: Sequence[str], encoding: str | None = None
) -> dict[str, dict[str, Any]]:
    """By their places in the file. Every row has a value in each `required` column."""
    table = read_table(path, required, encoding)
    header, rows, is_delimited = table.header, list(table.rows), table.header is None
    if header is None:
        heads = [[str(cell).strip() for cell in cells] for _, cells in rows[:MAX_TITLE_LINES]]
        start = next((n for n, head in enumerate(heads) if set(required) <= set(head)), 0)
        header, rows = heads[start], rows[start + 1 :]
    unmatched = {name.casefold(): name for name in required if name not in header}
    header = [name if name in required else unmatched.get(name.casefold(), name) for name in header]
    for name in (name for name in required if header.count(name) != 1):
        problem = "twice. Rename one." if name in header else f"nowhere. {suggest(name, header)}"
        raise UserError(f"{path} has the column '{name}' {problem}")
    if not rows:
        raise UserError(f"{path} has only a header. Check that it was saved in full.")
    found: dict[str, dict[str, Any]] = {}
    for number, cells in rows:
        place = table.place(number)
        if place in found:  # Records may share a line, as where lines end in a bare CR.
            place += f", record {len(found) + 1}"
        if is_delimited and any(cells[len(header) :]):
            hint = "Put quotes around a text that holds the separator."
            raise UserError(
                f"{place}: it has {len(cells)} cells, and the header {len(header)}. {hint}"
            )
        row = found[place] = dict.fromkeys(header) | dict(zip(header, cells, strict=False))
        for name in (name for name in required if row[name] in (None, "")):
            raise UserError(f"{place}: '{name}' is empty. Fill it in, or remove the row.")
    return found


def ids_of(table: DataTable) -> list[Any] | None:
    """The values of a column such as `id` or `review_id`, if the file has one."""
    header = [name.strip() for name in table.header or ()]
    found = [index for index, name in enumerate(header) if ID_NAME.fullmatch(name)]
    if not found:
        return None
    at = next((index for index in found if header[index].lower() == "id"), found[0])
    return [cells[at] if at < len(cells) else None for _, cells in table.rows]


def write_ids(folder: Path, by_split: dict[str, list[Any] | None]) -> None:
    if any(by_split.values()):
        (folder / IDS).write_text(json.dumps(by_split, default=str), "ascii")


def read_ids(folder: Path, split: str) -> list[Any] | None:
    return read_json(folder / IDS).get(split) if (folder / IDS).exists() else None
