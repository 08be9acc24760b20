"""Reads a study's runs from the store, as one row for each run and metric."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from makelm.store.manifest import Manifest
from makelm.store.plan import is_stale
from makelm.store.store import HISTORY, Store
from makelm.study.runs import RESULT_COLUMNS, Labels, Run
from makelm.study.steps import Stored


@dataclass(frozen=True)
class Outcome:
    run: Run
    manifest: Manifest | None
    status: str
    """`ok`, `diverged`, `stale` or `missing`."""
    selected: bool
    selection: Manifest | None = None
    """None where there is no grid, or no cell has been chosen yet."""

    @property
    def awaits_selection(self) -> bool:
        return self.run.selection is not None and self.selection is None

    @property
    def labels(self) -> Labels:
        return self.run.arm | self.run.grid | self.run.seeds

    def as_candidate(self) -> "Outcome":
        """The run as if it were in no grid, to show its scores whether or not it won."""
        return Outcome(replace(self.run, selection=None), self.manifest, self.status, True)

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
        empty = [
            {"split": split, "metric": metric, "value": None} for split, metric in self.run.columns
        ]
        return [{"task": self.run.task, **score} for score in stored or empty]


class Results:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._manifests: dict[str, Manifest | None] = {}
        self._stale: dict[str, bool] = {}

    def manifest(self, step: Stored) -> Manifest | None:
        if step.key not in self._manifests:
            self._manifests[step.key] = self.store.manifest(step)
        return self._manifests[step.key]

    def outcome(self, run: Run) -> Outcome:
        manifest = self.manifest(run.step)
        status = (
            "missing"
            if manifest is None
            else "stale"
            if self.is_stale(manifest)
            else manifest.status
        )
        selection = self.current(run.selection) if run.selection else None
        chosen = selection.result["chosen"].values() if selection else ()
        selected = run.selection is None or run.step.key in chosen
        return Outcome(run, manifest, status, selected, selection)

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
        """Whether anything upstream was rebuilt with other output since this step was made."""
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


def runs_frame(outcomes: list[Outcome]) -> pd.DataFrame:
    rows = [
        {
            "entry": outcome.run.entry,
            "model": outcome.run.model,
            **{name: score.get(name) for name in ("task", "split", "metric", "value", "examples")},
            **outcome.run.seeds,
            "key": outcome.run.step.key,
            "status": outcome.status,
            "selected": outcome.selected,
            **outcome.run.arm,
            **outcome.run.grid,
        }
        for outcome in outcomes
        for score in outcome.scores
    ]
    columns = dict.fromkeys([*RESULT_COLUMNS, *(name for row in rows for name in row)])
    # As objects, whole numbers stay whole in columns that some rows lack.
    return pd.DataFrame(rows, columns=list(columns), dtype=object)
