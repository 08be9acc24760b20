"""Draws a chart as SVG for the page and as PDF for a paper, at the width of one column.

Margins are computed, since Matplotlib's own layout engines draw everything twice.
"""

import io
import itertools
import logging
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from makelm.report.differences_plot import DifferencesPlot
from makelm.report.plots.charts import Chart, DotChart, LineChart
from makelm.report.text_formats import one_line, shortened
from makelm.results.sweeps import Sweep
from makelm.units import format_count

Styles = dict[str, dict[str, Any]]
"""Matplotlib's properties of a line, by its name in the legend."""

# Okabe and Ito's colours, which the colour-blind can tell apart, then Tol's.
_COLOURS = (
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#882255",
    "#999933", "#888888",
)  # fmt: skip
_DASHES = ("-", (0, (4, 1.5)), (0, (1.5, 1.2)), (0, (6, 3, 1.5, 3)))
_LEFT_OFF = {"joined": {}, "points": {"linestyle": ""}, "curve": {"marker": ""}}
_EMPHASIS: dict[bool | None, dict[str, Any]] = {
    None: {"linewidth": 1.1, "alpha": 0.85},
    True: {"linewidth": 1.6, "zorder": 3},
    False: {"linewidth": 0.8, "alpha": 0.4, "markersize": 2},
}
_NEUTRAL = "#555555"
_MARKERS = "os^DvP*X<>"
_WIDTH, _LINE_HEIGHT, _CHARACTER_WIDTH = 4.0, 0.15, 0.068  # Inches.
_CHARACTERS = 54
_LOGARITHMIC_FROM = 100
_STYLE = {
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#777777",
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "lines.markersize": 3.5,
    # Users' names are text, whatever dollar signs they hold.
    "text.parse_math": False,
    # Publishers refuse the default, Type 3 fonts.
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "makelm",
}


def draw(chart: Chart, heading: str, pdf: Path) -> bytes:
    """Write the PDF, and return the SVG. A sweep has none: on the page it is a table of links."""
    with _own_style():
        title, svg = f"{heading}: {chart.title}", io.BytesIO()
        if isinstance(chart, Sweep):
            figure = _heat_map(chart, title)
        else:
            figure = _lines(chart, title) if isinstance(chart, LineChart) else _dots(chart, title)
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return svg.getvalue()


def draw_differences(plot: DifferencesPlot, pdf: Path) -> None:
    """For a paper only: on the page its lines are links, and fit any width."""
    names = ["\n".join(filter(None, (one.score, one.label))) for one in plot.lines]
    labels = ["\n".join(shortened(part, 30) for part in name.split("\n")) for name in names]
    left = 0.2 + _CHARACTER_WIDTH * max(len(part) for one in labels for part in one.split("\n"))
    with _own_style():
        figure, axes = _frame(
            f"{plot.arm} against {plot.baseline}, with 95% intervals", {}, left=left,
            height=0.32 * len(labels), width=max(_WIDTH, left + 2.6), note=plot.note,
        )  # fmt: skip
        axes.axvline(0, color="black", linewidth=0.6)
        for y, one in enumerate(plot.lines):
            centre, low, high = one.span
            colour, fill = _COLOURS[0], _COLOURS[0] if one.verdict.is_significant else "white"
            axes.hlines(y, low, high, colour, linewidth=1.1)
            axes.plot(centre, y, "o", color=colour, markerfacecolor=fill)
            axes.text(1.15, y, f"{one.value}\n{one.interval or one.word}", va="center", fontsize=7)
        axes.set_xticks([-0.6, 0.6], ["← worse", "better →"])
        axes.set_yticks(range(len(labels)), labels, fontsize=7.5)
        axes.set(xlim=(-1.1, 2.8), ylim=(len(labels) - 0.5, -0.5))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})


@contextmanager
def _own_style() -> Iterator[None]:
    logging.getLogger("fontTools").setLevel(logging.ERROR)
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()  # The user's own style could ask for TeX, or break the margins.
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def _lines(chart: LineChart, title: str) -> Any:
    styles = _styles(chart, has_markers=chart.has_markers)
    dashes = dict(zip(chart.dashes, _DASHES, strict=False))
    figure, axes = _frame(title, _key(chart, styles, dashes), left=0.76, height=1.9)
    for name, lines in chart.series.items():
        for line in lines:
            style = styles[name] | _LEFT_OFF[line.style] | _EMPHASIS[line.is_selected]
            if line.dash:
                style["linestyle"] = dashes[line.dash]
            if len(line.x) == 1:  # A line through one point would not show.
                style["marker"] = style["marker"] or _MARKERS[0]
            axes.plot(line.x, line.y, **style)
            if line.margins:
                axes.vlines(line.x, *_ends(line.y, line.margins), style["color"], linewidth=0.8)
    values = [value for lines in chart.series.values() for line in lines for value in line.y]
    if chart.y_range:
        values = list(chart.y_range)
        axes.update_datalim([(0, value) for value in values], updatex=False)
    # One run that blew up would flatten all the others.
    if (
        chart.y_label in ("loss", "perplexity")
        and max(values) > _LOGARITHMIC_FROM * min(values) > 0
    ):
        axes.set_yscale("log")
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    if chart.y_label == "tokens a second":
        axes.set_ylim(0, 1.08 * max(values) or 1)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: format_count(value)))
    if chart.is_log_x:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(
            FuncFormatter(lambda value, _: f"{value:.0e}".replace("+", ""))
        )
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(
            LogLocator(subs=(1,) if high > 100 * low else (1, 3), numticks=8)
        )
        axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(_tick))
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.grid(axis="y")
    return figure


def _key(chart: LineChart, styles: Styles, dashes: Mapping[str, Any]) -> Styles:
    lines = [line for own in chart.series.values() for line in own]
    key = {name: style | ({"linestyle": "-"} if dashes else {}) for name, style in styles.items()}
    for name in (name for name in dashes if any(line.dash == name for line in lines)):
        key[name] = {"color": _NEUTRAL, "linestyle": dashes[name], "linewidth": 1.1}
    for is_selected, name in ((True, "selected"), (False, "not selected")):
        if any(line.is_selected is is_selected for line in lines):
            key[name] = {"color": _NEUTRAL, **_EMPHASIS[is_selected]}
    return key


def _dots(chart: DotChart, title: str) -> Any:
    labels = [shortened(name.replace("_", " "), 28) for name in chart.categories]
    left = 0.2 + _CHARACTER_WIDTH * max(map(len, labels))
    height = max(0.6, 0.2 * len(labels))
    styles = {n: own | {"linestyle": ""} for n, own in _styles(chart, has_markers=True).items()}
    figure, axes = _frame(title, styles, left=left, height=height)
    for index, (name, line) in enumerate(chart.series.items()):
        style = styles[name]
        shift = 0.4 * ((index + 0.5) / len(chart.series) - 0.5)
        places = [place + shift for place in line.y]
        axes.plot(line.x, places, **style)
        axes.hlines(places, *_ends(line.x, line.margins or ()), style["color"], linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel=chart.x_label, ylim=(len(labels) - 0.5, -0.5))
    axes.grid()
    return figure


def _heat_map(sweep: Sweep, title: str) -> Any:
    layout, colours = sweep.layout, matplotlib.colormaps["Blues"]
    labels = [shortened(name, 24) for name in layout.lines]
    left = 0.35 + _CHARACTER_WIDTH * max(map(len, labels)) if layout.down else 0.15
    remarks = (0.8 * len(remark) for _, cell in sweep.cells for remark in cell.remarks)
    widest = max(8, *map(len, layout.headings), *remarks)
    width = max(_WIDTH, left + 0.2 + len(layout.headings) * _CHARACTER_WIDTH * (widest + 1))
    note = (
        f"Framed: the chosen configuration. {sweep.edge_note}"
        if sweep.chosen
        else "Not selected yet."
    )
    most = max(len(cell.remarks) for _, cell in sweep.cells)
    height = max(0.5, max(0.3, 0.13 * (most + 1)) * len(labels))
    figure, axes = _frame(title, {}, left=left, height=height, width=width, note=note)
    for y, line in enumerate(layout.lines.values()):
        for x, (grid, cell) in enumerate(line):
            merit, is_chosen = sweep.merit(cell), grid == sweep.chosen
            axes.add_patch(
                Rectangle(
                    (x - 0.48, y - 0.46), 0.96, 0.92, linewidth=1.2 * is_chosen, edgecolor="black",
                    facecolor="#eeeeee" if merit is None else colours(0.05 + 0.45 * merit),
                )
            )  # fmt: skip
            value = cell.column.format(cell.estimate.value) if cell.estimate else ""
            text = "\n".join(filter(None, [value, *cell.remarks]))
            axes.text(x, y, text, ha="center", va="center", fontsize=6.5 if cell.remarks else 8)
    axes.set_xticks(range(len(layout.headings)), map(one_line, layout.headings))
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel=one_line(layout.across), ylabel=one_line(layout.down))
    axes.set(xlim=(-0.5, len(layout.headings) - 0.5), ylim=(len(labels) - 0.5, -0.5))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure


def _frame(
    title: str,
    key: Styles,
    *,
    left: float,
    height: float,
    width: float = _WIDTH,
    note: str = "",
) -> tuple[Any, Any]:
    """A figure with its title above the axes, and its legend or note beneath. Sizes in inches."""
    heading = _wrapped(title, _CHARACTERS - 4)
    names = [_wrapped(name, _CHARACTERS) for name in key]
    note = _wrapped(note, _CHARACTERS + 8)
    above = 0.18 + _LINE_HEIGHT * _num_lines([heading])
    below = 0.5 + _LINE_HEIGHT * _num_lines([*names, note])
    total = above + height + below
    figure = Figure(figsize=(width, total))
    axes = figure.add_axes((left / width, below / total, 1 - (left + 0.2) / width, height / total))
    figure.text(0.1 / width, 1 - 0.06 / total, heading, va="top", fontsize=9)
    if note:
        figure.text(0.1 / width, 0.06 / total, note, va="bottom", fontsize=7.5)
    if names:
        handles = [Line2D([], [], **style) for style in key.values()]
        figure.legend(
            handles, names, loc="lower left", frameon=False, fontsize=7.5, labelspacing=0.35,
            borderaxespad=0.3, handlelength=3,
        )  # fmt: skip
    return figure, axes


def _styles(chart: LineChart | DotChart, *, has_markers: bool) -> Styles:
    """Dashes too, so that a line shows through another that covers it, and in grey print."""
    places = {name: index for index, name in enumerate(chart.palette or chart.series)}
    ramp, styles = matplotlib.colormaps["turbo"], {}
    for name in chart.series:
        index, count = places[name], len(places)
        styles[name] = {
            "color": _COLOURS[index] if count <= len(_COLOURS) else ramp((index + 0.5) / count),
            "linestyle": _DASHES[index % len(_DASHES)],
            "marker": _MARKERS[index % len(_MARKERS)] if has_markers else "",
        }
    return styles


def _ends(values: Iterable[float], margins: Iterable[float]) -> list[list[float]]:
    pairs = list(itertools.zip_longest(values, margins, fillvalue=0.0))
    return [[value + sign * margin for value, margin in pairs] for sign in (-1, 1)]


def _tick(value: float, _: object) -> str:
    return f"{value / 1000:g}k" if 1e3 <= value < 1e6 else f"{round(value, 12):zg}"


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(shortened(text, 3 * width), width)


def _num_lines(texts: Iterable[str]) -> int:
    return sum(len(text.splitlines()) for text in texts)
