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
# More examples than this are drawn in bundles, which leaves a sum's variance as it is.
_MAX_UNITS = 10_000
# Stored scores may be rounded to four decimals, and losses are summed in single precision.
_TOLERANCE = 1e-4
_ROUNDING = 1e-12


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
    """None unless there are several examples and they give the stored score, since only then is
    the formula known."""
    metric, seed = score["metric"], zlib.crc32(score["fingerprint"].encode())
    if len(next(iter(examples.values()), ())) < 2:
        return None
    if not ({"label", "prediction"} <= examples.keys() and metric in METRICS):
        return _resample_sums(examples, score, seed)
    gold, predictions = np.asarray(examples["label"]), np.asarray(examples["prediction"])
    if not _is_close(float(metric_values(metric, gold, predictions)), score["value"]):
        return None
    if metric in ("pearson", "spearmanr"):
        values = [
            _correlations(gold, predictions, counts, by_rank=metric == "spearmanr")
            for counts in _in_chunks(_counts(len(gold), seed))
        ]
    else:
        chunks = _in_chunks(draws(len(gold), seed))
        values = [metric_values(metric, gold[drawn], predictions[drawn]) for drawn in chunks]
    return Resampled(np.concatenate(values), len(gold), "examples")


def _resample_sums(
    examples: Mapping[str, Any], score: Mapping[str, Any], seed: int
) -> Resampled | None:
    sums, unit = _as_sums(examples, score), "examples"
    if sums is None:
        return None
    if len(set(examples.get("task", ()))) > 1:
        unit, sums = "tasks", _grouped(sums, np.unique(examples["task"], return_inverse=True)[1])
    elif len(sums) > _MAX_UNITS:
        sums = _grouped(sums, np.arange(len(sums)) % _MAX_UNITS)
    totals = np.concatenate(
        [[sums.sum(0)], *(counts @ sums for counts in _in_chunks(_counts(len(sums), seed)))]
    )
    with np.errstate(all="ignore"):
        ratios = totals[:, 0] / totals[:, 1]
        ratios = np.exp(ratios) if score["metric"] == "perplexity" else ratios
    whole = ratios[0]
    for scale in (1, 100):
        if _is_close(whole * scale, score["value"]):
            # A resample may hold only examples without targets.
            drawn = np.where(np.isfinite(ratios[1:]), ratios[1:], whole)
            return Resampled(scale * drawn, len(sums), unit)
    return None


def _as_sums(examples: Mapping[str, Any], score: Mapping[str, Any]) -> Array | None:
    """For each example, what it adds to the score's numerator and to its denominator."""
    metric = score["metric"]
    if metric in ("loss", "perplexity") and {"loss", "targets"} <= examples.keys():
        return np.array([examples["loss"], examples["targets"]], dtype=np.float64).T
    if metric == "bits_per_byte" and "loss" in examples and score["value"]:
        # Each document's bytes aren't kept. Both arms have the same ones, so counting all
        # documents as equally long changes nothing for equal arms, and widens other intervals.
        losses = np.asarray(examples["loss"], dtype=np.float64)
        return np.stack([losses, np.full(len(losses), losses.mean() / score["value"])], axis=1)
    if metric in examples:
        values = np.asarray(examples[metric], dtype=np.float64)
        return np.stack([values, np.ones(len(values))], axis=1)
    return None


def _grouped(sums: Array, groups: Array) -> Array:
    return np.stack([np.bincount(groups, column) for column in sums.T], axis=1)


def _correlations(gold: Array, predictions: Array, counts: Array, *, by_rank: bool) -> Array:
    """With each example weighted by how often it was drawn, so that no resample is sorted."""
    size = len(gold)
    x, y = (
        _centred_ranks(values, counts) if by_rank else (values - np.median(values))[None]
        for values in (gold, predictions)
    )

    def mean(values: Array) -> Array:
        return np.asarray(np.einsum("...i,...i->...", counts, values) / size)

    mean_x, mean_y, square_x, square_y = mean(x), mean(y), mean(x * x), mean(y * y)
    variance_x, variance_y = square_x - mean_x**2, square_y - mean_y**2
    varies = (variance_x > _ROUNDING * square_x) & (variance_y > _ROUNDING * square_y)
    spread = np.sqrt(np.where(varies, variance_x * variance_y, np.inf))
    return np.asarray(100 * (mean(x * y) - mean_x * mean_y) / spread)


def _centred_ranks(values: Array, counts: Array) -> Array:
    """In each resample. Equal values share the mean of their ranks."""
    _, levels, sizes = np.unique(values, return_inverse=True, return_counts=True)
    ends = np.cumsum(sizes) - 1
    up_to = counts.take(np.argsort(values), axis=1).cumsum(1, dtype=np.float64).take(ends, axis=1)
    ranks = up_to - len(values)
    ranks[:, 1:] += up_to[:, :-1]
    return np.asarray(ranks.take(levels, axis=1))


def _is_close(value: float, stored: float) -> bool:
    return math.isclose(value, stored, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)


def _in_chunks(rows: Array) -> list[Array]:
    length = max(1, _VALUES_AT_ONCE // rows.shape[1])
    return [rows[start : start + length] for start in range(0, len(rows), length)]


@functools.lru_cache(2)
def draws(units: int, seed: int) -> Array:
    return np.random.default_rng(seed).integers(units, size=(NUM_RESAMPLES, units), dtype=np.int32)


@functools.lru_cache(2)
def _counts(units: int, seed: int) -> Array:
    """How often each resample holds each unit."""
    kind = np.float64 if units * NUM_RESAMPLES <= _VALUES_AT_ONCE else np.uint8
    rows = [np.bincount(drawn, minlength=units).astype(kind) for drawn in draws(units, seed)]
    return np.stack(rows)
