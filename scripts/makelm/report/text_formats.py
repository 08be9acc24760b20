"""Tables as Markdown, and as CSV that no spreadsheet will run."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from makelm.report.tables import TextTable

_ENTITIES = {"<": "&lt;", "&": "&amp;"}
# Only where Markdown would act on it, so that the source stays readable.
_MARKUP = re.compile(
    r"[\\|`$~]|\*(?!$| )|(?<!\d)\*$|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])|<(?![\d ])|&(?=#?\w+;)"
)


def to_markdown(tables: Sequence[TextTable]) -> str:
    parts = []
    for table in tables:
        headings, *lines = table.escaped(markdown_text, "**{}**".format)
        rule = [":--" if i < table.num_labels else "--:" for i in range(len(headings))]
        rows = padded([headings, rule, *lines])
        body = "\n".join(f"| {' | '.join(line)} |" for line in rows)
        notes = "".join(f"- {markdown_text(note.text)}\n" for note in table.notes)
        parts.append(f"### {markdown_text(table.title)}\n\n{body}\n\n{notes}")
    return "\n".join(parts)


def markdown_text(text: str) -> str:
    return _MARKUP.sub(lambda found: _ENTITIES.get(found[0], f"\\{found[0]}"), one_line(text))


def one_line(text: str) -> str:
    """Without line breaks, or the control characters that a terminal would act on."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def shortened(text: str, length: int, dots: str = "…") -> str:
    """One line, which loses its middle if it is too long."""
    text, half = one_line(text), (length - len(dots)) // 2
    return text if len(text) <= length else f"{text[:half]}{dots}{text[-half:]}"


def padded(rows: list[list[str]]) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [list(map(str.ljust, row, widths)) for row in rows]


_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    safe = [[_inert(value) for value in line] for line in frame.itertuples(index=False, name=None)]
    headings = [_inert(name) for name in frame.columns]
    # As objects, whole numbers stay whole in columns that some lines lack.
    pd.DataFrame(safe, columns=headings, dtype=object).to_csv(path, index=False)


def _inert(value: Any) -> Any:
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
