"""Fills the templates. Jinja escapes every value, so names and texts stay text."""

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote

import jinja2

from makelm.planning.runs import describe
from makelm.report.corpora import cleaned_corpora, passes_table
from makelm.report.differences_plot import differences_plot
from makelm.report.findings import Findings
from makelm.report.html import graph, sketches
from makelm.report.html.step_pages import step_pages
from makelm.report.plots.files import FINDINGS, EntryPlots
from makelm.report.tables import category_tables, compute_table, entry_tables
from makelm.results.api import Results
from makelm.results.cells import Cell, Column
from makelm.results.comparisons import Comparison
from makelm.results.tables import EntryTable
from makelm.results.verdicts import comparable_first
from makelm.store.store import Store
from makelm.units import counted
from makelm.version import __version__

# The only script, which the page's policy admits by its hash. Where scripts are off, Esc does
# nothing and "Back" leads to the list of the step's kind.
_SCRIPT = """
let inside = false;
addEventListener("hashchange", (event) => {
  inside = document.getElementById(new URL(event.oldURL).hash.slice(1))?.className === "page";
});
addEventListener("keydown", (event) => {
  if (event.key === "Escape") document.querySelector(".page:target .close")?.click();
});
addEventListener("click", (event) => {
  if (inside && event.target.className === "back") {
    event.preventDefault();
    history.back();
  }
});
"""


class CellPages:
    """Gives each linked cell, or pair of compared cells, a page that lists its runs."""

    def __init__(self) -> None:
        self.pages: dict[tuple[Cell, ...], str] = {}

    def link(self, cells: Sequence[Cell]) -> str:
        return "#" + self.pages.setdefault(tuple(cells), f"cell-{len(self.pages)}")


@dataclass(frozen=True)
class Excerpt:
    title: str
    key: str
    """Of the run."""
    passages: list[list[str]]


def find_excerpts(built: EntryTable, store: Store) -> Iterator[Excerpt]:
    if not (kept := built.spec.excerpts):
        return
    for row in built.rows:
        runs, title = [one.run for one in row.outcomes if one.status == "ok"], built.short_name(row)
        for run in runs if kept.of_every_run else runs[:1]:
            for split in dict.fromkeys(split for split, _ in run.columns):
                remark, passages = kept.read(store.path(run.step), split)
                place = f"{built.spec.task_title(run.task)} {split} in {title}: {remark}"
                if passages:
                    yield Excerpt(place if kept.of_every_run else title, run.step.key, passages)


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


def to_html(results: Results, findings: Findings, plots: Mapping[str, EntryPlots]) -> str:
    """`plots` is by entry, and empty where the study wants none."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("makelm.report.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "base64": lambda data: base64.b64encode(data).decode(),
        "brief": lambda value: f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}",
        "counted": counted,
        "describe": describe,
        "url": quote,
    }
    cell_pages, store = CellPages(), results.stored.store
    steps = step_pages(results, with_curves=bool(plots))
    environment.globals |= {
        "cell_pages": cell_pages,
        "steps": steps,
        "sketch_size": (sketches.WIDTH, sketches.HEIGHT),
    }
    return environment.get_template("report.html").render(
        title=results.outline.report["title"] or "Results",
        version=__version__,
        script=_SCRIPT,
        script_hash=hashlib.sha256(_SCRIPT.encode()).digest(),
        results=results,
        findings=findings,
        differences=differences_plot(findings),
        differences_file=FINDINGS if plots else None,
        entries=comparable_first(results.entries),
        numbers={entry.name: number for number, entry in enumerate(results.entries, 1)},
        plots={entry.name: plots.get(entry.name, EntryPlots()) for entry in results.entries},
        find_excerpts=lambda entry: list(find_excerpts(entry.built, store)),
        entry_tables=entry_tables,
        category_tables=category_tables,
        interval_bars=interval_bars,
        cleaned=cleaned_corpora(results),
        passes=passes_table(results),
        compute=compute_table(results),
        graph=graph.lay_out(steps),
        box_size=(graph.BOX_WIDTH, graph.BOX_HEIGHT),
    )
