"""Reads a study's runs from the store, as one row for each run and metric."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median
from typing import Any

from makelm.planning.decisions import TAKEN
from makelm.planning.runs import Labels, Run, StepSummary
from makelm.planning.specs import ObjectiveSpec
from makelm.planning.steps import Stored
from makelm.results.lineage import Lineage, lineage_of
from makelm.store.manifest import Manifest
from makelm.store.plan import is_stale
from makelm.store.store import FAILURE, HISTORY, Store
from makelm.store.unusable import Doubt

# Held-out loss is measured on the same examples each time, so it needs little margin.
_HELD_OUT_RISE = 1.01
# A training loss is that of a few batches, and may be near zero.
_TRAINING_RISE, _LEAST_RISE = 1.5, 0.1

History = list[dict[str, Any]]
WORSENED = "worsened"
_PARTS_OF_A_RUN = ("tuning", "loss", "answers")


def setback(run: Manifest, history: History) -> str | None:
    """How the loss of a training step rose, if it did."""
    first = run.result.get("initial_loss", run.measurements.get("initial_loss"))
    losses = (s["value"] for s in run.result.get("scores", ()) if s["metric"] == "loss")
    last = next(losses, None)
    if first is None or last is None:
        return _in_training(history, "loss")
    if last <= _HELD_OUT_RISE * first:
        return None
    spec = ObjectiveSpec.built_in(run.kind)
    if spec and spec.fit_term and not _in_training(history, spec.fit_term):
        return None
    return f"held-out loss from {first:.3g} to {last:.3g}"


def _in_training(history: History, name: str) -> str | None:
    losses = [point[name] for point in history if name in point]
    if len(losses) < 2:
        return None
    first, end = losses[0], losses[-max(1, len(losses) // 4) :]
    has_risen = min(end) > first and median(end) > _TRAINING_RISE * first + _LEAST_RISE
    return f"training loss from {first:.3g} to {median(end):.3g}" if has_risen else None


@dataclass(frozen=True)
class Outcome:
    run: Run
    manifest: Manifest | None
    status: str
    """`ok`, `diverged`, `pruned`, `stale`, `failed` or `missing`."""
    selected: bool
    selection: Manifest | None = None
    """None where there is no grid, or no configuration has been chosen yet."""
    steps: tuple[Manifest, ...] = ()
    """The run's own step, then those that tuned or ran the model for it."""
    setback: str | None = None
    """How its loss rose, if it ended worse than it began. Its scores still count."""
    lineage: Lineage = field(default_factory=Lineage)

    @property
    def training(self) -> Manifest | None:
        return _training(self.steps)

    @property
    def awaits_selection(self) -> bool:
        return self.run.selection is not None and self.selection is None

    @property
    def labels(self) -> Labels:
        return self.run.arm | self.run.grid | self.run.seeds

    @property
    def columns(self) -> tuple[tuple[str, str], ...]:
        """The planned ones, or else those that the run turned out to have."""
        own = (one for one in self.scores if one["metric"] and one["task"] == self.run.task)
        return self.run.columns or tuple((one["split"], one["metric"]) for one in own)

    def as_candidate(self) -> "Outcome":
        """The run as if it were in no grid, to show its scores whether or not it won."""
        return replace(self, run=replace(self.run, selection=None), selected=True, selection=None)

    def score(self, split: str, metric: str, task: str | None = None) -> dict[str, Any] | None:
        """The score of the whole run, or with `task` of one of its tasks or categories."""
        tasks = (task,) if task else (self.run.task, "all")
        for score in self.scores:
            wanted = (score["split"], score["metric"]) == (split, metric)
            if wanted and score["task"] in tasks and score["value"] is not None:
                return score
        return None

    @cached_property
    def scores(self) -> list[dict[str, Any]]:
        """With the task filled in. A run without scores has an empty one for each column."""
        stored = self.manifest.result["scores"] if self.manifest and self.status == "ok" else []
        columns = self.run.columns or [("", "")]
        empty = [{"split": split, "metric": metric, "value": None} for split, metric in columns]
        return [{"task": self.run.task, **score} for score in stored or empty]


class StoredSteps:
    def __init__(
        self,
        store: Store,
        steps: Mapping[str, StepSummary] | None = None,
        doubts: Mapping[str, Doubt] | None = None,
    ) -> None:
        self.store, self._steps, self.doubts = store, steps or {}, doubts or {}
        self._failures: dict[str, str | None] = {}
        self._manifests: dict[str, Manifest | None] = {}
        self._stale: dict[str, bool] = {}

    def manifest(self, step: Stored) -> Manifest | None:
        if step.key not in self._manifests:
            self._manifests[step.key] = self.store.manifest(step)
        return self._manifests[step.key]

    def outcome(self, run: Run) -> Outcome:
        manifest = self.manifest(run.step)
        status = (
            ("failed" if self.failure(run.step) else "missing")
            if manifest is None
            else "stale"
            if self.is_stale(manifest)
            else manifest.status
        )
        selection = self.current(run.selection) if run.selection else None
        chosen = selection.result["chosen"].values() if selection else ()
        selected = run.selection is None or run.step.key in chosen
        steps = self._steps_of(manifest) if manifest and status == "ok" else ()
        training = _training(steps)
        if training and TAKEN in training.settings:
            run = replace(run, grid=training.settings[TAKEN]["grid"])
        # A scoring step has a copy of its tuning's curves.
        rise = setback(training, self.history(run.step)) if training else None
        lineage = lineage_of(run, steps, self.manifest)
        return Outcome(run, manifest, status, selected, selection, steps, rise, lineage)

    def _steps_of(self, manifest: Manifest) -> tuple[Manifest, ...]:
        sources = (manifest.inputs.get(role, {}) for role in _PARTS_OF_A_RUN)
        parts = (self.manifest(Stored(one["stage"], one["key"])) for one in sources if "key" in one)
        return manifest, *filter(None, parts)

    def failure(self, step: Stored) -> str | None:
        """Why a step is missing, if it failed or something that it needs did."""
        if step.key not in self._failures:
            self._failures[step.key] = None if self.manifest(step) else self._find_failure(step)
        return self._failures[step.key]

    def _find_failure(self, step: Stored) -> str | None:
        summary, path = self._steps.get(step.key), self.store.folder(step) / FAILURE
        parents = (
            (Stored(self._steps[key].stage, key) for key in summary.parents) if summary else ()
        )
        if cause := next(filter(None, map(self.failure, parents)), None):
            return cause
        with suppress(FileNotFoundError):
            reason = path.read_text("utf-8", "replace").strip().rpartition("\n")[2]
            return f"{summary.name}: {reason}" if summary else reason
        return None

    def current(self, step: Stored) -> Manifest | None:
        """The manifest of a step that is done and not stale."""
        manifest = self.manifest(step)
        return None if manifest is None or self.is_stale(manifest) else manifest

    def history(self, step: Stored) -> list[dict[str, Any]]:
        """The points of a step's curves, also while it runs."""
        try:
            lines = (self.store.folder(step) / HISTORY).read_bytes().split(b"\n")
            # The last piece is empty, or a line that is being written.
            return list(json.loads(b"[" + b",".join(lines[:-1]) + b"]"))
        except (FileNotFoundError, ValueError):
            # It is never forced to disk, and a curve lost to a crash must not cost the tables.
            return []

    def is_stale(self, manifest: Manifest) -> bool:
        """Whether anything upstream was rebuilt with other output since this step was made, or the
        step is known to be wrong."""
        if manifest.key in self.doubts and self.doubts[manifest.key].certain:
            return True
        if manifest.key not in self._stale:
            parents = (
                (role, self.manifest(Stored(source["stage"], source["key"])))
                for role, source in manifest.inputs.items()
                if "key" in source
            )
            self._stale[manifest.key] = any(
                parent and (is_stale(manifest, role, parent) or self.is_stale(parent))
                for role, parent in parents
            )
        return self._stale[manifest.key]


def _training(steps: tuple[Manifest, ...]) -> Manifest | None:
    return next((step for step in steps if step.stage in ("pretrain", "finetune")), None)
