"""Finds a model among a workdir's results, with the trainings that made it and its scores."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from makelm.errors import UserError, name_some, suggest
from makelm.planning.runs import Labels
from makelm.planning.steps import Stored
from makelm.results.api import Results, load_results
from makelm.results.cells import Cell
from makelm.results.lineage import trainings_of
from makelm.results.runs import Outcome
from makelm.results.tables import EntryTable
from makelm.store.earlier_results import earlier_results
from makelm.store.manifest import Manifest


@dataclass(frozen=True)
class Training:
    manifest: Manifest
    tokens: int
    """Fewer than the run's, if the next training started from a snapshot."""

    @property
    def is_final(self) -> bool:
        return bool(self.tokens == self.manifest.result.get("tokens", 0))


@dataclass(frozen=True)
class Score:
    """The model's share of one cell of a table."""

    table: EntryTable
    cell: Cell
    arm: Labels
    """Without the levels that made the model itself."""
    is_after_tuning: bool
    runs: list[tuple[Outcome, dict[str, Any]]]

    @property
    def value(self) -> float:
        return fmean(score["value"] for _, score in self.runs)


@dataclass(frozen=True)
class Provenance:
    name: str
    results: Results
    outcome: Outcome
    trainings: list[Training]
    """The model's own, then those that it started from."""
    is_whole: bool
    """Otherwise an earlier training is no longer stored."""

    @property
    def folder(self) -> Path:
        own = self.trainings[0].manifest
        return self.results.stored.store.path(Stored(own.stage, own.key, "model"))  # type: ignore[arg-type]

    def scores(self) -> Iterator[Score]:
        for table in (entry.built for entry in self.results.entries):
            for cell in table.cells:
                if len(cell.parts) == 1 and cell.fingerprint:  # Not an average over tasks.
                    yield from self._scores_in(table, cell)

    def _scores_in(self, table: EntryTable, cell: Cell) -> Iterator[Score]:
        by_depth: dict[int | None, list[tuple[Outcome, dict[str, Any]]]] = {}
        for outcome, score in cell.parts[0].scored:
            if outcome.run.step.key not in self.results.stored.doubts:
                by_depth.setdefault(self._tunings_since(outcome), []).append((outcome, score))
        own = self.outcome.run.arm
        for depth in (0, 1):
            if runs := by_depth.get(depth):
                labels = runs[0][0].run.arm.items()
                arm = {axis: level for axis, level in labels if (axis, level) not in own.items()}
                yield Score(table, cell, arm, bool(depth), runs)

    def _tunings_since(self, outcome: Outcome) -> int | None:
        """How many lie between this model and the one that the run scored, if it descends so."""
        for depth, training in enumerate(_trainings(self.results, outcome)[0]):
            if training.manifest.key == self.trainings[0].manifest.key:
                return depth if training.is_final else None
            if training.manifest.stage != "finetune":
                break
        return None


def find_model(written: str, workdir: Path, study: Path | None) -> Provenance:
    """`written` is a name in `results/models`, or the path of one, also in `results-NAME`."""
    name, path = written, Path(os.path.abspath(Path(written).expanduser()))  # noqa: PTH100
    is_path = "/" in written and path.parent.name == "models"
    if is_path:
        name, workdir = path.name, path.parents[2]
        study = study or earlier_results(workdir).get(path.parents[1], [None])[0]
    results = load_results(workdir, study)
    source = _source_named(results, name)
    outcome = _outcome_of(results, name, source)
    trainings, is_whole = _trainings(results, outcome)
    found = Provenance(name, results, outcome, trainings, is_whole)
    if is_path and path.is_symlink() and path.resolve() != results.models.get(name):
        hint = f"Run the study again, or export today's model as '{name}'."
        raise UserError(f"the study has changed since it made {path}. {hint}")
    for training in trainings:
        if doubt := results.stored.doubts.get(training.manifest.key):
            raise UserError(f"'{name}' is {str(doubt).rstrip('.')}. Run the study again.")
    return found


def _source_named(results: Results, name: str) -> Stored:
    models = results.outline.models
    if name in models:
        return models[name]
    if own := [one for one in models if one.startswith(f"{name}-")]:
        raise UserError(f"'{name}' stands for several models. Name one: {name_some(own, 20)}.")
    raise UserError(f"the study has no model '{name}'. {suggest(name, models)}")


def _outcome_of(results: Results, name: str, source: Stored) -> Outcome:
    key = source.key
    if (manifest := results.stored.current(source)) is None:
        raise UserError(f"'{name}' is not trained yet, or is out of date. Run the study first.")
    if "chosen" in manifest.result:
        key = manifest.result["chosen"].get(source.subpath.partition("/")[0])
    if key is None or manifest.status == "diverged":
        raise UserError(f"'{name}' diverged, so it has no weights to export.")
    for outcome in results.outcomes:
        if outcome.training and key in (outcome.run.step.key, outcome.training.key):
            return outcome
    raise UserError(f"the run that made '{name}' has no result. Run the study again.")


def _trainings(results: Results, outcome: Outcome) -> tuple[list[Training], bool]:
    chain, is_whole = trainings_of(outcome.run, outcome.manifest, results.stored.manifest)
    return [Training(manifest, tokens) for manifest, tokens in chain], is_whole
