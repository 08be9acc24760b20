"""A grid's cells side by side, as selection saw them."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from makelm.planning.decisions import PRUNED, TAKEN
from makelm.planning.runs import Labels
from makelm.planning.steps import Stored
from makelm.results.cells import Cell, Column, Part
from makelm.results.runs import Outcome
from makelm.results.tables import EntryTable, Row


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
    selection: Stored | None

    @property
    def title(self) -> str:
        return f"{self.name}, {self.column.heading}"

    @property
    def pruned(self) -> dict[float, list[Labels]]:
        """The configurations that were dropped, by the share of their updates that they had."""
        found = defaultdict(list)
        for grid, cell in self.cells:
            if (run := cell.outcomes[0]).status == PRUNED and run.manifest:
                found[run.manifest.result["after"]].append(grid)
        return dict(sorted(found.items()))

    def decides(self, cell: Cell) -> bool:
        """Whether the cell's runs were chosen from this grid."""
        return any(one.run.selection == self.selection for one in cell.outcomes)

    def levels(self, axis: str) -> list[object]:
        levels = list(dict.fromkeys(grid[axis] for grid, _ in self.cells))
        return sorted(levels) if _are_numbers(levels) else levels

    @property
    def edges(self) -> list[str]:
        """Where a better value may lie beyond the grid. Nothing lies below zero, and of two values
        each is an edge, which tells the user nothing."""
        edges: list[str] = []
        if len({cell.estimate and cell.estimate.value for _, cell in self.cells}) == 1:
            return edges  # The first cell wins a tie, which says nothing of what lies beyond.
        for axis, level in (self.chosen or {}).items():
            levels = self.levels(axis)
            if (
                len(levels) > 2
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


def chosen_settings(built: EntryTable) -> dict[tuple[Row, str], dict[str, str]]:
    """By row and task, the values that won its grid or were taken from another entry's."""
    found: dict[tuple[Row, str], dict[str, dict[str, None]]] = {}
    for row in built.rows:
        for one in (one for one in row.outcomes if one.selected and one.status == "ok"):
            if one.selection or (one.training and TAKEN in one.training.settings):
                values = found.setdefault((row, built.task_of(one.run)), defaultdict(dict))
                for axis, level in one.run.grid.items():
                    values[axis][str(level)] = None
    return {
        place: {axis: " or ".join(levels) for axis, levels in values.items()}
        for place, values in found.items()
    }


def _sweep(built: EntryTable, name: str, outcomes: list[Outcome]) -> Sweep:
    first = outcomes[0]
    split, metric = first.run.columns[0]
    maximize = bool(built.spec.metric(metric).higher_is_better)
    if first.selection:
        used = first.selection.settings
        split, metric, maximize = used["split"], used["metric"], used["maximize"]
    column = built.column_of(first.run, split, metric)
    by_cell = defaultdict(list)
    for outcome in outcomes:
        by_cell[repr(outcome.run.grid)].append(outcome.as_candidate())
    cells = [
        (runs[0].run.grid, Cell(column, [Part(column, runs)], built.spread))
        for runs in by_cell.values()
    ]
    chosen = next((one.run.grid for one in outcomes if one.selected and one.status == "ok"), None)
    return Sweep(name, column, maximize, cells, chosen, first.run.selection)


def _are_numbers(levels: list[object]) -> bool:
    return all(isinstance(level, int | float) for level in levels)
