"""One entry's table: a row for each model and arm, a column for each task and metric."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from string import ascii_lowercase

from makelm.config.schema import Spread
from makelm.planning.runs import Labels, Run, Table, describe
from makelm.planning.specs import EntrySpec, spec_of_table
from makelm.results.cells import Cell, Column, Part
from makelm.results.runs import Outcome

AVERAGE = "average"
_PREFIX = "category:"


@dataclass(eq=False)
class Row:
    entry: str
    labels: Labels
    """`model`, then the arm."""
    outcomes: list[Outcome] = field(default_factory=list)
    """Every run, the grid's losers too."""
    cells: dict[Column, Cell] = field(default_factory=dict)

    @cached_property
    def parameters(self) -> list[int]:
        """Of its selected models. Heads for several tasks give several counts."""
        counts = {one.lineage.parameters for one in self.outcomes if one.selected}
        return sorted(filter(None, counts))

    @property
    def name(self) -> str:
        arm = {axis: level for axis, level in self.labels.items() if axis != "model"}
        return str(self.labels["model"]) + (f" ({describe(arm)})" if arm else "")


@dataclass(eq=False)
class EntryTable:
    table: Table
    rows: list[Row]
    spread: Spread = "interval"

    @cached_property
    def spec(self) -> EntrySpec:
        return spec_of_table(self.table)

    @cached_property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(axis for row in self.rows for axis in row.labels))

    @cached_property
    def varied_axes(self) -> list[str]:
        return [
            axis for axis in self.axes if len({repr(row.labels.get(axis)) for row in self.rows}) > 1
        ]

    @cached_property
    def columns(self) -> list[Column]:
        columns = dict.fromkeys(column for row in self.rows for column in row.cells)
        return sorted(columns, key=lambda column: column.metric == AVERAGE)

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows for cell in row.cells.values()]

    @cached_property
    def comparable(self) -> list[list[Cell]]:
        """Each set of two or more scores of one column on the same examples."""
        groups = defaultdict(list)
        for column in self.columns if self.spec.rows == "model" else ():
            for cell in (row.cells[column] for row in self.rows if column in row.cells):
                if cell.values:
                    groups[column, cell.fingerprint].append(cell)
        return [cells for cells in groups.values() if len(cells) > 1]

    @cached_property
    def best(self) -> set[Cell]:
        """The best mean of each such set, unless all of its means read the same."""
        found = set()
        for cells in self.comparable:
            column = cells[0].column
            means = {cell: fmean(cell.values.values()) for cell in cells}
            top = column.format((max if column.higher_is_better else min)(means.values()))
            leaders = {cell for cell, mean in means.items() if column.format(mean) == top}
            if column.higher_is_better is not None and len(leaders) < len(cells):
                found |= leaders
        return found

    @cached_property
    def published(self) -> dict[Column, Mapping[str, float]]:
        """Only for a column whose every score is on the whole official test set of one track."""
        found, known = {}, self.spec.published
        for column in self.columns:
            if known and (column.split, column.metric) == (known.split, known.metric):
                scores = (
                    one for cell in self.cells if cell.column == column for one in cell.scores
                )
                tracks = {score.get("official") and score.get("track") for score in scores}
                if len(tracks) == 1 and (track := tracks.pop()) in known.by_track:
                    found[column] = known.by_track[str(track)]
        return found

    @cached_property
    def reference_rows(self) -> dict[str, dict[Column, float]]:
        """Lines to set the models' scores against, by name: chance, and published scores."""
        rows: dict[str, dict[Column, float]] = defaultdict(dict)
        for column in self.columns:
            cells = (row.cells[column] for row in self.rows if column in row.cells)
            if len(levels := {cell.chance.value for cell in cells if cell.chance}) == 1:
                rows["chance"][column] = levels.pop()
            for name, value in self.published.get(column, {}).items():
                rows[f"published: {name}"][column] = value
        return dict(rows)

    def task_of(self, run: Run) -> str:
        """Nothing where it says nothing: the corpus is in the row, and `all` is a total."""
        return "" if self.table.section == "pretrain" or run.task == "all" else run.task

    def column_of(self, run: Run, split: str, metric: str) -> Column:
        return Column(self.task_of(run), split, metric, self.spec)

    def short_name(self, row: Row, without: str = "") -> str:
        """What tells the row from the table's others."""
        axes = [axis for axis in self.varied_axes if axis in row.labels and axis != without]
        labels = describe({axis: row.labels[axis] for axis in axes})
        return labels.removeprefix("model=") or str(row.labels["model"])

    def series_name(self, row: Row, cell: Cell, without: str = "") -> str:
        """With the letter of the cell's examples, where the rows don't all have the same ones."""
        return self.short_name(row, without) + (f" [{cell.mark}]" if cell.mark else "")


def build_table(
    table: Table, outcomes: Sequence[Outcome], spread: Spread = "interval"
) -> EntryTable:
    rows: dict[str, Row] = {}
    for outcome in outcomes:
        labels = {"model": outcome.run.model, **outcome.run.arm}
        rows.setdefault(repr(labels), Row(table.entry, labels)).outcomes.append(outcome)
    built = EntryTable(table, list(rows.values()), spread)
    of_table = _columns_by_task(outcomes)
    for row in built.rows:
        shown, of_task = defaultdict(list), of_table | _columns_by_task(row.outcomes)
        for outcome in row.outcomes:
            if outcome.selected or outcome.awaits_selection:
                for split, metric in outcome.columns or of_task.get(outcome.run.task, ()):
                    shown[built.column_of(outcome.run, split, metric)].append(outcome)
        row.cells = {
            column: Cell(column, [Part(column, runs)], spread) for column, runs in shown.items()
        }
        if average := _average(row, built.spec, spread):
            row.cells[average.column] = average
    _mark_example_sets(built)
    return built


def _columns_by_task(outcomes: Sequence[Outcome]) -> dict[str, tuple[tuple[str, str], ...]]:
    """Where only a score tells a run's columns, a lost run belongs in those of its like."""
    return {one.run.task: one.columns for one in outcomes if one.columns}


def _average(row: Row, spec: EntrySpec, spread: Spread) -> Cell | None:
    """The mean within each task, then over tasks."""
    if not (average := spec.average):
        return None
    by_task = defaultdict(list)
    # In a fixed order, since averages compare by the sequence of their parts' fingerprints.
    for column, cell in sorted(row.cells.items(), key=lambda item: item[0]):
        counts = column.task in spec.tasks or not average.partial_note
        if counts and column.metric in (average.centred or [column.metric]):
            by_task[column.task].append(cell)
    has, whole = len(by_task), len(spec.tasks)
    if has < 2:
        return None
    if average.centred:
        parts = [_centred(cells, average.centred, 1 / has) for cells in by_task.values()]
    else:
        parts = [
            Part(cell.column, cell.outcomes, 1 / len(cells) / has)
            for cells in by_task.values()
            for cell in cells
        ]
    is_partial = average.partial_note and has < whole
    title = f"partial ({has} of {whole})" if is_partial else average.title
    column = Column(title, "", AVERAGE, spec, tuple(part.column for part in parts))
    return Cell(column, parts, spread)


def _centred(cells: Sequence[Cell], metrics: Sequence[str], share: float) -> Part:
    """(score - chance) / (1 - chance), on the metric's own scale."""
    cell = min(cells, key=lambda cell: metrics.index(cell.column.metric))
    chance, top = cell.chance.value if cell.chance else 0.0, cell.column.declared.scale
    return Part(cell.column, cell.outcomes, share * top / (top - chance), origin=chance)


def _mark_example_sets(built: EntryTable) -> None:
    for column in built.columns:
        cells = [row.cells[column] for row in built.rows if column in row.cells]
        sets = dict.fromkeys(cell.fingerprint for cell in cells if cell.values)
        marks = {
            fingerprint: ascii_lowercase[index % 26] + str(index // 26 or "")
            for index, fingerprint in enumerate(sets)
        }
        for cell in cells if len(marks) > 1 else ():
            cell.mark = marks.get(cell.fingerprint, "")


@dataclass(frozen=True)
class CategoryScores:
    column: Column
    cells: dict[str, dict[str, Cell]]
    """By the row's name, then by category."""

    @property
    def categories(self) -> list[str]:
        return sorted({category for cells in self.cells.values() for category in cells})


def find_categories(built: EntryTable) -> list[CategoryScores]:
    found = []
    for column in built.columns:
        cells = {}
        for row in built.rows:
            if (total := row.cells.get(column)) and (own := _by_category(total)):
                cells[built.series_name(row, total)] = own
        if cells:
            found.append(CategoryScores(column, cells))
    return found


def _by_category(total: Cell) -> dict[str, Cell]:
    column = total.column
    tasks = {
        score["task"].removeprefix(prefix): score["task"]
        for outcome in (total.outcomes if total.values else ())
        for score in outcome.scores
        # The members of a group of tasks are named GROUP_MEMBER.
        for prefix in (_PREFIX, f"{column.task}_")
        if score["task"].startswith(prefix) and column.is_of(score)
    }
    return {
        name: Cell(column, [Part(column, total.outcomes, task=task)], total.spread)
        for name, task in sorted(tasks.items())
    }
