"""An entry's results as sheets of text, the one form that every format is written from."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from makelm.reporting.categories import CategoryScores, find_categories
from makelm.reporting.cells import Cell
from makelm.reporting.comparisons import Comparison, compare
from makelm.reporting.intervals import ALPHA
from makelm.reporting.protocol import Note, comparison_notes, score_notes
from makelm.reporting.references import published_scores
from makelm.reporting.runs import Results
from makelm.reporting.sweeps import Sweep, find_sweeps
from makelm.reporting.tables import EntryTable
from makelm.reporting.wording import format_number, format_p
from makelm.study.runs import Labels, describe

REMARKS = "remarks"


@dataclass(frozen=True)
class Sheet:
    title: str
    headings: list[str]
    lines: list[list[str]]
    num_labels: int
    """The first columns, which name a line."""
    notes: list[Note] = field(default_factory=list)
    sources: dict[tuple[int, int], Sequence[Cell]] = field(default_factory=dict)
    """By line and column, the cells that a text comes from."""

    def escaped(self, escape: Callable[[str], str]) -> list[list[str]]:
        """The headings, then the lines."""
        return [[escape(text) for text in line] for line in (self.headings, *self.lines)]

    def blocks(self, width: int, gap: int) -> list[list[int]]:
        """The columns in groups that each fit `width` characters, with the labels in every one."""
        widths = [
            max(map(len, column)) + gap for column in zip(self.headings, *self.lines, strict=True)
        ]
        labels = list(range(self.num_labels))
        blocks = [list(labels)]
        for index in range(self.num_labels, len(widths)):
            if blocks[-1] != labels and sum(widths[i] for i in [*blocks[-1], index]) > width + gap:
                blocks.append(list(labels))
            blocks[-1].append(index)
        return blocks


@dataclass(frozen=True)
class EntryResults:
    built: EntryTable
    sweeps: list[Sweep]
    comparisons: list[Comparison]
    sheets: list[Sheet]
    """The scores, then the differences if there are any."""
    categories: list[CategoryScores]

    @property
    def name(self) -> str:
        return self.built.table.entry

    @property
    def category_sheets(self) -> list[Sheet]:
        return [_categories(self.built, scores) for scores in self.categories]

    @property
    def paper_sheets(self) -> list[Sheet]:
        return [
            replace(sheet, notes=[note for note in sheet.notes if note.for_paper])
            for sheet in (*self.sheets, *self.category_sheets)
        ]


def entry_results(
    built: EntryTable, tables: Sequence[EntryTable], baseline: Labels, results: Results
) -> EntryResults:
    sweeps = find_sweeps(built)
    sheets = [_scores(built, score_notes(built, sweeps) + _absent_files(built, results))]
    # Contamination is a count over a corpus, with no arms to test.
    is_compared = baseline and built.table.family != "contamination"
    baseline = _as_named_in(built, tables, baseline)
    comparisons = compare(built, tables, baseline, results.store) if is_compared else []
    if comparisons:
        sheets.append(_differences(built, comparisons, baseline))
    return EntryResults(built, sweeps, comparisons, sheets, find_categories(built))


def _as_named_in(built: EntryTable, tables: Sequence[EntryTable], baseline: Labels) -> Labels:
    """An inherited axis bears its entry's name where this table's grid has the same setting."""
    named: Labels = {}
    for axis, level in baseline.items():
        inherited = (f"{other.table.entry}.{axis}" for other in tables if axis in other.axes)
        found = [] if axis in built.axes else [name for name in inherited if name in built.axes]
        named |= dict.fromkeys(found or [axis], level)
    return named


def _categories(built: EntryTable, scores: CategoryScores) -> Sheet:
    names = list(scores.cells)
    lines = []
    sources: dict[tuple[int, int], Sequence[Cell]] = {}
    for index, category in enumerate(scores.categories):
        cells = [scores.cells[name].get(category) for name in names]
        lines.append([category, *(cell.text if cell else "" for cell in cells)])
        sources |= {(index, place): [cell] for place, cell in enumerate(cells, 1) if cell}
    title = f"{built.table.entry}: {scores.column.heading} by category"
    return Sheet(title, ["category", *names], lines, 1, sources=sources)


def _scores(built: EntryTable, notes: list[Note]) -> Sheet:
    axes, columns = built.axes, built.columns
    lines, sources = [], {}
    for index, row in enumerate(built.rows):
        lines.append([str(row.labels.get(axis, "")) for axis in axes])
        for place, column in enumerate(columns, len(axes)):
            lines[-1].append(row.cells[column].text if column in row.cells else "")
            if column in row.cells:
                sources[index, place] = [row.cells[column]]
    for column, scores in published_scores(built).items():
        for name, value in scores.items():
            shown = [format_number(value, "") if other == column else "" for other in columns]
            lines.append([f"published: {name}", *[""] * (len(axes) - 1), *shown])
    model = "corpus" if built.table.family == "contamination" else "model"
    headings = [model, *axes[1:], *(column.heading for column in columns)]
    return Sheet(built.table.entry, headings, lines, len(axes), notes, dict(sources))


def _differences(built: EntryTable, comparisons: list[Comparison], baseline: Labels) -> Sheet:
    axes = built.varied_axes or ["model"]
    partners = defaultdict(set)
    for each in comparisons:
        partners[each.row].add(each.baseline)
    names_baseline = any(
        len(bases) > 1 or next(iter(bases)).entry != row.entry for row, bases in partners.items()
    )
    has_remarks = any(each.remarks for each in comparisons)
    labels = [*axes, *["against"] * names_baseline, "score"]
    lines = [
        [
            *(str(each.row.labels.get(axis, "")) for axis in axes),
            *[f"{each.baseline.entry}: {each.baseline.name}"] * names_baseline,
            each.column.heading,
            *_figures(each),
            *[", ".join(each.remarks)] * has_remarks,
        ]
        for each in comparisons
    ]
    return Sheet(
        f"{built.table.entry} against {describe(baseline)}",
        [*labels, "difference", "95% interval", "p", "Holm p", "n", *[REMARKS] * has_remarks],
        lines,
        len(labels),
        comparison_notes(comparisons),
        {(index, len(labels)): each.cells for index, each in enumerate(comparisons)},
    )


def _figures(comparison: Comparison) -> list[str]:
    def signed(value: float) -> str:
        return format_number(value, comparison.column.metric, signed=True, nonzero=True)

    estimate, holm = comparison.estimate, comparison.p_holm
    margin = estimate.margin() if estimate else None
    return [
        signed(estimate.value) if estimate else "n/a",
        f"[{signed(estimate.value - margin)}, {signed(estimate.value + margin)}]"
        if estimate and margin
        else "n/a",
        format_p(comparison.p),
        format_p(holm) + ("*" if holm is not None and holm < ALPHA else ""),
        comparison.seeds,
    ]


def _absent_files(built: EntryTable, results: Results) -> list[Note]:
    manifests = {name: results.current(source) for name, source in built.table.files.items()}
    return [
        Note(
            f"{name}: {manifest.result['reason'] if manifest else 'not made yet.'}", for_paper=False
        )
        for name, manifest in manifests.items()
        if manifest is None or "reason" in manifest.result
    ]
