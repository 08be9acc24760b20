"""The last step: writes the tables, and shows them in the results folder."""

from typing import Any

from makelm.reporting.publish import publish
from makelm.reporting.runs import Results, runs_frame
from makelm.reporting.tables import build_table
from makelm.store.context import StepContext
from makelm.store.store import Store
from makelm.study.builder import OUTLINE


def write_report(context: StepContext) -> dict[str, Any]:
    outline, folder = OUTLINE.validate_python(context.settings), context.folder
    store = Store(context.workdir)
    results = Results(store)
    outcomes = [results.outcome(run) for run in outline.runs]
    runs_frame(outcomes).to_csv(folder / "runs.csv", index=False)
    names, summary = ["runs.csv", "summary.txt"], []
    links = {
        f"models/{name}": store.path(source).resolve() for name, source in outline.models.items()
    }
    for table in outline.tables:
        built = build_table(
            table, [outcome for outcome in outcomes if outcome.run.entry == table.entry]
        )
        for name, source in table.files.items():
            links[name] = store.path(source)
            if (manifest := results.manifest(source)) and "reason" in manifest.result:
                built.notes.append(f"{name}: {manifest.result['reason']}")
        notes = "".join(f"{note}\n" for note in built.notes)
        built.frame.to_csv(folder / f"{table.entry}.csv", index=False)
        markdown = built.frame.to_markdown(index=False, disable_numparse=True)
        (folder / f"{table.entry}.md").write_text(f"{markdown}\n\n{notes}", "utf-8")
        (folder / f"{table.entry}.tex").write_text(
            built.frame.to_latex(index=False, escape=True), "utf-8"
        )
        names += [f"{table.entry}.{suffix}" for suffix in ("csv", "md", "tex")]
        summary.append(f"{table.entry}\n{markdown}\n{notes}")
    (folder / "summary.txt").write_text("\n".join(summary), "utf-8")
    copies = {name: folder / name for name in names}
    publish(
        store.workdir,
        context.key,
        copies,
        {name: path for name, path in links.items() if path.exists()},
    )
    return {}
