"""Reads TSV, CSV, JSON, JSONL or Parquet into one kind of table that remembers its lines."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from makelm.data.labelled.delimited import split_rows
from makelm.data.text_encoding import read_text
from makelm.errors import UserError

_NOT_TABLES = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str] | None
    """None for TSV and CSV, whose header, if they have one, is still among the rows."""
    rows: Sequence[tuple[int, Sequence[Any]]]
    """Each row's number in the file, and its cells."""
    unit: str = "line"
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """By column, the names that a Parquet file from the hub gives to its label ids."""

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"


def read_table(path: Path, known_columns: Collection[str], encoding: str | None = None) -> Table:
    """The format is told from the content, since a downloaded file may have any name."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}. Check the path.") from None
    for magic, kind in _NOT_TABLES.items():
        if start.startswith(magic):
            raise UserError(f"{path} is {kind}. Unpack it, or save it as CSV.")
    if start == b"PAR1":
        table = _read_parquet(path)
    else:
        text = read_text(path, encoding)
        named_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson")
        if named_json or re.match(r'\s*(\[\s*)?\{\s*"', text):
            table = _read_json(path, text)
        else:
            table = Table(path, None, split_rows(path, text, known_columns))
    if not table.rows:
        raise UserError(f"{path} has no rows. Check that it was saved or downloaded in full.")
    return table


def _read_parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        content = pyarrow.parquet.ParquetFile(path).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged Parquet ({error}). Download or save it anew.") from None
    about = json.loads((content.schema.metadata or {}).get(b"huggingface", "{}"))
    class_names = {
        name: feature["names"]
        for name, feature in about.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    rows = zip(*(column.to_pylist() for column in content.columns), strict=True)
    return Table(path, content.column_names, _filled(enumerate(rows, 1)), "row", class_names)


def _read_json(path: Path, text: str) -> Table:
    """One JSON document, or a series of them as in JSONL."""
    decoder, space = json.JSONDecoder(object_pairs_hook=_unique_keys), re.compile(r"\s*")
    values, line, counted, position = [], 1, 0, 0
    while (position := space.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", counted, position)
        counted = position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, from line {line}: broken JSON ({error}). Mend it.") from None
        values.append((line, value))
    unit = "line"
    if len(values) == 1:
        values, unit = list(enumerate(_records(values[0][1]), 1)), "record"
    for number, value in values:
        if not isinstance(value, dict):
            raise UserError(
                f"{path}, {unit} {number}: an example must be an object with named fields, "
                'such as {"sentence": "...", "label": 1}.'
            )
    header = list(dict.fromkeys(name for _, value in values for name in value))
    rows = ((number, [value.get(name) for name in header]) for number, value in values)
    return Table(path, header, _filled(rows), unit)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the field '{max(names, key=names.count)}' is given twice")
    return record


def _records(document: Any) -> list[Any]:
    """The examples of a list, of a wrapper around one, or of the layouts that pandas writes."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    columns = list(document.values())
    lists = [c for c in columns if isinstance(c, list) and c and isinstance(c[0], dict)]
    if len(lists) == 1:
        return lists[0]
    try:
        if {"columns", "data"} <= set(document):
            return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
        if columns and all(isinstance(column, list) for column in columns):
            return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
    except (TypeError, ValueError):
        return [None]
    if columns and all(isinstance(column, dict) for column in columns):
        if not all(key.isdigit() for key in columns[0]):
            return columns
        keys = dict.fromkeys(key for column in columns for key in column)
        return [{name: column.get(key) for name, column in document.items()} for key in keys]
    return [document]


def _filled(rows: Any) -> list[tuple[int, Sequence[Any]]]:
    return [row for row in rows if any(cell not in (None, "") for cell in row[1])]
