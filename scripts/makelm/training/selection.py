"""Selects the configurations of a grid with the best mean score over their seeds."""

import os
from collections import defaultdict
from statistics import fmean
from typing import Any

from makelm.errors import UserError
from makelm.planning.decisions import PRUNED
from makelm.store.context import StepContext
from makelm.store.manifest import read_manifest
from makelm.store.store import MANIFEST


def select_best(context: StepContext) -> dict[str, Any]:
    """Inputs are named `<config>/<seeds>`. The folder gets a link to each of the winner's trials.

    One that diverged on fewer seeds beats one with a better mean; a tie goes to the first.
    With `keep` it is a gate, and only lists as pruned those that are worse than so many.
    """
    criterion = context.settings
    configs: dict[int, dict[str, float | None]] = defaultdict(dict)
    fingerprints, pruned = set(), {}
    for role, result in context.input_results.items():
        config, _, replicate = role.partition("/")
        if result["status"] == PRUNED:
            pruned[config] = result["after"]
            continue
        wanted = (criterion["split"], criterion["metric"], "all")
        found = [
            score for score in result["scores"]
            if (score["split"], score["metric"], score.get("task", "all")) == wanted
        ]  # fmt: skip
        assert found or result["status"] != "ok", f"{role} has no score {wanted}"
        configs[int(config)][replicate] = found[0]["value"] if found else None
        fingerprints |= {(replicate, score["fingerprint"]) for score in found}
    if len(fingerprints) > len({replicate for replicate, _ in fingerprints}):
        hint = "Move the setting that changes them from 'grid' to 'matrix'."
        raise UserError(
            f"{context.name}: the grid's configurations were scored on different examples. {hint}"
        )

    def merit(config: int) -> tuple[int, float]:
        values = [value for value in configs[config].values() if value is not None]
        return len(values), fmean(values or [0.0]) * (1 if criterion["maximize"] else -1)

    ranked = sorted(sorted(configs), key=merit, reverse=True)
    if keep := criterion.get("keep"):
        # Early on, all may answer with one class, and their order then says nothing.
        last = merit(ranked[:keep][-1])
        worse = (one for one in ranked[keep:] if merit(one) < last or not merit(one)[0])
        return {"chosen": {}, PRUNED: pruned | {str(one): criterion["after"] for one in worse}}
    best, chosen, digests = ranked[0], {}, {}
    for replicate in sorted(configs[best]):
        trial = context.paths[f"{best}/{replicate}"]
        (context.folder / replicate).symlink_to(os.path.relpath(trial, context.folder))
        manifest = read_manifest(trial / MANIFEST)
        assert manifest
        chosen[replicate], digests[replicate] = manifest.key, manifest.digest
    # With the digests in the result, what starts from the winner is stale if that is rebuilt.
    return {"chosen": chosen, "digests": digests}
