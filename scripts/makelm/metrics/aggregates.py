"""From per-example columns to a score. Formulas work along the last axis, so on resamples too."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from makelm.metrics.metric import Metric

Array = NDArray[Any]


def aggregate(metric: Metric, examples: Mapping[str, Any], stored: float = 0.0) -> float:
    """`stored` is the score, which only a `proportional` metric needs."""
    if metric.aggregate in OF_PREDICTIONS:
        gold, predictions = (np.asarray(examples[name]) for name in metric.inputs)
        return metric.scale * float(OF_PREDICTIONS[metric.aggregate](gold, predictions))
    return float(of_totals(metric, terms(metric, examples, stored).sum(0)))


def terms(metric: Metric, examples: Mapping[str, Any], stored: float) -> Array:
    """(examples, 2): what each adds to the score's numerator and to its denominator."""
    top, *others = (np.asarray(examples[name], dtype=np.float64) for name in metric.inputs)
    each = top.mean() / stored if metric.aggregate == "proportional" and stored else 1.0
    both = np.stack([top, others[0] if others else np.full(len(top), each)], axis=1)
    return np.asarray(both * _weights(metric, examples, len(top))[:, None])


def chance_level(metric: Metric, examples: Mapping[str, Any]) -> dict[str, float]:
    """For `make_scores`: the mean and the standard deviation of a guesser's score."""
    if not metric.chance or metric.chance not in examples:
        return {}
    odds = np.asarray(examples[metric.chance], dtype=np.float64)
    weights = _weights(metric, examples, len(odds))
    shares = metric.scale * weights / weights.sum()
    deviation = np.sqrt((shares**2 * odds * (1 - odds)).sum())
    return {"chance": float((shares * odds).sum()), "chance_deviation": float(deviation)}


def _weights(metric: Metric, examples: Mapping[str, Any], size: int) -> Array:
    return np.asarray(examples.get(metric.weight or "", np.ones(size)), dtype=np.float64)


def of_totals(metric: Metric, totals: Array) -> Array:
    with np.errstate(all="ignore"):
        ratios = totals[..., 0] / totals[..., 1]
        values = np.exp(ratios) if metric.aggregate == "exp_ratio" else ratios
    return np.asarray(metric.scale * values)


def compute_metrics(
    names: Sequence[str], gold: ArrayLike, predictions: ArrayLike
) -> dict[str, float]:
    """On the scale of 0 to 100."""
    return {name: float(metric_values(name, gold, predictions)) for name in names}


def metric_values(name: str, gold: ArrayLike, predictions: ArrayLike) -> Array:
    """One value for each row of two arrays of shape (..., examples). Undefined ones are 0."""
    gold, predictions = np.asarray(gold), np.asarray(predictions)
    if gold.ndim == 0 or gold.size == 0 or gold.shape[-1:] != predictions.shape[-1:]:
        raise ValueError(f"can't score predictions {predictions.shape} against gold {gold.shape}")
    if not (np.isfinite(gold).all() and np.isfinite(predictions).all()):
        raise ValueError("can't score values that are not finite")
    return 100 * OF_PREDICTIONS[name](*np.broadcast_arrays(gold, predictions))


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


def _label_counts(gold: Array, predictions: Array) -> tuple[Array, Array]:
    """From (..., examples, labels), the numerator and the denominator of each label's F1."""
    return 2 * np.logical_and(gold, predictions).sum(-2), gold.sum(-2) + predictions.sum(-2)


def _micro_f1(gold: Array, predictions: Array) -> Array:
    both, seen = _label_counts(gold, predictions)
    return _ratio(both.sum(-1), seen.sum(-1))


def _label_macro_f1(gold: Array, predictions: Array) -> Array:
    """As in scikit-learn, a label that is never true and never predicted counts as 0."""
    return np.asarray(_ratio(*_label_counts(gold, predictions)).mean(-1))


def _subset_accuracy(gold: Array, predictions: Array) -> Array:
    return np.asarray((gold == predictions).all(-1).mean(-1))


def _centred(values: Array) -> Array:
    # Subtracting a member first makes a constant row exactly zero, which its rounded mean may not.
    shifted = values.astype(np.float64) - values[..., :1]
    return np.asarray(shifted - shifted.mean(-1, keepdims=True))


def _pearson(gold: Array, predictions: Array) -> Array:
    x, y = _centred(gold), _centred(predictions)
    spread = np.sqrt((x * x).sum(-1)) * np.sqrt((y * y).sum(-1))
    return np.asarray(np.clip(_ratio((x * y).sum(-1), spread), -1, 1))


def _spearman(gold: Array, predictions: Array) -> Array:
    from scipy.stats import rankdata

    return _pearson(rankdata(gold, axis=-1), rankdata(predictions, axis=-1))


OF_PREDICTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "accuracy": _accuracy,
    "f1": _f1,
    "macro_f1": _macro_f1,
    "matthews_correlation": _matthews,
    "pearson": _pearson,
    "spearmanr": _spearman,
    "micro_f1": _micro_f1,
    "label_macro_f1": _label_macro_f1,
    "subset_accuracy": _subset_accuracy,
}
