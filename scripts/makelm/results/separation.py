"""How well each score separates a table's arms, against the noise between seeds."""

import math
from collections import defaultdict
from statistics import fmean

from makelm.planning.runs import Labels
from makelm.results.cells import Cell, Column
from makelm.results.tables import EntryTable


def signal_to_noise(built: EntryTable, baseline: Labels) -> dict[Column, float]:
    """The range of the arms' means over the pooled standard deviation of their seeds.

    Only scores on the same examples meet. Where the table varies the baseline's axis, ranges are
    taken along it and averaged, or a ladder's sizes would pass for the optimizer's signal.
    """
    axes = built.varied_axes
    fixed = [axis for axis in axes if axis not in baseline] if baseline.keys() & axes else []
    rows = {cell: row for row in built.rows for cell in row.cells.values()}
    groups: dict[Column, list[list[Cell]]] = defaultdict(list)
    for cells in built.comparable:
        by_setting = defaultdict(list)
        for cell in cells:
            by_setting[repr([rows[cell].labels.get(axis) for axis in fixed])].append(cell)
        groups[cells[0].column] += [own for own in by_setting.values() if len(own) > 1]
    ratios = {}
    for column, sets in groups.items():
        if noise := _pooled_sd([cell for cells in sets for cell in cells]):
            means = [[fmean(cell.values.values()) for cell in cells] for cells in sets]
            ratios[column] = fmean(max(own) - min(own) for own in means) / noise
    return ratios


def _pooled_sd(cells: list[Cell]) -> float:
    spreads = [(len(cell.values) - 1, cell.sd) for cell in cells if cell.sd is not None]
    freedom = sum(count for count, _ in spreads)
    return math.sqrt(sum(count * sd**2 for count, sd in spreads) / freedom) if freedom else 0.0
