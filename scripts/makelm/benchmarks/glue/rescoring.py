"""Gives a stored run other metrics, from the predictions that it kept."""

from itertools import groupby
from typing import Any

import numpy as np

from makelm.files import read_lines
from makelm.metrics.aggregates import compute_metrics
from makelm.store.context import StepContext


def rescore(context: StepContext, result: dict[str, Any]) -> dict[str, Any]:
    scores = []
    for split, earlier in groupby(result["scores"], lambda score: score["split"]):
        lines = list(read_lines(context.folder / f"examples-{split}.jsonl"))
        gold, predictions = ([line[name] for line in lines] for name in ("label", "prediction"))
        values = compute_metrics(context.settings["metrics"], np.array(gold), predictions)
        shared = next(earlier)
        scores += [shared | {"metric": name, "value": float(v)} for name, v in values.items()]
    return result | {"scores": scores}
