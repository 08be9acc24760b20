"""Scores by category, for benchmarks whose runs report them, as Super-NaturalInstructions does."""

from dataclasses import dataclass

from makelm.reporting.cells import Cell, Column, Part
from makelm.reporting.tables import EntryTable

_PREFIX = "category:"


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
        score["task"]
        for outcome in (total.outcomes if total.values else ())
        for score in outcome.scores
        if score["task"].startswith(_PREFIX) and (score["split"], score["metric"]) == column[1:]
    }
    return {
        task.removeprefix(_PREFIX): Cell(column, [Part(column, total.outcomes, task=task)])
        for task in sorted(tasks)
    }
