"""`makelm.load_results`: all that a study has found so far. The report is written from it."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from makelm.config.schema import Report
from makelm.errors import UserError, suggest
from makelm.metrics.scores import read_examples
from makelm.planning.graph import OUTLINE, Graph, Outline, build_graph
from makelm.planning.runs import same_level
from makelm.planning.steps import Stored
from makelm.plugins import load_function
from makelm.results.entries import EntryResults, entry_results
from makelm.results.frames import entry_frame, runs_frame, scaling_frame
from makelm.results.runs import Outcome, StoredSteps
from makelm.results.tables import build_table
from makelm.store.corrections import corrections_of
from makelm.store.plan import stored_manifests
from makelm.store.store import Store
from makelm.store.studies import open_store, read_record, study_records
from makelm.store.unusable import Doubt, find_doubts
from makelm.units import counted

log = logging.getLogger(__name__)

_WITHOUT_RESULT = ("missing", "stale", "failed")
_FAILURES_SHOWN = 3
_WINNERS = {"selected": True}


@dataclass(frozen=True, repr=False)
class Results:
    """Public: `runs`, `tables`, `comparisons`, `scaling`, `models`, `curves` and `examples`."""

    outline: Outline
    stored: StoredSteps
    outcomes: list[Outcome]
    entries: list[EntryResults]

    def __repr__(self) -> str:
        return f"<Results of {', '.join(entry.name for entry in self.entries)}>"

    @cached_property
    def runs(self) -> pd.DataFrame:
        """The rows of `runs.csv`."""
        return _typed(runs_frame(self.outcomes))

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """By entry, the rows of its CSV file."""
        return {entry.name: _typed(entry_frame(entry)) for entry in self.entries}

    @cached_property
    def comparisons(self) -> dict[str, pd.DataFrame]:
        """By entry, those of its rows that meet a baseline."""
        compared = {
            entry.name: self.tables[entry.name] for entry in self.entries if entry.comparisons
        }
        return {
            name: rows.dropna(subset="baseline", ignore_index=True)
            for name, rows in compared.items()
        }

    @cached_property
    def scaling(self) -> dict[str, pd.DataFrame]:
        """By entry, a row for each figure of each arm's law, with its interval."""
        return {entry.name: scaling_frame(entry) for entry in self.entries if entry.scaling}

    @cached_property
    def models(self) -> dict[str, Path]:
        """The folders of the finished models, by their names in `results/models`."""
        done = {name: one for name, one in self.outline.models.items() if self.stored.current(one)}
        paths = {name: self.stored.store.path(source).resolve() for name, source in done.items()}
        return {name: path for name, path in paths.items() if path.exists()}

    def curves(self, entry: str, **labels: Any) -> pd.DataFrame:
        """A row for each logged point of the entry's runs. `labels` pick runs by their columns."""
        return pd.DataFrame(
            about | point
            for outcome, about in self._matching(entry, labels)
            if outcome.status != "stale"
            for point in self.stored.history(outcome.run.step)
        )

    def examples(self, entry: str, *, split: str | None = None, **labels: Any) -> pd.DataFrame:
        """A row for each scored example of each run. Of a grid, by default only the winners'."""
        spec, frames = self._entry(entry).built.spec, []
        grids = (one.run.grid for one in self.outcomes if one.run.entry == entry)
        picks_others = labels.keys() & {"key", *(axis for grid in grids for axis in grid)}
        for outcome, about in self._matching(entry, ({} if picks_others else _WINNERS) | labels):
            splits = dict.fromkeys(score["split"] for score in outcome.scores if outcome.steps)
            if splits and split not in (None, *splits):
                raise UserError(f"'{entry}' has no split '{split}'. {suggest(split, splits)}")
            for name in (name for name in splits if split in (None, name)):
                folder = self.stored.store.path(outcome.run.step)
                rows = pd.DataFrame(read_examples(folder, name))
                if (source := spec.example_texts) and source.describe and len(rows):
                    had = outcome.steps[0].inputs[source.role]
                    prepared = self.stored.store.path(Stored(had["stage"], had["key"]))
                    rows = load_function(source.describe)(rows, name, folder, prepared)
                named = {axis: value for axis, value in about.items() if axis not in rows}
                frames.append(pd.DataFrame({**named, "split": name, **rows}, index=rows.index))
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()

    def _entry(self, name: str) -> EntryResults:
        entries = {entry.name: entry for entry in self.entries}
        if name not in entries:
            raise UserError(f"the study has no entry '{name}'. {suggest(name, entries)}")
        return entries[name]

    def _matching(self, entry: str, labels: dict[str, Any]) -> list[tuple[Outcome, dict[str, Any]]]:
        """Each run with the columns that tell it in `runs`."""
        runs = [
            (one, {"model": one.run.model, "task": one.run.task, **one.labels,
                   "key": one.run.step.key, "selected": one.selected})
            for row in self._entry(entry).built.rows
            for one in row.outcomes
        ]  # fmt: skip
        for axis, level in labels.items():
            if not (levels := [about[axis] for _, about in runs if axis in about]):
                known = {name for _, about in runs for name in about}
                raise UserError(f"the runs of '{entry}' have no '{axis}'. {suggest(axis, known)}")
            if axis != "selected" and not any(same_level(one, level) for one in levels):
                raise UserError(f"no run of '{entry}' has {axis}={level}. {suggest(level, levels)}")
        return [
            (one, about)
            for one, about in runs
            if all(about.get(a) == b or same_level(about.get(a), b) for a, b in labels.items())
        ]

    @property
    def num_unfinished(self) -> int:
        """Runs that are missing, stale or failed, or that wait for their grid's selection."""
        return sum(
            outcome.status in _WITHOUT_RESULT or outcome.awaits_selection
            for outcome in self.outcomes
        )

    @property
    def partial_note(self) -> str:
        return "\n".join([*self._unfinished_notes(), *self._correction_notes()])

    def _correction_notes(self) -> list[str]:
        ended = (one.run.step.key for one in self.outcomes if one.manifest)
        doubts = (self.stored.doubts[key] for key in ended if key in self.stored.doubts)
        return [
            f"{'Wrong, and left out' if certain else 'Perhaps wrong'}: {counted(count, 'run')} "
            f"from an earlier makelm ({reason.rstrip('.')}). Run the study again."
            for (certain, reason), count in Counter((d.certain, d.reason) for d in doubts).items()
        ]

    def _unfinished_notes(self) -> list[str]:
        if not self.num_unfinished:
            return []
        done = sum(outcome.status not in _WITHOUT_RESULT for outcome in self.outcomes)
        failures = [self.stored.failure(one.run.step) for one in self.outcomes]
        causes = list(dict.fromkeys(filter(None, failures)))[:_FAILURES_SHOWN]
        failed = f", and {sum(map(bool, failures))} failed" if causes else ""
        note = (
            f"Partial results: {done} of {len(self.outcomes)} runs have ended{failed}. "
            "Means, selections and p-values may still change."
        )
        return [note, *(f"Failed: {cause}" for cause in causes)]


def load_results(
    workdir: str | os.PathLike[str] = ".", study: str | os.PathLike[str] | None = None
) -> Results:
    """The results of `study`, or by default those that the workdir's results folder shows.

    A study that is unfinished, or that an older release reported, is planned from its file.
    """
    store = open_store(Path(workdir).expanduser().resolve())
    shown = read_record(store.workdir)
    # `makelm report` may have put another study there than the last to run.
    key, study = (None, study) if study else (shown["key"], shown.get("study"))
    report = store.manifest(Stored("report", key)) if key else None
    if report and {one.name for one in corrections_of(report.kind)} <= set(report.corrections):
        return gather_results(OUTLINE.validate_python(report.settings), store)
    try:
        return results_so_far(store, Path(study).expanduser().absolute() if study else None)
    except UserError as error:
        if not report:
            raise
        log.warning("Warning: results that this release has corrected can't be marked: %s", error)
        return gather_results(OUTLINE.validate_python(report.settings), store)


def results_so_far(store: Store, study: Path | None) -> Results:
    """Without a `study`, of the one that last ran."""
    return results_of(study_graph(store, study), store)


def study_graph(store: Store, study: Path | None) -> Graph:
    configs = [study] if study else [record.config for record in study_records(store)]
    if not configs:
        raise UserError(f"no study has run in {store.workdir}. Name the study file.")
    return build_graph(configs[-1], store.workdir)


def results_of(graph: Graph, store: Store) -> Results:
    return gather_results(
        graph.outline, store, find_doubts(graph, store, stored_manifests(graph, store))
    )


def gather_results(
    outline: Outline, store: Store, doubts: Mapping[str, Doubt] | None = None
) -> Results:
    stored = StoredSteps(store, outline.steps, doubts)
    outcomes = [stored.outcome(run) for run in outline.runs]
    by_entry = defaultdict(list)
    for outcome in outcomes:
        by_entry[outcome.run.entry].append(outcome)
    report = Report.model_validate(outline.report)
    tables = [build_table(table, by_entry[table.entry], report.spread) for table in outline.tables]
    entries = [entry_results(built, tables, report, stored) for built in tables]
    return Results(outline, stored, outcomes, entries)


def _typed(frame: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(frame.to_numpy().tolist(), columns=frame.columns)
