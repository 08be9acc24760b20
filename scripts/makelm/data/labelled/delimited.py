"""Cuts TSV and CSV text into rows, finding out the delimiter and whether quotes are syntax."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from makelm.data.labelled.numbers import as_number
from makelm.errors import UserError
from makelm.study.label_names import plain_name

Rows = list[tuple[int, list[str]]]
"""Each row's first line, and its cells."""

MAX_TITLE_LINES = 20
_DELIMITERS = "\t;|,"  # From the rarest in prose, which wins a tie.
_QUOTED = r'"(?:[^"]++|"")*+"'
_ESCAPED_CELL = re.compile(r'"(?=.*"".)(?:[^"]++|"")*+"')


def split_rows(path: Path, text: str, known_columns: Collection[str]) -> Rows:
    """The rows that aren't empty. `known_columns` are plain names that a header may hold."""
    text = text.replace("\r\n", "\n")
    if text.count("\r") > text.count("\n"):
        text = text.replace("\r", "\n")
    if hint := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to name the delimiter
        delimiter, text = hint[1], text[hint.end() - 1 :]
    else:
        delimiter = _find_delimiter(text, known_columns)
    bare = _split_bare(text, delimiter)
    if '"' not in text or not bare:
        return bare
    if delimiter == "\t" and not _is_written_with_quoting(text):
        return _unescaped(bare)
    try:
        quoted = _split_quoted(path, text, delimiter)
    except UserError:
        if _is_rectangular(bare):
            return _unescaped(bare)
        raise
    if all(re.fullmatch(_QUOTED, cell) for cell in bare[0][1]):
        return quoted
    # Two stray quotes can pass for one long cell, which swallows the rows between them.
    if 0 < len(quoted) < len(bare) and _is_rectangular(bare) and _has_more_labels(bare, quoted):
        return _unescaped(bare)
    return quoted


def _find_delimiter(text: str, known_columns: Collection[str]) -> str:
    lines = [line for line in text[:1_000_000].split("\n") if line.strip()][:500]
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


def _split_bare(text: str, delimiter: str) -> Rows:
    # Line by line, since MNLI's 400 MB would otherwise be held once more.
    lines = enumerate(re.finditer(r"(.*)\n?", text), 1)
    rows = ((number, line[1].split(delimiter)) for number, line in lines)
    return [(number, cells) for number, cells in rows if any(map(str.strip, cells))]


def _split_quoted(path: Path, text: str, delimiter: str) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    text = _without_padding(text, re.escape(delimiter))
    source = (line[0] for line in re.finditer(r".*\n|.+", text))
    reader = csv.reader(source, delimiter=delimiter, strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: a quote or line break is out of place ({error}). "
            'Put the whole cell in quotes and double those inside it: "a ""b"" c".'
        ) from None
    return rows


def _without_padding(text: str, delimiter: str) -> str:
    """Drop spaces around quoted cells, as in `1, "a, b"`, which the csv module can't take."""
    return re.sub(rf"(?<![^\n{delimiter}]) *({_QUOTED}) *(?![^\n{delimiter}])", r"\1", text)


def _is_written_with_quoting(text: str) -> bool:
    """Whether a CSV writer made this TSV, as with QQP. The other GLUE files hold bare quotes."""
    cell = rf'(?: *+{_QUOTED} *+|[^"\t\n]*+)'
    if not re.fullmatch(rf"(?:{cell}[\t\n])*+{cell}", text):
        return False
    # A writer quotes every row, or else only cells that need it (Excel: those with a comma too).
    quoted = re.findall(_QUOTED, text)
    rows = re.sub(_QUOTED, '"', text).split("\n")
    every_row = len(quoted) >= sum(bool(row.strip()) for row in rows) - 1
    return every_row or all(re.search(r'["\t\n,;]', cell[1:-1]) for cell in quoted)


def _is_rectangular(rows: Rows) -> bool:
    """Whether all rows beneath any title have the same number of cells."""
    widths = [len(cells) for _, cells in rows]
    start = widths.index(widths[-1])
    return start < MAX_TITLE_LINES and len(set(widths[start:])) == 1 and widths[-1] == max(widths)


def _has_more_labels(bare: Rows, quoted: Rows) -> bool:
    """Whether the lines within quoted cells have a label or an index each, and so are rows."""
    whole = {number for number, cells in quoted if not any("\n" in cell for cell in cells)}
    inner = [cells for number, cells in bare if number not in whole]
    width = len(bare[-1][1])
    if len(quoted[-1][1]) > width or any(len(cells) != width for cells in inner):
        return False
    for index in range(width):
        seen = {cells[index] for _, cells in quoted if index < len(cells)}
        if all(cells[index] in seen or as_number(cells[index]) is not None for cells in inner):
            return True
    return False


def _unescaped(rows: Rows) -> Rows:
    """Among bare quotes, only a cell like `"a ""b"" c"` is surely escaped."""
    for _, cells in rows:
        for index, cell in enumerate(cells):
            if cell.startswith('"') and _ESCAPED_CELL.fullmatch(cell):
                cells[index] = cell[1:-1].replace('""', '"')
    return rows
