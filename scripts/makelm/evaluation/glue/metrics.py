"""The GLUE metrics on the 0-100 scale. Each works along the last axis, so on many resamples too."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


def compute_metrics(
    names: Sequence[str], gold: ArrayLike, predictions: ArrayLike
) -> dict[str, float]:
    return {name: float(metric_values(name, gold, predictions)) for name in names}


def metric_values(name: str, gold: ArrayLike, predictions: ArrayLike) -> Array:
    """One value for each row of two arrays of shape (..., examples). Undefined ones are 0."""
    gold, predictions = np.asarray(gold), np.asarray(predictions)
    if gold.ndim == 0 or gold.size == 0 or gold.shape[-1:] != predictions.shape[-1:]:
        raise ValueError(f"can't score predictions {predictions.shape} against gold {gold.shape}")
    if not (np.isfinite(gold).all() and np.isfinite(predictions).all()):
        raise ValueError("can't score values that are not finite")
    return 100 * METRICS[name](*np.broadcast_arrays(gold, predictions))


def _ratio(numerator: Array, denominator: Array) -> Array:
    out = np.zeros(np.shape(numerator))
    return np.asarray(np.divide(numerator, denominator, out=out, where=denominator > 0))


def _accuracy(gold: Array, predictions: Array) -> Array:
    return np.asarray((gold == predictions).mean(-1))


def _f1(gold: Array, predictions: Array) -> Array:
    true, predicted = gold == 1, predictions == 1
    return _ratio(2 * (true & predicted).sum(-1), true.sum(-1) + predicted.sum(-1))


def _class_counts(gold: Array, predictions: Array) -> tuple[Array, Array, Array]:
    """How often each class is true, predicted, and both: each of shape (..., classes)."""
    gold, predictions = gold.astype(np.int64), predictions.astype(np.int64)
    lowest = min(gold.min(), predictions.min())
    num_classes = max(gold.max(), predictions.max()) - lowest + 1
    num_rows = gold.size // gold.shape[-1]
    offsets = (np.arange(num_rows) * num_classes - lowest).reshape(*gold.shape[:-1], 1)

    def count(cells: Array) -> Array:
        counts = np.bincount(cells.ravel(), minlength=num_rows * num_classes)
        return counts.reshape(*gold.shape[:-1], num_classes).astype(np.float64)

    true = gold + offsets
    return count(true), count(predictions + offsets), count(true[gold == predictions])


def _macro_f1(gold: Array, predictions: Array) -> Array:
    true, predicted, both = _class_counts(gold, predictions)
    seen = true + predicted
    return _ratio(_ratio(2 * both, seen).sum(-1), (seen > 0).sum(-1))


def _matthews(gold: Array, predictions: Array) -> Array:
    """Gorodkin's R_K, which for two classes is Matthews' coefficient."""
    true, predicted, both = _class_counts(gold, predictions)
    size = float(gold.shape[-1])
    covariance = both.sum(-1) * size - (true * predicted).sum(-1)
    variances = (size**2 - (true**2).sum(-1)) * (size**2 - (predicted**2).sum(-1))
    return _ratio(covariance, np.sqrt(variances))


def _centred(values: Array) -> Array:
    # Subtracting a member first makes a constant row exactly zero, which its rounded mean may not.
    shifted = values.astype(np.float64) - values[..., :1]
    return np.asarray(shifted - shifted.mean(-1, keepdims=True))


def _pearson(gold: Array, predictions: Array) -> Array:
    x, y = _centred(gold), _centred(predictions)
    spread = np.sqrt((x * x).sum(-1)) * np.sqrt((y * y).sum(-1))
    return np.asarray(np.clip(_ratio((x * y).sum(-1), spread), -1, 1))


def _ranks(values: Array) -> Array:
    """Equal values share the mean of their ranks."""
    order = values.argsort(-1)
    ordered = np.take_along_axis(values, order, -1)
    starts_run = np.ones(values.shape, dtype=bool)
    starts_run[..., 1:] = ordered[..., 1:] != ordered[..., :-1]
    starts = np.flatnonzero(starts_run)
    lengths = np.diff(starts, append=values.size)
    means = starts % values.shape[-1] + (lengths - 1) / 2
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, np.repeat(means, lengths).reshape(values.shape), -1)
    return ranks


def _spearman(gold: Array, predictions: Array) -> Array:
    return _pearson(_ranks(gold), _ranks(predictions))


METRICS: dict[str, Callable[[Array, Array], Array]] = {
    "accuracy": _accuracy,
    "f1": _f1,
    "macro_f1": _macro_f1,
    "matthews_correlation": _matthews,
    "pearson": _pearson,
    "spearmanr": _spearman,
}
