"""The last step: writes the tables and the report, and shows them in the results folder."""

from pathlib import Path
from typing import Any

from makelm.files import locked
from makelm.reporting.csv_files import entry_frame, write_csv
from makelm.reporting.findings import Findings, gather_findings
from makelm.reporting.html.page import to_html
from makelm.reporting.latex import to_latex
from makelm.reporting.pinned_study import pinned_study
from makelm.reporting.plots.files import draw_plots
from makelm.reporting.publish import publish
from makelm.reporting.runs import runs_frame
from makelm.reporting.text_formats import to_markdown, to_summary
from makelm.store.context import StepContext
from makelm.store.store import Store
from makelm.study.builder import OUTLINE, Outline
from makelm.study.runs import file_name
from makelm.study.steps import Stored


def write_report(context: StepContext) -> dict[str, Any]:
    outline = OUTLINE.validate_python(context.settings)
    show_results(outline, Store(context.workdir), context.folder, context.key)
    return {}


def show_results(outline: Outline, store: Store, folder: Path, key: str | None) -> None:
    """Write the files in `folder` and copy them to the results. For `key` see `publish`."""
    # Or a partial report that began earlier could replace the final one.
    with locked(store.root / "locks" / "results"):
        findings = gather_findings(outline, store)
        copies = {name: folder / name for name in _write_files(findings, folder)}
        publish(store.workdir, key, copies, _links(findings))


def _write_files(findings: Findings, folder: Path) -> list[str]:
    outline, results = findings.outline, findings.results
    frames = {"runs.csv": runs_frame(findings.outcomes)}
    texts = {"study.yaml": pinned_study(outline, results.store), "summary.txt": _summary(findings)}
    plots, taken = {}, set[str]()
    for entry in findings.entries:
        frames[f"{entry.name}.csv"] = entry_frame(entry)
        sheets = entry.paper_sheets
        texts |= {f"{entry.name}.md": to_markdown(sheets), f"{entry.name}.tex": to_latex(sheets)}
        if outline.report["plots"]:
            plots[entry.name] = draw_plots(entry, results, folder, taken)
    texts["report.html"] = to_html(findings, plots)
    for name, frame in frames.items():
        write_csv(frame, folder / name)
    for name, text in texts.items():
        # A path or a text may hold bytes that are not UTF-8.
        (folder / name).write_text(text, "utf-8", errors="backslashreplace")
    return [*frames, *texts, *(file for drawn in plots.values() for file in drawn.files)]


def _summary(findings: Findings) -> str:
    parts = [to_summary(entry.name, entry.sheets) for entry in findings.entries]
    return "\n".join([*parts, *([f"{findings.partial_note}\n"] if findings.partial_note else [])])


def _links(findings: Findings) -> dict[str, Path]:
    outline, results = findings.outline, findings.results
    sources = {f"models/{name}": source for name, source in outline.models.items()}
    sources |= _runs_by_name(findings)
    for table in outline.tables:
        sources |= table.files
    done = {name: source for name, source in sources.items() if results.current(source)}
    paths = {name: results.store.path(source).resolve() for name, source in done.items()}
    return {name: path for name, path in paths.items() if path.exists()}


def _runs_by_name(findings: Findings) -> dict[str, Stored]:
    named: dict[str, Stored] = {}
    for entry in findings.entries:
        for outcome in (outcome for row in entry.built.rows for outcome in row.outcomes):
            run = outcome.run
            labels = {
                "model": run.model if "model" in entry.built.varied_axes else None,
                "task": entry.built.task_of(run) or None,
                **outcome.labels,
            }
            name = f"runs/{file_name(run.entry, labels)}"
            named[f"{name}-{run.step.key}" if name in named else name] = run.step
    return named
