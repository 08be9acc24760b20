"""What a run prints at its end: warnings, then the findings, or the scores if it has none."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace

from makelm.report.differences_plot import DifferencesPlot, differences_plot
from makelm.report.findings import Findings
from makelm.report.tables import TextTable, entry_tables
from makelm.report.text_formats import one_line, padded, shortened
from makelm.results.api import Results
from makelm.results.entries import EntryResults
from makelm.units import counted

_WIDTH = 100
_MAX_LINES = 16
_MAX_TEXT = 44
_MAX_HEADING = 12
_MAX_WARNINGS = 4


def to_summary(results: Results, findings: Findings, advice: Sequence[str]) -> str:
    parts = [_wrapped(one) for one in advice]
    if plot := differences_plot(findings):
        parts += [list(_warnings(results)), _sentences(findings), _differences(plot)]
    else:
        begun = (
            e for e in results.entries if any(c.lost.keys() != {"missing"} for c in e.built.cells)
        )
        tables = ((entry.name, table) for entry in begun for table in _shown(entry))
        parts += [*(_table(*pair) for pair in tables), _sentences(findings)]
    parts.append(results.partial_note.splitlines())
    return "\n".join("".join(f"{line}\n" for line in part) for part in parts if part)


def _shown(entry: EntryResults) -> list[TextTable]:
    """Without the differences, since none could be estimated."""
    return [table for table in entry_tables(entry) if not table.comparisons]


def _wrapped(text: str, bullet: str = "") -> list[str]:
    return textwrap.wrap(
        one_line(text), _WIDTH, initial_indent=bullet, subsequent_indent=" " * len(bullet),
        break_on_hyphens=False,
    )  # fmt: skip


def _warnings(results: Results) -> Iterator[str]:
    entries: dict[str, list[str]] = {}
    for entry in results.entries:
        for note in (note for note in entry.notes if note.is_warning):
            entries.setdefault(note.text, []).append(entry.name)
    for text, names in list(entries.items())[:_MAX_WARNINGS]:
        yield from _wrapped(f"Note on {', '.join(names)}: {text}")
    if (hidden := len(entries) - _MAX_WARNINGS) > 0:
        yield f"The report has {counted(hidden, 'more note')}."


def _sentences(findings: Findings) -> list[str]:
    bullets = (line for one in findings.sentences for line in _wrapped(one.text, "  - "))
    return [*_wrapped(findings.headline), *_wrapped(findings.compared), *bullets]


def _differences(plot: DifferencesPlot) -> list[str]:
    is_short = max(len(plot.arm), len(plot.baseline)) <= _MAX_HEADING
    sides = (plot.arm, plot.baseline) if is_short else ("arm", "baseline")
    rows = [
        ["", "", *sides, "difference", "95% interval", ""],
        *([o.score, o.label, *o.means, o.value, o.interval, o.word] for o in plot.lines),
    ]
    used = [index for index in range(len(rows[0])) if any(row[index] for row in rows[1:])]
    texts = [[shortened(row[index], _MAX_TEXT, "...") for index in used] for row in rows]
    lines = [f"  {'  '.join(line)}".rstrip() for line in padded(texts)]
    return lines + [f"  and {plot.num_left_out} more in the report"] * bool(plot.num_left_out)


def _table(entry: str, whole: TextTable) -> list[str]:
    table = _for_terminal(whole)
    lines, shown = _wrapped(table.title), replace(table, lines=table.lines[:_MAX_LINES])
    for block in shown.blocks(_WIDTH - 2, gap=2):
        rows = padded([[line[i] for i in block] for line in (shown.headings, *shown.lines)])
        lines += [f"  {'  '.join(line)}".rstrip() for line in rows]
    if hidden := len(table.lines) - len(shown.lines):
        lines.append(f"  and {hidden} more rows in {entry}.md")
    for note in (note for note in table.notes if note.essential and not note.is_overflow):
        lines += _wrapped(note.text, "  - ")
    if hidden := sum(note.is_overflow for note in table.notes):
        lines.append(f"  and {counted(hidden, 'more note')} in {entry}.md")
    return lines


def _for_terminal(table: TextTable) -> TextTable:
    """Labels that all lines share move into the title, and long texts lose their middle."""
    rows = [table.headings, *table.lines]
    same = [i for i in range(table.num_labels) if len({line[i] for line in table.lines}) == 1]
    shared = [f"{table.headings[i]}={rows[1][i]}" for i in same if rows[1][i] != table.title]
    headings, *lines = (
        [shortened(text, _MAX_TEXT, "...") for i, text in enumerate(row) if i not in same]
        for row in rows
    )
    title = table.title + (f" ({', '.join(shared)})" if shared else "")
    return TextTable(title, headings, lines, table.num_labels - len(same), table.notes)
