"""Results as tables of text, the one form that every format is written from."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from makelm.config.resources import Resources
from makelm.planning.runs import Labels, describe
from makelm.planning.steps import Stored
from makelm.report.scaling import scaling_tables
from makelm.results.api import Results
from makelm.results.cells import Cell, Column
from makelm.results.comparisons import Comparison
from makelm.results.conditions import Note
from makelm.results.entries import EntryResults
from makelm.results.intervals import ALPHA
from makelm.results.lineage import own_work
from makelm.results.protocol import comparison_notes, on_seeds
from makelm.results.sweeps import chosen_settings
from makelm.results.tables import CategoryScores, EntryTable
from makelm.results.wording import format_p, format_span, listed
from makelm.store.manifest import Manifest
from makelm.units import format_bytes, format_count, format_duration

REMARKS = "remarks"
_HEADINGS = ["work", "steps", "time", "core-hours", "GPU-hours", "tokens", "FLOPs", "disk"]
_BEST = (
    "Bold: the best mean among scores that compare, however small its lead. "
    "↑: higher is better; ↓: lower."
)
_SIGNAL = (
    "Signal / noise: the range of the arms' means, in standard deviations between seeds. "
    "The higher, the better the score separates them. It is not a test."
)
_SHARED_WORK = {"download": "downloads", "preprocess": "preprocessing"}


@dataclass(frozen=True)
class TextTable:
    title: str
    headings: list[str]
    lines: list[list[str]]
    num_labels: int
    """The first columns, which name a line."""
    notes: list[Note] = field(default_factory=list)
    sources: dict[tuple[int, int], Sequence[Cell]] = field(default_factory=dict)
    """By line and column, the cells that a text comes from."""
    best: Collection[tuple[int, int]] = ()
    """By line and column, the best of the scores that compare."""
    comparisons: Sequence[Comparison] = ()
    """One for each line, in a table of differences."""
    num_references: int = 0
    """The last lines, which are no runs of the study: chance, published scores, the noise."""
    caption: str = ""
    """For a paper, where the title alone says too little."""

    def escaped(self, escape: Callable[[str], str], bold: Callable[[str], str]) -> list[list[str]]:
        """The headings, then the lines."""
        rows = [[escape(text) for text in line] for line in (self.headings, *self.lines)]
        for line, place in self.best:
            rows[line + 1][place] = bold(rows[line + 1][place])
        return rows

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


def with_direction(name: str, column: Column) -> str:
    return name + {True: " ↑", False: " ↓", None: ""}[column.higher_is_better]


def entry_tables(entry: EntryResults) -> list[TextTable]:
    """The scores and chosen values, then any differences and scaling laws."""
    differences = (
        [_differences(entry.built, entry.comparisons, entry.baseline)] if entry.comparisons else []
    )
    laws = (parts for one in entry.scaling for parts in scaling_tables(entry.name, one))
    scaling = (TextTable(*parts) for parts in laws)
    return [*_with_chosen(_scores(entry), entry.built), *differences, *scaling]


def category_tables(entry: EntryResults) -> list[TextTable]:
    return [_categories(entry.built, scores) for scores in entry.categories]


def paper_tables(entry: EntryResults) -> list[TextTable]:
    return [
        replace(table, notes=[note for note in table.notes if note.for_paper])
        for table in (*entry_tables(entry), *category_tables(entry))
    ]


def _categories(built: EntryTable, scores: CategoryScores) -> TextTable:
    names = list(scores.cells)
    lines = []
    sources: dict[tuple[int, int], Sequence[Cell]] = {}
    for index, category in enumerate(scores.categories):
        cells = [scores.cells[name].get(category) for name in names]
        lines.append([category, *(cell.text if cell else "" for cell in cells)])
        sources |= {(index, place): [cell] for place, cell in enumerate(cells, 1) if cell}
    title = f"{built.table.entry}: {scores.column.heading} by category"
    notes = list(on_seeds(built))
    return TextTable(title, ["category", *names], lines, 1, notes, sources)


def _scores(entry: EntryResults) -> TextTable:
    built, notes = entry.built, entry.notes
    axes, columns = built.axes, built.columns
    lines, sources = [], {}
    for index, row in enumerate(built.rows):
        lines.append([str(row.labels.get(axis, "")) for axis in axes])
        for place, column in enumerate(columns, len(axes)):
            lines[-1].append(row.cells[column].text if column in row.cells else "")
            if column in row.cells:
                sources[index, place] = [row.cells[column]]
    for name, scores in built.reference_rows.items():
        shown = [column.format(scores[column]) if column in scores else "" for column in columns]
        lines.append([name, *[""] * (len(axes) - 1), *shown])
    if ratios := entry.signal_to_noise:
        shown = [f"{ratios[column]:.1f}" if column in ratios else "" for column in columns]
        lines.append(["signal / noise", *[""] * (len(axes) - 1), *shown])
        notes = [Note(_SIGNAL), *notes]
    headings = [built.spec.rows, *axes[1:], *(with_direction(c.heading, c) for c in columns)]
    if len({row.parameters[0] for row in built.rows if row.parameters}) > 1:
        headings.append("parameters")
        for line, row in zip_longest(lines, built.rows):
            line.append(format_span(row.parameters) if row and row.parameters else "")
    best = [place for place, (cell,) in sources.items() if cell in built.best]
    if best:
        notes = [Note(_BEST, essential=False), *notes]
    return TextTable(
        entry.name, headings, lines, len(axes), notes, dict(sources), best,
        num_references=len(lines) - len(built.rows), caption=_caption(built),
    )  # fmt: skip


def _caption(built: EntryTable) -> str:
    scores = listed([column.heading for column in built.columns], 4, "other score") or "scores"
    models = listed([str(row.labels["model"]) for row in built.rows], 3)
    axes = listed([axis for axis in built.varied_axes if axis != "model"], 4)
    return f"{built.table.entry}: {scores} of {models}" + (f", by {axes}" if axes else "")


def _with_chosen(scores: TextTable, built: EntryTable) -> list[TextTable]:
    """A column for each hyperparameter: beside the scores, or with several tasks in a table."""
    chosen = chosen_settings(built)
    names = list(dict.fromkeys(name for values in chosen.values() for name in values))
    if len({built.task_of(one.run) for row in built.rows for one in row.outcomes}) == 1:
        by_row = {row: values for (row, _), values in chosen.items()}
        lines = [
            [*line, *(by_row[row].get(name, "") if row in by_row else "" for name in names)]
            for line, row in zip_longest(scores.lines, built.rows)
        ]
        headings = [*scores.headings, *(f"chosen {name}" for name in names)]
        return [replace(scores, headings=headings, lines=lines)]
    axes = built.varied_axes
    lines = [
        [
            *(str(row.labels.get(axis, "")) for axis in axes),
            built.spec.task_title(task),
            *(values.get(name, "") for name in names),
        ]
        for (row, task), values in chosen.items()
    ]
    title = f"{built.table.entry}: chosen hyperparameters"
    return [
        scores,
        *[TextTable(title, [*axes, "task", *names], lines, len(axes) + 1)] * bool(names),
    ]


def _differences(built: EntryTable, comparisons: list[Comparison], baseline: Labels) -> TextTable:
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
            with_direction(each.column.heading, each.column),
            *difference_figures(each),
            *[", ".join(each.remarks)] * has_remarks,
        ]
        for each in comparisons
    ]
    return TextTable(
        f"{built.table.entry} against {describe(baseline)}",
        [*labels, "difference", "95% interval", "p", "Holm p", "n", *[REMARKS] * has_remarks],
        lines,
        len(labels),
        comparison_notes(comparisons),
        {(index, len(labels)): each.cells for index, each in enumerate(comparisons)},
        comparisons=comparisons,
        caption=f"{built.table.entry}: differences from {describe(baseline)}, "
        "with 95% intervals and p-values",
    )


def difference_figures(comparison: Comparison) -> list[str]:
    """The difference, its interval, p, Holm's p and the number of seeds."""

    def signed(value: float) -> str:
        return comparison.column.format(value, signed=True, nonzero=True)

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


def compute_table(results: Results) -> TextTable:
    groups = defaultdict(list)
    for key, step in results.outline.steps.items():
        if manifest := results.stored.manifest(Stored(step.stage, key)):
            groups[_SHARED_WORK.get(step.stage) or f"{step.entry} ({step.stage})"].append(manifest)
    everything = [manifest for manifests in groups.values() for manifest in manifests]
    lines = [[name, *_totals(each)] for name, each in [*groups.items(), ("total", everything)]]
    devices = {each.hardware.get("gpu") or each.hardware["cpu"] for each in everything}
    notes = [
        "Every finished step of this study, whenever it ran, a grid's losers too. "
        "Time is summed over steps. Queues, start-up, failed attempts and the parallel parts of "
        "preprocessing are not counted. Work that several steps share counts once.",
        "Tokens are those trained on. FLOPs are counted only for pretraining, and not for a VAE.",
        *([f"Ran on: {', '.join(sorted(devices))}."] if devices else []),
    ]
    used = [index for index, total in enumerate(lines[-1]) if total]
    headings, *lines = ([line[index] for index in used] for line in (_HEADINGS, *lines))
    return TextTable("Compute used", headings, lines, 1, list(map(Note, notes)))


def _totals(manifests: Sequence[Manifest]) -> list[str]:
    seconds = core_hours = gpu_hours = tokens = flops = size = 0.0
    for manifest, trained, own in own_work(manifests):
        resources = Resources.model_construct(**manifest.resources)
        seconds += own
        core_hours += own / 3600 * (resources.threads or 1) * resources.num_ranks
        gpu_hours += own / 3600 * resources.gpus * resources.nodes
        size += sum(output["bytes"] for output in manifest.outputs.values())
        tokens += trained
        flops += trained * manifest.measurements.get("flops_per_token", 0)
    return [
        f"{len(manifests):,}",
        format_duration(seconds),
        *(_hours(hours) for hours in (core_hours, gpu_hours)),
        format_count(tokens) if tokens else "",
        f"{flops:.2e}" if flops else "",
        format_bytes(size),
    ]


def _hours(hours: float) -> str:
    return "" if not hours else "<0.01" if hours < 0.005 else f"{hours:,.2f}"
