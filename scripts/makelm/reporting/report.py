"""The last step: writes the tables and the report, and shows them in the results folder."""

from pathlib import Path
from typing import Any

from makelm.reporting.csv_files import entry_frame, write_csv
from makelm.reporting.findings import Findings, gather_findings
from makelm.reporting.latex import to_latex
from makelm.reporting.pinned_study import pinned_study
from makelm.reporting.publish import publish
from makelm.reporting.runs import runs_frame
from makelm.reporting.sheets import category_sheets
from makelm.reporting.text_formats import to_markdown, to_summary
from makelm.store.context import StepContext
from makelm.store.store import Store
from makelm.study.builder import OUTLINE


def write_report(context: StepContext) -> dict[str, Any]:
    findings = gather_findings(OUTLINE.validate_python(context.settings), Store(context.workdir))
    show_findings(findings, context.folder, context.key)
    return {}


def show_findings(findings: Findings, folder: Path, key: str | None) -> None:
    """Write the files in `folder` and copy them to the results. For `key` see `publish`."""
    store = findings.results.store
    write_csv(runs_frame(findings.outcomes), folder / "runs.csv")
    files = {"study.yaml": pinned_study(findings.outline, store), "summary.txt": _summary(findings)}
    for entry in findings.entries:
        write_csv(entry_frame(entry), folder / f"{entry.name}.csv")
        sheets = [*entry.sheets, *category_sheets(entry.built)]
        files |= {f"{entry.name}.md": to_markdown(sheets), f"{entry.name}.tex": to_latex(sheets)}
    for name, text in files.items():
        (folder / name).write_text(text, "utf-8")
    names = ["runs.csv", *(f"{entry.name}.csv" for entry in findings.entries), *files]
    publish(store.workdir, key, {name: folder / name for name in names}, _links(findings))


def _summary(findings: Findings) -> str:
    parts = [to_summary(entry.name, entry.sheets) for entry in findings.entries]
    return "\n".join([*parts, *([f"{findings.partial_note}\n"] if findings.partial_note else [])])


def _links(findings: Findings) -> dict[str, Path]:
    outline, results = findings.outline, findings.results
    sources = {f"models/{name}": source for name, source in outline.models.items()}
    for table in outline.tables:
        sources |= table.files
    done = {name: source for name, source in sources.items() if results.current(source)}
    paths = {name: results.store.path(source).resolve() for name, source in done.items()}
    return {name: path for name, path in paths.items() if path.exists()}
