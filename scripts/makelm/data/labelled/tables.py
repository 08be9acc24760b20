"""Reads TSV, CSV, JSON, JSONL or Parquet into one kind of table that remembers its lines."""

import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from makelm.data.labelled.delimited import split_rows
from makelm.data.labelled.packed_list import PackedList
from makelm.errors import UserError
from makelm.text_encoding import HEAD_BYTES, TextFile, check_text

_BLOCK_CHARACTERS = 1 << 16
_SPACE = re.compile(r"\s*")
log = logging.getLogger(__name__)

NumberedRow = tuple[int, Sequence[Any]]
"""A row's number in the file, and its cells."""

MAX_GIGABYTES = 4
_JSON_START = r'\s*(\[\s*)?\{\s*"'
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_NOT_TABLES = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


def read_records(file: TextFile) -> Iterator[tuple[str, int, Any]]:
    """Each record with its place: `line` or `record`, and the number."""
    with file.open() as handle:
        stream = _Stream(handle)
        try:
            if stream.take("["):
                records = stream.items()
            else:
                values = stream.values()
                first = list(islice(values, 2))
                if len(first) != 1:
                    yield from (("line", *numbered) for numbered in chain(first, values))
                    return
                records = iter(_records(first[0][1]))
            yield from (("record", *numbered) for numbered in enumerate(records, 1))
        except (ValueError, RecursionError) as error:
            place = f"{file.path}, from line {stream.line}"
            raise UserError(f"{place}: broken JSON ({error}). Fix it.") from None


class _Stream:
    """Feeds `json` a file in blocks, which it can't ask for itself."""

    def __init__(self, handle: TextIO) -> None:
        self._handle, self._text, self._position = handle, "", 0
        self._decoder = json.JSONDecoder(object_pairs_hook=_unique_keys)
        self.line = 1

    def take(self, mark: str) -> bool:
        if found := self._has_more() and self._text[self._position] == mark:
            self._position += 1
        return found

    def values(self) -> Iterator[tuple[int, Any]]:
        while self._has_more():
            yield self.line, self._value()

    def items(self) -> Iterator[Any]:
        """Of the list that has just been opened, and that must be all of the file."""
        if not self.take("]"):
            yield self._value()
            while self.take(","):
                yield self._value()
            if not self.take("]"):
                raise ValueError("a comma or the list's end is expected")
        if self._has_more():
            raise ValueError("more follows the list. In JSONL each line is one object")

    def _value(self) -> Any:
        self._has_more()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                # No token spans lines, so more text can fix only a fault in the last one.
                if self._text.find("\n", error.pos) >= 0 or not self._read():
                    line = self.line + self._text.count("\n", self._position, error.pos)
                    raise ValueError(f"{error.msg.removesuffix(' at')} in line {line}") from None
            else:
                self._advance(end)
                return value

    def _has_more(self) -> bool:
        """Whether anything but white space is left. Moves on to it."""
        while True:
            self._advance(_SPACE.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read():
                return self._position < len(self._text)

    def _advance(self, end: int) -> None:
        self.line += self._text.count("\n", self._position, end)
        self._position = end

    def _read(self) -> bool:
        block = self._handle.read(max(_BLOCK_CHARACTERS, len(self._text) - self._position))
        self._text, self._position = self._text[self._position :] + block, 0
        return bool(block)


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"the field '{max(names, key=names.count)}' is given twice")
    return record


def _records(document: Any) -> list[Any]:
    """The examples of a wrapper around a list, or of the layouts that pandas writes."""
    if not isinstance(document, dict):
        return [document]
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


@dataclass(frozen=True)
class DataTable:
    path: Path
    header: list[str] | None
    """None for TSV and CSV, whose header, if they have one, is still among the rows."""
    rows: Sequence[NumberedRow]
    unit: str = "line"
    class_names: dict[str, list[str]] = field(default_factory=dict)
    """By column, the names that a Parquet file from the hub gives to its label ids."""

    def place(self, number: int) -> str:
        return f"{self.path}, {self.unit} {number}"


def read_table(
    path: Path, known_columns: Collection[str], encoding: str | None = None
) -> DataTable:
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
        if encoding:
            log.warning("Warning: %s: 'encoding' has no effect on Parquet.", path)
    else:
        _refuse_if_huge(path, path.stat().st_size)
        text = check_text(path, encoding)
        if _is_json(text):
            table = _read_json(text)
        else:
            table = DataTable(path, None, split_rows(text, known_columns))
    if not table.rows:
        raise UserError(f"{path} has no rows. Check that it was saved or downloaded in full.")
    return table


def is_self_describing(path: Path) -> bool:
    """Whether it is JSON, Parquet or an archive, rather than lines of cells."""
    with path.open("rb") as file:
        start = file.read(HEAD_BYTES)
    looks_like_json = re.match(_JSON_START, start.decode("ascii", "ignore").replace("\0", ""))
    is_marked = start.startswith((b"PAR1", *_NOT_TABLES)) or path.suffix.lower() in _JSON_SUFFIXES
    return is_marked or bool(looks_like_json)


def _refuse_if_huge(path: Path, size: int) -> None:
    if size > MAX_GIGABYTES * 10**9:
        raise UserError(
            f"{path} holds {size / 10**9:.1f} GB, and the limit for a file of examples is "
            f"{MAX_GIGABYTES} GB. Keep fewer rows or columns."
        )


def _read_parquet(path: Path) -> DataTable:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            _refuse_if_huge(path, sum(group.total_byte_size for group in groups))
            schema, batches = file.schema_arrow, file.iter_batches(256, use_threads=False)
            columns = ([column.to_pylist() for column in batch.columns] for batch in batches)
            cells = chain.from_iterable(zip(*batch, strict=True) for batch in columns)
            rows = _filled(enumerate(cells, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged Parquet ({error}). Download or save it anew.") from None
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    class_names = {
        name: label["names"]
        for name, feature in about.get("info", {}).get("features", {}).items()
        if isinstance(label := _item_of(feature), dict) and label.get("_type") == "ClassLabel"
    }
    return DataTable(path, schema.names, rows, "row", class_names)


def _item_of(feature: Any) -> Any:
    """A column of lists is described by its items, in one of two ways."""
    if isinstance(feature, list) and feature:
        return feature[0]
    return feature.get("feature", feature) if isinstance(feature, dict) else feature


def _is_json(file: TextFile) -> bool:
    with file.open() as text:
        looks_so = re.match(_JSON_START, text.read(HEAD_BYTES))
    return bool(looks_so) or file.path.suffix.lower() in _JSON_SUFFIXES


def _read_json(file: TextFile) -> DataTable:
    header: dict[str, None] = {}
    unit = "line"

    def rows() -> Iterator[NumberedRow]:
        nonlocal unit
        for unit, number, record in read_records(file):
            if not isinstance(record, dict):
                raise UserError(
                    f"{file.path}, {unit} {number}: an example must be an object with named "
                    'fields, such as {"sentence": "...", "label": 1}.'
                )
            header.update(dict.fromkeys(record))
            yield number, list(map(record.get, header))

    try:
        found = _filled(rows())
    except RecursionError:
        raise UserError(f"{file.path} has a value that is nested too deeply. Fix it.") from None
    if found and len(found[0][1]) < len(header):  # Later records brought further fields.
        found = PackedList((n, [*row, *[None] * (len(header) - len(row))]) for n, row in found)
    return DataTable(file.path, list(header), found, unit)


def _filled(rows: Iterable[NumberedRow]) -> Sequence[NumberedRow]:
    return PackedList(row for row in rows if any(cell not in (None, "") for cell in row[1]))
