"""One entry's table: a row for each model and arm, a column for each task and metric."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from string import ascii_lowercase

from makelm.reporting.cells import Cell, Column, Part
from makelm.reporting.runs import Outcome
from makelm.study.glue_tasks import TASKS
from makelm.study.runs import Labels, Run, Table, describe

AVERAGE = "average"


@dataclass(eq=False)
class Row:
    entry: str
    labels: Labels
    """`model`, then the arm."""
    outcomes: list[Outcome] = field(default_factory=list)
    """Every run, the grid's losers too."""
    cells: dict[Column, Cell] = field(default_factory=dict)

    @property
    def name(self) -> str:
        arm = {axis: level for axis, level in self.labels.items() if axis != "model"}
        return str(self.labels["model"]) + (f" ({describe(arm)})" if arm else "")


@dataclass(eq=False)
class EntryTable:
    table: Table
    rows: list[Row]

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

    def task_of(self, run: Run) -> str:
        """Nothing where it says nothing: the corpus is in the row, and `all` is a total."""
        return "" if self.table.section == "pretrain" or run.task == "all" else run.task

    def column_of(self, run: Run, split: str, metric: str) -> Column:
        return Column(self.task_of(run), split, metric)

    def short_name(self, row: Row, without: str = "") -> str:
        """What tells the row from the table's others."""
        axes = [axis for axis in self.varied_axes if axis in row.labels and axis != without]
        labels = describe({axis: row.labels[axis] for axis in axes})
        return labels.removeprefix("model=") or str(row.labels["model"])

    def series_name(self, row: Row, cell: Cell, without: str = "") -> str:
        """With the letter of the cell's examples, where the rows don't all have the same ones."""
        return self.short_name(row, without) + (f" [{cell.mark}]" if cell.mark else "")


def build_table(table: Table, outcomes: Sequence[Outcome]) -> EntryTable:
    rows: dict[str, Row] = {}
    for outcome in outcomes:
        labels = {"model": outcome.run.model, **outcome.run.arm}
        rows.setdefault(repr(labels), Row(table.entry, labels)).outcomes.append(outcome)
    built = EntryTable(table, list(rows.values()))
    for row in built.rows:
        shown = defaultdict(list)
        for outcome in row.outcomes:
            if outcome.selected or outcome.awaits_selection:
                for split, metric in outcome.run.columns:
                    shown[built.column_of(outcome.run, split, metric)].append(outcome)
        row.cells = {column: Cell(column, [Part(column, runs)]) for column, runs in shown.items()}
        if table.family == "glue" and (average := _glue_average(row)):
            row.cells[average.column] = average
    _mark_example_sets(built)
    return built


def _glue_average(row: Row) -> Cell | None:
    """The leaderboard's rule: the mean within each task, then over tasks."""
    by_task = defaultdict(list)
    for column, cell in row.cells.items():
        if column.task in TASKS:
            by_task[column.task].append(cell)
    if len(by_task) < 2:
        return None
    parts = [
        Part(cell.column, cell.outcomes, 1 / len(cells) / len(by_task))
        for cells in by_task.values()
        for cell in cells
    ]
    title = "GLUE" if len(by_task) == len(TASKS) else f"partial ({len(by_task)} of {len(TASKS)})"
    return Cell(Column(title, "", AVERAGE), parts)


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
