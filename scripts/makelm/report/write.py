"""The last step: writes the tables and the report, and shows them in the results folder.

An earlier release saved tokenizers that end every prompt. Those folders must stay as they are,
since other studies' keys may rest on their content.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from makelm.config.document import to_yaml
from makelm.data.tokenizers.loading import is_overruled
from makelm.data.tokenizers.prompts import closes_prompts, open_prompts
from makelm.errors import UserError
from makelm.files import atomic
from makelm.locks import locked
from makelm.planning.graph import OUTLINE, Outline
from makelm.planning.model_checks import is_causal_lm
from makelm.planning.pins import revision_field
from makelm.planning.runs import file_name
from makelm.planning.steps import Stored
from makelm.report.differences_plot import differences_plot
from makelm.report.findings import find
from makelm.report.html.page import to_html
from makelm.report.latex import to_latex
from makelm.report.plots.files import draw_findings, draw_plots
from makelm.report.summary import to_summary
from makelm.report.tables import paper_tables
from makelm.report.text_formats import to_markdown, write_csv
from makelm.results.api import Results, gather_results
from makelm.results.frames import categories_frame, entry_frame, runs_frame
from makelm.results.runs import StoredSteps
from makelm.store.context import StepContext
from makelm.store.lock_file import read_pins
from makelm.store.store import Store
from makelm.store.studies import read_record, results_folder, write_record

_HEADER = """\
# The study behind these results. To reproduce them: makelm run study.yaml --workdir EMPTY_FOLDER
# Its relative paths start at pins.base, so this file can be copied anywhere.
"""
log = logging.getLogger(__name__)
_FOLDER = "tokenizers"
_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def pinned_study(outline: Outline, store: Store) -> str:
    data, pins = outline.source.data, dict(outline.source.data["pins"])
    # The second way to the data holds once the whole project has moved.
    pins["base"] = [pins["base"], os.path.relpath(pins["base"], results_folder(store.workdir))]
    pins["revisions"] = _revisions(outline, store)
    study = {**data, "pins": {name: value for name, value in pins.items() if value}}
    return f"{_HEADER}{_set_up(outline, store)}{to_yaml(study, width=100)}"


def _revisions(outline: Outline, store: Store) -> dict[str, str]:
    """What was really fetched. The lock speaks only for a download that is no longer stored."""
    locked, revisions = read_pins(store.workdir), {}
    for key, source in outline.source.hub_steps.items():
        if manifest := store.manifest(Stored("download", key)):
            revisions[source] = manifest.result[revision_field(source)]
        elif source in locked:
            revisions.setdefault(source, locked[source])
    return dict(sorted(revisions.items()))


def _set_up(outline: Outline, store: Store) -> str:
    """Comments on what else the same numbers depend on."""
    lines: dict[str, None] = {}
    for key, step in outline.steps.items():
        if step.stage in ("pretrain", "finetune") and (
            manifest := store.manifest(Stored(step.stage, key))
        ):
            device = manifest.hardware.get("gpu") or manifest.hardware["cpu"]
            packages = ", ".join(
                f"{name} {version}"
                for name, version in manifest.packages.items()
                if name in ("python", "torch", "transformers")
            )
            threads = manifest.resources.get("threads", 1)
            lines[f"{step.entry}: {device}, threads: {threads}, {packages}"] = None
            if manifest.settings.get("hours"):
                lines[f"{step.entry}: its budget is in hours, so no two runs agree exactly"] = None
    return "".join(f"# {line}\n" for line in lines)


def publish(
    workdir: Path, key: str | None, copies: Mapping[str, Path], links: Mapping[str, Path]
) -> None:
    """Without a `key` the results count as unfinished, and the next run writes them again."""
    results = results_folder(workdir)
    names, earlier = {*copies, *links}, set(read_record(workdir)["files"])
    for name in sorted(names - earlier):
        _spare(results / name)
    # First, so that after a kill nothing here passes for current, or is forgotten.
    write_record(workdir, None, list(names | earlier))
    for name in earlier - names:
        if (results / name).is_symlink() or (results / name).is_file():
            (results / name).unlink()
        with suppress(OSError):
            (results / name).parent.rmdir()
    for name, source in copies.items():
        with atomic(results / name) as temporary:
            shutil.copyfile(source, temporary)
    for name, target in links.items():
        link = results / name
        if link.is_dir() and not link.is_symlink():
            raise UserError(f"{link} is a folder, and makelm puts a link there. Move it away.")
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(target, link.parent.resolve()))
    write_record(workdir, key, list(names))


def _spare(path: Path) -> None:
    """The workdir is often the user's own folder, which may have had results before."""
    if path.is_file() and not path.is_symlink():
        names = (path.with_name(f"{path.stem}.before-{n}{path.suffix}") for n in count(1))
        free = next(name for name in names if not os.path.lexists(name))
        path.rename(free)
        log.warning("Warning: %s was not makelm's, so it is now %s.", path, free.name)


def fix_tokenizers(
    outline: Outline, stored: StoredSteps, folder: Path
) -> tuple[list[str], list[str]]:
    """The files written under `folder`, and a sentence for each kind of fault."""
    files: list[str] = []
    faulty: dict[str, list[str]] = {}
    for name, source in outline.models.items():
        path = stored.store.path(source)
        if stored.current(source) and (fault := _fault(path)):
            faulty.setdefault(fault, []).append(name)
            written = _write(path, folder / _FOLDER / name)
            files += [f"{_FOLDER}/{name}/{file}" for file in written]
    return files, [
        f"In plain transformers, the tokenizer of models/{first}"
        f"{f' and {len(others):,} more' if others else ''} {fault}. "
        f"Load the one of the same name in {_FOLDER}/. The scores here are not affected."
        for fault, (first, *others) in faulty.items()
    ]


def _write(model: Path, folder: Path) -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    names = [name for name in _FILES if (model / name).is_file()]
    for name in names:
        shutil.copyfile(model / name, folder / name)
    if is_causal_lm(model):
        open_prompts(folder)
    return names


def _fault(model: Path) -> str | None:
    if is_overruled(model):
        return "splits text by Qwen's rules, not by those of its training"
    is_closing = is_causal_lm(model) and closes_prompts(model)
    return "puts the end token after every prompt" if is_closing else None


def write_report(context: StepContext) -> dict[str, Any]:
    outline, store = OUTLINE.validate_python(context.settings), Store(context.workdir)
    _show(store, partial(gather_results, outline, store), context.folder, context.key)
    return {}


def show_so_far(store: Store, gather: Callable[[], Results]) -> None:
    """The results of a study that isn't done. They are shown, but stored as no step."""
    with tempfile.TemporaryDirectory(prefix="makelm-report-") as folder:
        _show(store, gather, Path(folder), None)


def _show(store: Store, gather: Callable[[], Results], folder: Path, key: str | None) -> None:
    """Write the files in `folder` and copy them to the results. For `key` see `publish`."""
    # Or a partial report that began earlier could replace the final one.
    with locked(store.root / "locks" / "results"):
        results = gather()
        copies = {name: folder / name for name in _write_files(results, folder)}
        publish(store.workdir, key, copies, _links(results))


def _write_files(results: Results, folder: Path) -> list[str]:
    outline, stored = results.outline, results.stored
    frames = {"runs.csv": runs_frame(results.outcomes)}
    findings = find(results.entries)
    fixed, advice = fix_tokenizers(outline, stored, folder)
    texts = {
        "study.yaml": pinned_study(outline, stored.store),
        "summary.txt": to_summary(results, findings, advice),
    }
    plots, taken = {}, set[str]()
    for entry in results.entries:
        frames[f"{entry.name}.csv"] = entry_frame(entry)
        if entry.categories:
            frames[f"categories/{entry.name}.csv"] = categories_frame(entry)
        tables = paper_tables(entry)
        texts |= {f"{entry.name}.md": to_markdown(tables), f"{entry.name}.tex": to_latex(tables)}
        if outline.report["plots"]:
            plots[entry.name] = draw_plots(entry, stored, folder, taken)
    texts["report.html"] = to_html(results, findings, plots)
    for name, frame in frames.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_csv(frame, folder / name)
    for name, text in texts.items():
        # A path or a text may hold bytes that are not UTF-8.
        (folder / name).write_text(text, "utf-8", errors="backslashreplace")
    pdfs = [file for drawn in plots.values() for file in drawn.files]
    pdfs += draw_findings(differences_plot(findings), folder) if plots else []
    return [*frames, *texts, *fixed, *pdfs]


def _links(results: Results) -> dict[str, Path]:
    stored, sources = results.stored, _runs_by_name(results)
    for table in results.outline.tables:
        sources |= table.files
    done = {name: source for name, source in sources.items() if stored.current(source)}
    paths = {name: stored.store.path(source).resolve() for name, source in done.items()}
    models = {f"models/{name}": path for name, path in results.models.items()}
    return models | {name: path for name, path in paths.items() if path.exists()}


def _runs_by_name(results: Results) -> dict[str, Stored]:
    named: dict[str, Stored] = {}
    for entry in results.entries:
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
