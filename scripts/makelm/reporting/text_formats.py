"""Sheets as Markdown, and as the summary that a run prints."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from makelm.reporting.sheets import Sheet
from makelm.reporting.wording import counted

TERMINAL_WIDTH = 100
_MAX_SUMMARY_LINES = 16
_MAX_SUMMARY_TEXT = 44
_ENTITIES = {"<": "&lt;", "&": "&amp;"}
# Only where Markdown would act on it, so that the source stays readable.
_MARKUP = re.compile(
    r"[\\|`$~]|\*(?!$| )|(?<!\d)\*$|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])|<(?![\d ])|&(?=#?\w+;)"
)


def to_markdown(sheets: Sequence[Sheet]) -> str:
    parts = []
    for sheet in sheets:
        headings, *lines = sheet.escaped(markdown_text)
        rule = [":--" if i < sheet.num_labels else "--:" for i in range(len(headings))]
        padded = _padded([headings, rule, *lines])
        table = "\n".join(f"| {' | '.join(line)} |" for line in padded)
        notes = "".join(f"- {markdown_text(note.text)}\n" for note in sheet.notes)
        parts.append(f"### {markdown_text(sheet.title)}\n\n{table}\n\n{notes}")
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


def to_summary(entry: str, sheets: Sequence[Sheet]) -> str:
    lines = []
    for sheet in map(_for_terminal, sheets):
        lines += textwrap.wrap(sheet.title, TERMINAL_WIDTH)
        shown = replace(sheet, lines=sheet.lines[:_MAX_SUMMARY_LINES])
        for block in shown.blocks(TERMINAL_WIDTH - 2, gap=2):
            padded = _padded([[line[i] for i in block] for line in (shown.headings, *shown.lines)])
            lines += [f"  {'  '.join(line)}".rstrip() for line in padded]
        if hidden := len(sheet.lines) - len(shown.lines):
            lines.append(f"  and {hidden} more rows in {entry}.md")
        for note in (note for note in sheet.notes if note.essential and not note.is_overflow):
            lines += textwrap.wrap(
                one_line(note.text), TERMINAL_WIDTH, initial_indent="  - ", subsequent_indent="    "
            )
        if hidden := sum(note.is_overflow for note in sheet.notes):
            lines.append(f"  and {counted(hidden, 'more note')} in {entry}.md")
        lines.append("")
    return "\n".join(lines)


def _for_terminal(sheet: Sheet) -> Sheet:
    """Labels that all lines share move into the title, and long texts lose their middle."""
    rows = [sheet.headings, *sheet.lines]
    same = [i for i in range(sheet.num_labels) if len({line[i] for line in sheet.lines}) == 1]
    shared = [f"{sheet.headings[i]}={rows[1][i]}" for i in same if rows[1][i] != sheet.title]
    headings, *lines = (
        [shortened(text, _MAX_SUMMARY_TEXT, "...") for i, text in enumerate(row) if i not in same]
        for row in rows
    )
    title = one_line(sheet.title + (f" ({', '.join(shared)})" if shared else ""))
    return Sheet(title, headings, lines, sheet.num_labels - len(same), sheet.notes)


def _padded(rows: list[list[str]]) -> list[list[str]]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [list(map(str.ljust, row, widths)) for row in rows]
