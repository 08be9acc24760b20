"""A run's score on bootstrap resamples of its examples. Runs with one fingerprint share draws."""

import functools
import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from makelm.metrics.aggregates import (
    OF_PREDICTIONS,
    Array,
    aggregate,
    of_totals,
    terms,
)
from makelm.metrics.metric import Metric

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
    """What was drawn: `examples`, or their groups, such as `tasks`."""


def resample(
    examples: Mapping[str, Any], score: Mapping[str, Any], metric: Metric
) -> Resampled | None:
    """None unless there are several examples, and the declared aggregate gives the stored score."""
    if not metric.aggregate or any(len(examples.get(name, ())) < 2 for name in metric.inputs):
        return None
    columns = [np.asarray(examples[name]) for name in metric.inputs]
    if not _is_close(aggregate(metric, examples, score["value"]), score["value"]):
        return None
    seed, size = zlib.crc32(score["fingerprint"].encode()), len(columns[0])
    if metric.aggregate not in OF_PREDICTIONS:
        return _resample_sums(examples, score["value"], metric, seed)
    gold, predictions = columns
    if metric.aggregate in ("pearson", "spearmanr"):
        values = [
            _correlations(gold, predictions, counts, by_rank=metric.aggregate == "spearmanr")
            for counts in _in_chunks(_counts(size, seed))
        ]
    else:
        formula, chunks = OF_PREDICTIONS[metric.aggregate], _in_chunks(draws(size, seed))
        values = [formula(gold[drawn], predictions[drawn]) for drawn in chunks]
    return Resampled(metric.scale * np.concatenate(values), size, "examples")


def _resample_sums(
    examples: Mapping[str, Any], value: float, metric: Metric, seed: int
) -> Resampled:
    sums, unit = terms(metric, examples, value), "examples"
    if metric.group and len(set(groups := examples.get(metric.group, ()))) > 1:
        unit, sums = f"{metric.group}s", _grouped(sums, np.unique(groups, return_inverse=True)[1])
    elif len(sums) > _MAX_UNITS:
        sums = _grouped(sums, np.arange(len(sums)) % _MAX_UNITS)
    totals = np.concatenate([counts @ sums for counts in _in_chunks(_counts(len(sums), seed))])
    drawn = of_totals(metric, totals)
    # A resample may hold only examples without targets.
    drawn = np.where(np.isfinite(drawn), drawn, of_totals(metric, sums.sum(0)))
    return Resampled(drawn, len(sums), unit)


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
    return np.asarray((mean(x * y) - mean_x * mean_y) / spread)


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
