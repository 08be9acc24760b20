"""A grid's cells side by side, as selection saw them."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from makelm.reporting.cells import Cell, Column, Part
from makelm.reporting.runs import Outcome
from makelm.reporting.tables import EntryTable
from makelm.study.runs import Labels


@dataclass(frozen=True)
class Layout:
    across: str
    down: str
    headings: list[str]
    lines: dict[str, list[tuple[Labels, Cell]]]
    """By their headings."""


@dataclass(frozen=True)
class Sweep:
    name: str
    column: Column
    maximize: bool
    cells: list[tuple[Labels, Cell]]
    chosen: Labels | None
    """None until every trial is done."""

    @property
    def title(self) -> str:
        return f"{self.name}, {self.column.heading}"

    def levels(self, axis: str) -> list[object]:
        levels = list(dict.fromkeys(grid[axis] for grid, _ in self.cells))
        return sorted(levels) if _are_numbers(levels) else levels

    @property
    def edges(self) -> list[str]:
        """Where a better value may lie beyond the grid. Nothing lies below zero."""
        edges: list[str] = []
        if len({cell.estimate and cell.estimate.value for _, cell in self.cells}) == 1:
            return edges  # The first cell wins a tie, which says nothing of what lies beyond.
        for axis, level in (self.chosen or {}).items():
            levels = self.levels(axis)
            if (
                len(levels) > 1
                and _are_numbers(levels)
                and level in (levels[0] or None, levels[-1])
            ):
                edges.append(f"{'highest' if level == levels[-1] else 'lowest'} {axis}")
        return edges

    @cached_property
    def layout(self) -> Layout:
        """The axis with most levels across, and the others down."""
        across = max(self.cells[0][0], key=lambda axis: len(self.levels(axis)))
        order = {axis: self.levels(axis) for axis in self.cells[0][0]}
        down = [axis for axis in order if axis != across]

        def place(pair: tuple[Labels, Cell]) -> list[int]:
            return [order[axis].index(pair[0][axis]) for axis in (*down, across)]

        lines = defaultdict(list)
        for grid, cell in sorted(self.cells, key=place):
            lines[", ".join(str(grid[axis]) for axis in down)].append((grid, cell))
        return Layout(across, ", ".join(down), list(map(str, order[across])), dict(lines))

    @property
    def edge_note(self) -> str:
        if not self.edges:
            return ""
        edges = ", ".join(self.edges)
        return f"The best value lies on the grid's edge ({edges}): a better one may lie beyond."

    def merit(self, cell: Cell) -> float | None:
        """From 0 for the worst cell to 1 for the best."""
        if cell.estimate is None:
            return None
        low, high = self._range
        share = (cell.estimate.value - low) / (high - low) if high > low else 0.5
        return share if self.maximize else 1 - share

    @cached_property
    def _range(self) -> tuple[float, float]:
        values = [cell.estimate.value for _, cell in self.cells if cell.estimate]
        return min(values), max(values)


def find_sweeps(built: EntryTable) -> list[Sweep]:
    sweeps = []
    for row in built.rows:
        by_task = defaultdict(list)
        for outcome in row.outcomes:
            if outcome.run.selection:
                by_task[outcome.run.task].append(outcome)
        sweeps += [_sweep(built, built.short_name(row), runs) for runs in by_task.values()]
    return sweeps


def _sweep(built: EntryTable, name: str, outcomes: list[Outcome]) -> Sweep:
    first = outcomes[0]
    split, metric = first.run.columns[0]
    maximize = metric not in ("loss", "perplexity")
    if first.selection:
        used = first.selection.settings
        split, metric, maximize = used["split"], used["metric"], used["maximize"]
    column = built.column_of(first.run, split, metric)
    by_cell = defaultdict(list)
    for outcome in outcomes:
        by_cell[repr(outcome.run.grid)].append(outcome.as_candidate())
    cells = [(runs[0].run.grid, Cell(column, [Part(column, runs)])) for runs in by_cell.values()]
    chosen = next((one.run.grid for one in outcomes if one.selected and one.status == "ok"), None)
    return Sweep(name, column, maximize, cells, chosen)


def _are_numbers(levels: list[object]) -> bool:
    return all(isinstance(level, int | float) for level in levels)
