"""`sft` scored exact match by NI's rule, which deletes signs, decimal points and symbols."""

import json

from makelm.benchmarks.sft.exact_match import comparable
from makelm.planning.steps import Step
from makelm.store.corrections import Correction
from makelm.store.manifest import Manifest
from makelm.store.store import Store


def _scores_otherwise(step: Step, manifest: Manifest, store: Store) -> bool:
    folder = store.folder(step.output())
    paths = folder / "predictions.jsonl", folder / f"examples-{step.settings['split']}.jsonl"
    try:
        answers, scores = (map(json.loads, path.read_bytes().splitlines()) for path in paths)
        return any(
            (comparable(row["prediction"]) == comparable(row["reference"]))
            != bool(score["exact_match"])
            for row, score in zip(answers, scores, strict=True)
        )
    except (OSError, ValueError, KeyError):
        # Without the answers, only a score of zero is known to be right.
        scored = manifest.result.get("scores", ())
        return any(one["metric"] == "exact_match" and one["value"] for one in scored)


CORRECTIONS = [
    Correction(
        "exact-match-keeps-symbols",
        ("sft_score",),
        "exact match ignored signs and symbols, so 5 passed for -5",
        _scores_otherwise,
    )
]
