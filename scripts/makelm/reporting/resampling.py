"""A run's score on bootstrap resamples of its examples. Runs with one fingerprint share draws."""

import functools
import json
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from makelm.evaluation.glue.metrics import METRICS, Array, metric_values

NUM_RESAMPLES = 500
_VALUES_AT_ONCE = 2_000_000
# Stored scores may be rounded to four decimals, and losses are summed in single precision.
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Resampled:
    values: Array
    units: int
    unit: str
    """What was drawn: `examples` or `tasks`."""


def read_examples(folder: Path, split: str) -> dict[str, list[Any]]:
    """By column. Empty where the step kept no such file."""
    try:
        lines = (folder / f"examples-{split}.jsonl").read_bytes().splitlines()
    except FileNotFoundError:
        return {}
    rows = json.loads(b"[" + b",".join(lines) + b"]")
    return {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}


def resample(examples: Mapping[str, Any], score: Mapping[str, Any]) -> Resampled | None:
    """None unless the examples give the stored score, since only then is the formula known."""
    metric, seed = score["metric"], zlib.crc32(score["fingerprint"].encode())
    if {"label", "prediction"} <= examples.keys() and metric in METRICS and metric != "accuracy":
        gold, predictions = np.asarray(examples["label"]), np.asarray(examples["prediction"])
        chunks = _in_chunks(_draws(len(gold), seed))
        values = [metric_values(metric, gold[drawn], predictions[drawn]) for drawn in chunks]
        return Resampled(np.concatenate(values), len(gold), "examples")
    sums = _as_sums(examples, metric)
    if sums is None:
        return None
    unit = "examples"
    if len(set(examples.get("task", ()))) > 1:
        unit, groups = "tasks", np.unique(examples["task"], return_inverse=True)[1]
        sums = np.stack([np.bincount(groups, column) for column in sums.T], axis=1)
    totals = np.concatenate(
        [[sums.sum(0)], *(counts @ sums for counts in _in_chunks(_counts(len(sums), seed)))]
    )
    with np.errstate(all="ignore"):
        ratios = totals[:, 0] / totals[:, 1]
        ratios = np.exp(ratios) if metric == "perplexity" else ratios
    whole = ratios[0]
    for scale in (1, 100):
        if math.isclose(whole * scale, score["value"], rel_tol=_TOLERANCE, abs_tol=_TOLERANCE):
            # A resample may hold only examples without targets.
            drawn = np.where(np.isfinite(ratios[1:]), ratios[1:], whole)
            return Resampled(scale * drawn, len(sums), unit)
    return None


def _as_sums(examples: Mapping[str, Any], metric: str) -> Array | None:
    """For each example, what it adds to the score's numerator and to its denominator."""
    if metric in ("loss", "perplexity") and {"loss", "targets"} <= examples.keys():
        return np.array([examples["loss"], examples["targets"]], dtype=np.float64).T
    if metric in examples:
        values = np.asarray(examples[metric], dtype=np.float64)
    elif metric == "accuracy" and {"label", "prediction"} <= examples.keys():
        values = 100.0 * np.equal(examples["label"], examples["prediction"])
    else:
        return None
    return np.stack([values, np.ones(len(values))], axis=1)


def _in_chunks(rows: Array) -> list[Array]:
    length = max(1, _VALUES_AT_ONCE // rows.shape[1])
    return [rows[start : start + length] for start in range(0, len(rows), length)]


@functools.lru_cache(2)
def _draws(units: int, seed: int) -> Array:
    return np.random.default_rng(seed).integers(units, size=(NUM_RESAMPLES, units), dtype=np.int32)


@functools.lru_cache(2)
def _counts(units: int, seed: int) -> Array:
    """How often each resample holds each unit."""
    kind = np.float64 if units * NUM_RESAMPLES <= _VALUES_AT_ONCE else np.uint8
    rows = [np.bincount(drawn, minlength=units).astype(kind) for drawn in _draws(units, seed)]
    return np.stack(rows)
