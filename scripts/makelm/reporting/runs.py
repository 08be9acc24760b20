"""Reads a study's runs from the store, as one row for each run and metric."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from makelm.store.manifest import Manifest
from makelm.store.plan import is_stale
from makelm.store.store import Store
from makelm.study.runs import RESULT_COLUMNS, Run
from makelm.study.steps import Stored


@dataclass(frozen=True)
class Outcome:
    run: Run
    manifest: Manifest | None
    status: str
    """`ok`, `diverged`, `stale` or `missing`."""
    selected: bool

    @property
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
        selection = self.manifest(run.selection) if run.selection else None
        chosen = selection.result["chosen"].values() if selection else ()
        return Outcome(run, manifest, status, run.selection is None or run.step.key in chosen)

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
