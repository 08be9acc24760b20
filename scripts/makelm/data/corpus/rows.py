"""The text field of each row of a JSONL, JSON or Parquet file."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from makelm.data.corpus.sources import MAX_DOCUMENT_CHARACTERS, Segment, read_lines
from makelm.errors import UserError, suggest
from makelm.spelling import excerpt

# Not strict: a raw tab within a string is a common slip, and can mean only one thing.
_DECODER = json.JSONDecoder(strict=False)
_PARQUET_BATCH_BYTES = 1 << 20


class _BadRow(Exception):
    """What is wrong with a row. The reader adds the place."""


def jsonl_texts(segment: Segment, column: str) -> Iterator[str]:
    for number, line in enumerate(read_lines(segment), 1):
        if line.isspace() or not line:
            continue
        try:
            text = _text_of(_DECODER.decode(line), column)
        except (ValueError, RecursionError) as error:
            raise _broken_json(segment.place(number), error) from None
        except _BadRow as error:
            raise UserError(f"{segment.place(number)}: {error}") from None
        yield text


def json_texts(segment: Segment, column: str) -> Iterator[str]:
    """A file that is one JSON list of rows, or one row. It has to be read whole."""
    path, lines, size = segment.source.path, [], 0
    for line in read_lines(segment):
        lines.append(line)
        size += len(line)
        if size > MAX_DOCUMENT_CHARACTERS:
            raise UserError(f"{path} is too large to read as one JSON value. Convert it to JSONL.")
    try:
        rows = _DECODER.decode("".join(lines))
    except (ValueError, RecursionError) as error:
        raise _broken_json(segment.place(getattr(error, "lineno", 1)), error) from None
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        try:
            yield _text_of(row, column)
        except _BadRow as error:
            raise UserError(f"{path}, row {number}: {error}") from None


def parquet_texts(segment: Segment, column: str) -> Iterator[str]:
    import pyarrow

    path = segment.source.path
    with _open_parquet(path) as file:
        try:
            column = _find_column(file.schema_arrow.names, column)
        except _BadRow as error:
            raise UserError(f"{path}: {error}") from None
        type_ = file.schema_arrow.field(column).type
        type_ = type_.value_type if pyarrow.types.is_dictionary(type_) else type_
        if str(type_) not in ("string", "large_string", "string_view", "binary", "null"):
            raise UserError(f"{path}: '{column}' holds {type_}, not text. Set 'text_column'.")
        for index in range(file.num_row_groups)[segment.start : segment.end]:
            group = file.metadata.row_group(index)
            rows = _PARQUET_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
            for batch in file.iter_batches(
                min(rows + 1, 4096), row_groups=[index], columns=[column], use_threads=False
            ):
                for text in batch.column(0).cast(pyarrow.large_string()).to_pylist():
                    yield text or ""


def row_group_sizes(path: Path) -> list[int]:
    """The bytes in each row group of a Parquet file, once unpacked."""
    with _open_parquet(path) as file:
        return [file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups)]


@contextmanager
def _open_parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        # With a buffer, a column is streamed instead of being loaded a row group at a time.
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} is cut off or damaged ({error}). Copy it again.") from None


def _text_of(row: Any, column: str) -> str:
    if isinstance(row, str):
        return row
    if not isinstance(row, dict):
        raise _BadRow(f'a row must be an object, as in {{"{column}": "..."}}.')
    text = row[column if column in row else _find_column(row, column)]
    if not isinstance(text, str | None):
        raise _BadRow(
            f"'{column}' holds {excerpt(json.dumps(text), 40)}, not text. Set 'text_column'."
        )
    return text or ""


def _find_column(names: Iterable[str], column: str) -> str:
    alike = [name for name in names if name.strip().lower() == column.strip().lower()]
    if column in alike or len(alike) == 1:
        return column if column in alike else alike[0]
    raise _BadRow(f"there is no field '{column}'. Set 'text_column'. {suggest(column, names)}")


def _broken_json(place: str, error: Exception) -> UserError:
    cause = "too deeply nested, or too long a number"
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return UserError(f"{place}: this is not valid JSON ({cause}). Fix or remove the line.")
