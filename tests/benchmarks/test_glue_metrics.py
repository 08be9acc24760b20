"""The metrics equal those of scikit-learn and SciPy, which the GLUE leaderboard's follow."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from makelm.metrics.aggregates import compute_metrics, metric_values

CASES = [
    ("accuracy", 3, metrics.accuracy_score),
    ("f1", 2, metrics.f1_score),
    ("macro_f1", 30, lambda gold, guess: metrics.f1_score(gold, guess, average="macro")),
    ("matthews_correlation", 2, metrics.matthews_corrcoef),
    ("matthews_correlation", 3, metrics.matthews_corrcoef),
    ("pearson", 50, lambda gold, guess: stats.pearsonr(gold, guess).statistic),
    ("spearmanr", 6, lambda gold, guess: stats.spearmanr(gold, guess).statistic),
]


@pytest.mark.parametrize(("name", "num_values", "reference"), CASES)
def test_a_metric_equals_its_reference_alone_and_on_many_rows(name, num_values, reference):
    random = np.random.default_rng(0)
    gold, noise = random.integers(num_values, size=(2, 8, 40))
    guesses = np.where(random.random(gold.shape) < 0.5, gold, noise)
    expected = [100 * reference(*pair) for pair in zip(gold, guesses, strict=True)]
    assert metric_values(name, gold, guesses) == pytest.approx(expected, abs=1e-9)
    alone = compute_metrics([name], gold[0].tolist(), guesses[0].tolist())
    assert alone == {name: pytest.approx(expected[0], abs=1e-9)}


def test_matthews_holds_at_the_size_of_the_largest_task():
    gold = np.arange(400_000) % 2
    assert metric_values("matthews_correlation", gold, 1 - gold) == pytest.approx(-100)


def test_constant_predictions_score_zero():
    scores = compute_metrics(["f1", "matthews_correlation"], [0, 1, 1], [0, 0, 0])
    scores |= compute_metrics(["pearson", "spearmanr"], [0.0, 1.0, 4.0], [0.1, 0.1, 0.1])
    assert list(scores.values()) == [0.0] * 4


@pytest.mark.parametrize("predictions", [[1.0], [1.0, float("nan")], []])
def test_unusable_predictions_get_no_score(predictions):
    with pytest.raises(ValueError, match="can't score"):
        compute_metrics(["spearmanr"], [0.0, 1.0], predictions)
