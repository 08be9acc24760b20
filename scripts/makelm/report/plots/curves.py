"""An entry's training curves. Colour, dash and panel each stand for axes of the study."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

from makelm.planning.runs import Labels
from makelm.report.plots.charts import (
    CURVES,
    MAX_DASHES,
    MAX_SERIES,
    Line,
    LineChart,
    curve,
    in_batches,
)
from makelm.results.runs import Outcome, StoredSteps
from makelm.results.tables import EntryTable, Row

_MAX_POINTS = 300


@dataclass(frozen=True, eq=False)
class _Run:
    row: Row
    outcome: Outcome
    task: str

    @property
    def labels(self) -> Labels:
        return self.row.labels | self.outcome.run.grid

    @property
    def mark(self) -> str:
        return next((cell.mark for cell in self.row.cells.values()), "")

    def level(self, axis: str) -> str:
        """Nothing for no axis."""
        if axis not in self.labels:
            return axis and f"no {axis}"
        return f"{axis}={self.labels[axis]}".removeprefix("model=")


@dataclass(frozen=True)
class _Channels:
    colour: str
    dash: str
    panel: list[str]


def training_curves(
    built: EntryTable, stored: StoredSteps, baseline: Labels | None = None
) -> Iterator[LineChart]:
    """Pretraining shows every run. Fine-tuning, with its many short runs, shows the selected
    ones, and only their loss where it has several tasks: the rest is on each run's own page."""
    is_pretraining = built.table.section == "pretrain"
    runs = [
        _Run(row, one, built.task_of(one.run))
        for row in built.rows
        for one in row.outcomes
        if is_pretraining or one.selected or one.awaits_selection
    ]
    channels, x = _channels(runs, baseline or {}), "tokens" if is_pretraining else "step"
    tasks = dict.fromkeys(run.task for run in runs)
    for task in tasks:
        found: dict[str, dict[_Run, Line]] = {
            n: {} for n in (CURVES if len(tasks) == 1 else ["loss"])
        }
        for run in (run for run in runs if run.task == task and run.outcome.status != "stale"):
            history = stored.history(run.outcome.run.step)
            for quantity, lines in found.items():
                if line := curve(history, x, quantity, _MAX_POINTS):
                    lines[run] = line
        for quantity, lines in found.items():
            if lines:
                title, unit = CURVES[quantity]
                title = f"{built.spec.task_title(task)} {title}".strip()
                empty = LineChart(title, x, unit, {}, quantity == "validation_loss")
                yield from _panels(empty, lines, runs, channels)


def _channels(runs: Sequence[_Run], baseline: Labels) -> _Channels:
    """The fewest plots that keep what the study compares together, best in colour."""

    def count(axes: Sequence[str]) -> int:
        return len({(run.task, *map(run.level, axes)) for run in runs})

    axes = list(dict.fromkeys(axis for run in runs for axis in run.labels))
    # An axis that others determine, such as each row's chosen rate, needs no channel. But a grid
    # never stands in for a row's axis: rates that only Muon tried don't say "Muon".
    of_rows = {axis for run in runs for axis in run.row.labels}
    for axis in sorted(axes, key=lambda axis: (axis in baseline, -axes.index(axis))):
        others = [o for o in axes if o != axis and (o in of_rows or axis not in of_rows)]
        if count(others) == count([*others, axis]):
            axes.remove(axis)
    if not axes:
        return _Channels("model", "", [])
    levels = {axis: len({run.level(axis) for run in runs}) for axis in axes}
    choices = [
        _Channels(colour, dash, [axis for axis in axes if axis not in (colour, dash)])
        for colour, dash in permutations([*axes, ""], 2)
        if colour and levels.get(dash, 0) <= MAX_DASHES
    ]

    def cost(one: _Channels) -> tuple[bool, int, bool, bool, int]:
        plots = count(one.panel) * math.ceil(levels[one.colour] / MAX_SERIES)
        last = axes.index(one.dash) if one.dash else 0
        is_split = any(axis in baseline for axis in one.panel)
        return is_split, plots, one.colour not in baseline, one.dash not in baseline, -last

    return min(choices, key=cost)


def _panels(
    empty: LineChart, lines: dict[_Run, Line], runs: Sequence[_Run], channels: _Channels
) -> Iterator[LineChart]:
    # Only held-out losses, which have the markers, depend on the examples.
    colours = _names(runs, channels.colour, with_marks=empty.has_markers)
    dashes = _names(runs, channels.dash, with_marks=empty.has_markers)
    has_losers = any(run.outcome.selection and not run.outcome.selected for run in lines)
    panels: dict[str, dict[str, list[Line]]] = defaultdict(lambda: defaultdict(list))
    for run, line in lines.items():
        title = ", ".join([empty.title, *map(run.level, channels.panel)])
        is_selected = run.outcome.selected if has_losers and run.outcome.selection else None
        panels[title][colours[run]].append(replace(line, dash=dashes[run], is_selected=is_selected))
    values = [value for line in lines.values() for value in line.y]
    empty = replace(
        empty,
        palette=list(dict.fromkeys(colours.values())),
        dashes=list(dict.fromkeys(filter(None, dashes.values()))),
        y_range=(min(values), max(values)),
    )
    for title, series in panels.items():
        for numbered, names in in_batches(title, series):
            yield replace(empty, title=numbered, series={name: series[name] for name in names})


def _names(runs: Sequence[_Run], axis: str, *, with_marks: bool) -> dict[_Run, str]:
    """Each run's level, with the letter of its examples if the level's runs all have one."""
    marks = defaultdict(set)
    for run in runs:
        marks[run.level(axis)].add(run.mark if with_marks and axis else "")
    names = {
        level: f"{level} [{min(own)}]" if len(own) == 1 and min(own) else level
        for level, own in marks.items()
    }
    return {run: names[run.level(axis)] for run in runs}
