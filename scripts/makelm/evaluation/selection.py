"""Selects the cell of a grid with the best mean score over its seeds."""

import os
from collections import defaultdict
from statistics import fmean
from typing import Any

from makelm.errors import UserError
from makelm.store.context import StepContext
from makelm.store.manifest import read_manifest
from makelm.store.store import MANIFEST


def select_best(context: StepContext) -> dict[str, Any]:
    """Inputs are named `<cell>/<seeds>`. The folder gets a link to each of the winner's trials.

    A cell that diverged on fewer seeds beats one with a better mean; a tie goes to the first.
    """
    criterion = context.settings
    cells: dict[int, dict[str, float | None]] = defaultdict(dict)
    fingerprints = set()
    for role, result in context.input_results.items():
        cell, _, replicate = role.partition("/")
        wanted = (criterion["split"], criterion["metric"], "all")
        found = [
            score for score in result["scores"]
            if (score["split"], score["metric"], score.get("task", "all")) == wanted
        ]  # fmt: skip
        assert found or result["status"] != "ok", f"{role} has no score {wanted}"
        cells[int(cell)][replicate] = found[0]["value"] if found else None
        fingerprints |= {(replicate, score["fingerprint"]) for score in found}
    if len(fingerprints) > len({replicate for replicate, _ in fingerprints}):
        cure = "Move the setting that changes them from 'grid' to 'matrix'."
        raise UserError(
            f"{context.name}: the grid's cells were scored on different examples. {cure}"
        )

    def merit(cell: int) -> tuple[int, float]:
        values = [value for value in cells[cell].values() if value is not None]
        return len(values), fmean(values or [0.0]) * (1 if criterion["maximize"] else -1)

    best = max(sorted(cells), key=merit)
    chosen, digests = {}, {}
    for replicate in sorted(cells[best]):
        trial = context.paths[f"{best}/{replicate}"]
        (context.folder / replicate).symlink_to(os.path.relpath(trial, context.folder))
        manifest = read_manifest(trial / MANIFEST)
        assert manifest
        chosen[replicate], digests[replicate] = manifest.key, manifest.digest
    # With the digests in the result, what starts from the winner is stale if that is rebuilt.
    return {"chosen": chosen, "digests": digests}
