"""Cuts TSV and CSV text into rows, finding out the delimiter and whether quotes are syntax."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice, tee

from makelm.data.labelled.numbers import as_number
from makelm.data.labelled.packed_list import PackedList
from makelm.errors import UserError
from makelm.planning.label_names import plain_name
from makelm.text_encoding import TextFile

log = logging.getLogger(__name__)

NumberedRow = tuple[int, list[str]]
"""A row's first line, and its cells."""

MAX_TITLE_LINES = 20
MAX_QUOTED_CHARACTERS = 16_000_000
"""A quote that is never closed would otherwise gather the rest of the file."""
_HEAD_CHARACTERS = 1_000_000
_DELIMITERS = "\t;|,"  # From the rarest in prose, which wins a tie.
_QUOTED = r'"(?:[^"]++|"")*+"'
_ESCAPED_CELL = re.compile(r'"(?=.*"".)(?:[^"]++|"")*+"')
_TSV_CELL = rf'(?: *+{_QUOTED} *+|[^"\t\n]*+)'
_WRITTEN_TSV = re.compile(rf"(?:{_TSV_CELL}[\t\n])*+{_TSV_CELL}")


def split_rows(file: TextFile, known_columns: Collection[str]) -> Sequence[NumberedRow]:
    """The rows that aren't empty. `known_columns` are plain names that a header may hold."""
    csv.field_size_limit(MAX_QUOTED_CHARACTERS)
    text = _Delimited.inspect(file, known_columns)
    is_tsv = text.delimiter == "\t"
    has_quotes = any('"' in line for line in text.lines())
    if not has_quotes or (is_tsv and not _is_written_with_quoting(text)):
        return PackedList(_unescaped(text.bare_rows()))
    try:
        quoted = PackedList(text.quoted_rows())
    except UserError:
        if _common_width(text.bare_rows()):
            return PackedList(_unescaped(text.bare_rows()))
        raise
    if line := _cell_that_reads_as_rows(text, quoted):
        # Both readings fit. CSV has quoting by its standard, and TSV has none by its own.
        taken = "Each is read as a row" if is_tsv else "They are read as one cell"
        log.warning(
            "Warning: %s, line %d: lines that look like rows stand between two quotes. %s. "
            "If that is not meant, save the file as JSONL.",
            file.path, line, taken,
        )  # fmt: skip
        if is_tsv:
            return PackedList(_unescaped(text.bare_rows()))
    return quoted


@dataclass(frozen=True)
class _Delimited:
    """A file that is gone through anew for each question, and never held whole."""

    file: TextFile
    delimiter: str
    has_hint: bool
    newline: str | None

    @classmethod
    def inspect(cls, file: TextFile, known_columns: Collection[str]) -> "_Delimited":
        with file.open() as handle:
            head = handle.read(_HEAD_CHARACTERS).replace("\r\n", "\n")
        # A carriage return on its own ends a line only where most lines end so.
        newline = None if head.count("\r") > head.count("\n") else "\n"
        head = head if newline else head.replace("\r", "\n")
        hint = re.match(r'"?sep=(.)"?\n', head)  # Excel's way to name the delimiter
        delimiter = hint[1] if hint else _find_delimiter(head, known_columns)
        return cls(file, delimiter, bool(hint), newline)

    def lines(self) -> Iterator[str]:
        with self.file.open(self.newline) as handle:
            if self.has_hint:
                handle.readline()
                yield "\n"
            for line in handle:
                yield line.replace("\r\n", "\n")

    def bare_rows(self) -> Iterator[NumberedRow]:
        """The rows if quotes are text like any other."""
        for number, line in enumerate(self.lines(), 1):
            cells = line.removesuffix("\n").split(self.delimiter)
            if any(map(str.strip, cells)):
                yield number, cells

    def quoted_rows(self) -> Iterator[NumberedRow]:
        reader, line = csv.reader(self._unpadded_lines(), delimiter=self.delimiter, strict=True), 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{self.file.path}, line {line}: a quote or line break is out of place ({error}). "
                'Put the whole cell in quotes and double those inside it: "a ""b"" c".'
            ) from None

    def records(self) -> Iterator[str]:
        """The text of each row, which goes on past a line's end while a quote is open."""
        ahead, behind = tee(self.lines())
        lines = (line.replace("\r", " ") for line in ahead)
        reader, done = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True), 0
        for _ in reader:
            yield "".join(islice(behind, reader.line_num - done))
            done = reader.line_num

    def _unpadded_lines(self) -> Iterator[str]:
        """Without spaces around quoted cells, as in `1, "a, b"`, which `csv` can't take."""
        inner = rf"[^\n{re.escape(self.delimiter)}]"
        padded = re.compile(rf"(?<!{inner}) *({_QUOTED}) *(?!{inner})")
        for record in self.records():
            yield from re.findall(
                r".*\n|.+", padded.sub(r"\1", record) if '"' in record else record
            )


def _find_delimiter(head: str, known_columns: Collection[str]) -> str:
    lines = [line for line in head.split("\n") if line.strip()][:500]
    masked = re.sub(
        rf"(?<![^\n{_DELIMITERS}]) ?{_QUOTED}(?![^\n{_DELIMITERS}])", "x", "\n".join(lines)
    )

    def fit(delimiter: str) -> tuple[int, float]:
        names = max(
            (
                len({plain_name(cell) for cell in line.split(delimiter)} & set(known_columns))
                for line in lines[:MAX_TITLE_LINES]
            ),
            default=0,
        )
        sample = lines if delimiter == "\t" else masked.split("\n")
        counts = Counter(line.count(delimiter) for line in sample)
        share = max((n for width, n in counts.items() if width), default=0) / max(len(sample), 1)
        return names, share

    fits = {delimiter: fit(delimiter) for delimiter in _DELIMITERS}
    best = max(fits, key=lambda delimiter: fits[delimiter])
    # With a single column, commas and the like are part of the text.
    alone = any(plain_name(line) in known_columns and best not in line for line in lines[:1])
    return "\t" if fits[best][0] < 2 and (alone or fits[best][1] < 0.5) else best


def _is_written_with_quoting(text: _Delimited) -> bool:
    """Whether a CSV writer made this TSV, as with QQP. The other GLUE files hold bare quotes."""
    num_rows = num_quoted = 0
    all_needed = True
    try:
        for record in text.records():
            if not _WRITTEN_TSV.fullmatch(record):
                return False
            quoted = re.findall(_QUOTED, record)
            num_rows, num_quoted = num_rows + bool(record.strip()), num_quoted + len(quoted)
            all_needed &= all(re.search(r'["\t\n,;]', cell[1:-1]) for cell in quoted)
    except csv.Error:
        return False
    # A writer quotes every row, or else only cells that need it (Excel: those with a comma too).
    return num_quoted >= num_rows - 1 or all_needed


def _common_width(rows: Iterable[NumberedRow]) -> int | None:
    """The number of cells, if all rows beneath any title have the same."""
    above: list[int] = []
    width, count = 0, 0
    for next_width, run in groupby(len(cells) for _, cells in rows):
        above += [width] * min(count, MAX_TITLE_LINES)
        if len(above) >= MAX_TITLE_LINES:
            return None
        width, count = next_width, sum(1 for _ in run)
    return width if width > max(above, default=0) else None


def _cell_that_reads_as_rows(text: _Delimited, quoted: Sequence[NumberedRow]) -> int | None:
    """Where quoted cells start to span lines, if those all have a label or an index as rows do."""
    width = _common_width(text.bare_rows())
    if not quoted or not width or len(quoted[-1][1]) > width:
        return None
    if all(re.fullmatch(_QUOTED, cell) for cell in next(text.bare_rows())[1]):
        return None
    breaks = ((number, "".join(cells).count("\n")) for number, cells in quoted)
    spanned = {number + step for number, count in breaks if count for step in range(count + 1)}
    inner = PackedList(cells for number, cells in text.bare_rows() if number in spanned)
    if not inner or any(len(cells) != width for cells in inner):
        return None
    for index in range(width):
        names = {cells[index] for cells in inner if as_number(cells[index]) is None}
        if not names.difference(cells[index] for _, cells in quoted if index < len(cells)):
            return min(spanned)
    return None


def _unescaped(rows: Iterable[NumberedRow]) -> Iterator[NumberedRow]:
    """Among bare quotes, only a cell like `"a ""b"" c"` is surely escaped."""
    for number, cells in rows:
        for index, cell in enumerate(cells):
            if cell.startswith('"') and _ESCAPED_CELL.fullmatch(cell):
                cells[index] = cell[1:-1].replace('""', '"')
        yield number, cells
