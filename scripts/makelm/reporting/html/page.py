"""Fills the templates. Jinja escapes every value, so names and texts stay text."""

import base64
from collections.abc import Mapping, Sequence
from urllib.parse import quote

import jinja2

from makelm import __version__
from makelm.reporting.cells import Cell, Column
from makelm.reporting.comparisons import Comparison
from makelm.reporting.compute import compute_sheet
from makelm.reporting.findings import Findings
from makelm.reporting.html import graph, texts
from makelm.reporting.html.step_pages import step_pages
from makelm.reporting.plots.files import EntryPlots
from makelm.reporting.wording import counted, format_number
from makelm.study.runs import describe


class CellPages:
    """Gives each linked cell, or pair of compared cells, a page that lists its runs."""

    def __init__(self) -> None:
        self.pages: dict[tuple[Cell, ...], str] = {}

    def link(self, cells: Sequence[Cell]) -> str:
        return "#" + self.pages.setdefault(tuple(cells), f"cell-{len(self.pages)}")


def interval_bars(comparisons: Sequence[Comparison]) -> list[tuple[float, float] | None]:
    """Each difference and its margin, as shares of the furthest that its score's intervals go."""
    spans = [
        (each.estimate.value, margin)
        if each.estimate and (margin := each.estimate.margin())
        else None
        for each in comparisons
    ]
    reach: dict[Column, float] = {}
    for each, span in zip(comparisons, spans, strict=True):
        if span:
            reach[each.column] = max(reach.get(each.column, 0.0), abs(span[0]) + span[1])
    return [
        span and (span[0] / reach[each.column], span[1] / reach[each.column])
        for each, span in zip(comparisons, spans, strict=True)
    ]


def to_html(findings: Findings, plots: Mapping[str, EntryPlots]) -> str:
    """`plots` is by entry, and empty where the study wants none."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("makelm.reporting.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "base64": lambda data: base64.b64encode(data).decode(),
        "brief": lambda value: f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}",
        "counted": counted,
        "describe": describe,
        "number": format_number,
        "url": quote,
    }
    cell_pages, store = CellPages(), findings.results.store
    steps = step_pages(findings, with_curves=bool(plots))
    environment.globals |= {"cell_pages": cell_pages, "steps": steps}
    return environment.get_template("report.html").render(
        title=findings.outline.report["title"] or "Results",
        version=__version__,
        findings=findings,
        plots={entry.name: plots.get(entry.name, EntryPlots()) for entry in findings.entries},
        interpolations=lambda entry: list(texts.interpolations(entry.built, store)),
        matches=lambda entry: list(texts.matches(entry.built, store)),
        interval_bars=interval_bars,
        compute=compute_sheet(findings),
        graph=graph.lay_out(steps),
        box_size=(graph.BOX_WIDTH, graph.BOX_HEIGHT),
    )
