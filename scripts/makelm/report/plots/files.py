"""Draws an entry's plots into the folder `plots`."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from makelm.report.differences_plot import DifferencesPlot
from makelm.report.plots.charts import (
    Chart,
    scores_by_category,
    scores_by_compute,
    scores_by_tokens,
)
from makelm.report.plots.curves import training_curves
from makelm.results.entries import EntryResults
from makelm.results.runs import StoredSteps
from makelm.results.sweeps import Sweep

# Of each kind and entry, so that a very large study's report still comes within a minute.
MAX_PLOTS = 24
_MAX_NAME_BYTES = 160
FINDINGS = "plots/findings.pdf"


@dataclass(frozen=True)
class Plot:
    chart: Chart
    file: str
    """The PDF, from the results folder."""
    svg: bytes


@dataclass
class EntryPlots:
    scores: list[Plot] = field(default_factory=list)
    curves: list[Plot] = field(default_factory=list)
    sweeps: list[Plot] = field(default_factory=list)
    num_left_out: int = 0

    @property
    def files(self) -> list[str]:
        return [plot.file for plot in (*self.scores, *self.curves, *self.sweeps)]


def draw_plots(
    entry: EntryResults, stored: StoredSteps, folder: Path, taken: set[str]
) -> EntryPlots:
    """`taken` holds the file names of other entries' plots, and gets these."""
    built, plots = entry.built, EntryPlots()
    kinds: list[tuple[list[Plot], list[Chart]]] = [
        (
            plots.scores,
            [
                *scores_by_compute(entry.scaling),
                *scores_by_tokens(built),
                *scores_by_category(entry.categories),
            ],
        ),
        (plots.curves, [*training_curves(built, stored, entry.baseline)]),
        (plots.sweeps, [*entry.sweeps]),
    ]
    for drawn, charts in kinds:
        plots.num_left_out += len(charts[MAX_PLOTS:])
        for chart in charts[:MAX_PLOTS]:
            from makelm.report.plots.drawing import draw  # Matplotlib is slow to load.

            file = _file_name(entry.name, chart, taken)
            (folder / file).parent.mkdir(exist_ok=True)
            drawn.append(Plot(chart, file, draw(chart, entry.name, folder / file)))
    return plots


def draw_findings(plot: DifferencesPlot | None, folder: Path) -> list[str]:
    if plot is None:
        return []
    from makelm.report.plots.drawing import draw_differences

    (folder / FINDINGS).parent.mkdir(exist_ok=True)
    draw_differences(plot, folder / FINDINGS)
    return [FINDINGS]


def _file_name(entry: str, chart: Chart, taken: set[str]) -> str:
    """Lower case and without dots, which suits every file system and `\\includegraphics`."""
    words = f"{entry} {'sweep' if isinstance(chart, Sweep) else ''} {chart.title}"
    stem = re.sub(r"\W+", "-", words.lower()).strip("-")
    stem = name = stem.encode()[:_MAX_NAME_BYTES].decode(errors="ignore")
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    taken.add(name)
    return f"plots/{name}.pdf"
