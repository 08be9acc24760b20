"""Draws an entry's plots into the folder `plots`."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from makelm.reporting.plots.charts import Chart
from makelm.reporting.plots.curves import training_curves
from makelm.reporting.plots.scores import scores_by_category, scores_by_tokens
from makelm.reporting.runs import Results
from makelm.reporting.sheets import EntryResults
from makelm.reporting.sweeps import Sweep

# Of each kind and entry, so that a very large study's report still comes within a minute.
MAX_PLOTS = 24
_MAX_NAME_BYTES = 160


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


def draw_plots(entry: EntryResults, results: Results, folder: Path, taken: set[str]) -> EntryPlots:
    """`taken` holds the file names of other entries' plots, and gets these."""
    built, plots = entry.built, EntryPlots()
    kinds: list[tuple[list[Plot], list[Chart]]] = [
        (plots.scores, [*scores_by_tokens(built, results), *scores_by_category(entry.categories)]),
        (plots.curves, [*training_curves(built, results)]),
        (plots.sweeps, [*entry.sweeps]),
    ]
    for drawn, charts in kinds:
        plots.num_left_out += len(charts[MAX_PLOTS:])
        for chart in charts[:MAX_PLOTS]:
            from makelm.reporting.plots.drawing import draw  # Matplotlib is slow to load.

            file = _file_name(entry.name, chart, taken)
            (folder / file).parent.mkdir(exist_ok=True)
            drawn.append(Plot(chart, file, draw(chart, entry.name, folder / file)))
    return plots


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
