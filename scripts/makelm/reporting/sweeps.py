"""A grid's cells side by side, as selection saw them."""

from collections import defaultdict
from dataclasses import dataclass

from makelm.reporting.cells import Cell, Column, Part
from makelm.reporting.runs import Outcome
from makelm.reporting.tables import EntryTable
from makelm.study.runs import Labels, describe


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
        edges = []
        for axis, level in (self.chosen or {}).items():
            levels = self.levels(axis)
            if (
                len(levels) > 1
                and _are_numbers(levels)
                and level in (levels[0] or None, levels[-1])
            ):
                edges.append(f"{'highest' if level == levels[-1] else 'lowest'} {axis}")
        return edges

    def layout(self) -> tuple[str, list[str], list[str], list[list[tuple[Labels, Cell]]]]:
        """The axis with most levels across, the others down: its name, both headings, the cells."""
        across = max(self.cells[0][0], key=lambda axis: len(self.levels(axis)))
        order = self.levels(across)
        lines = defaultdict(list)
        for grid, cell in sorted(self.cells, key=lambda pair: order.index(pair[0][across])):
            others = {axis: level for axis, level in grid.items() if axis != across}
            lines[describe(others)].append((grid, cell))
        return across, list(map(str, order)), list(lines), list(lines.values())

    def merit(self, cell: Cell) -> float | None:
        """From 0 for the worst cell to 1 for the best."""
        if cell.estimate is None:
            return None
        values = [other.estimate.value for _, other in self.cells if other.estimate]
        share = (cell.estimate.value - min(values)) / (max(values) - min(values) or 1)
        return share if self.maximize else 1 - share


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
        split, metric, maximize = map(first.selection.settings.get, ("split", "metric", "maximize"))
    column = built.column_of(first.run, split, metric)
    by_cell = defaultdict(list)
    for outcome in outcomes:
        by_cell[repr(outcome.run.grid)].append(outcome.as_candidate())
    cells = [(runs[0].run.grid, Cell(column, [Part(column, runs)])) for runs in by_cell.values()]
    chosen = next((one.run.grid for one in outcomes if one.selected and one.status == "ok"), None)
    return Sweep(name, column, maximize, cells, chosen)


def _are_numbers(levels: list[object]) -> bool:
    return all(isinstance(level, int | float) for level in levels)
