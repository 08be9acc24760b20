import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score, matthews_corrcoef
from support.simulated_studies import WORLDS, simulate

from makelm.metrics.metric import Metric
from makelm.planning.specs import BenchmarkSpec
from makelm.results import resampling
from makelm.results.intervals import Sample, difference, holm, mean_of
from makelm.results.resampling import resample
from makelm.results.wording import format_number, format_p

ARM, BASE = [71.0, 73.5, 72.2, 70.9], [70.1, 71.0, 71.9, 69.0]


def sample(values, **more):
    return Sample(dict(enumerate(values)), **more)


def drawn(examples, metric, value, fingerprint="f"):
    spec = BenchmarkSpec.built_in(
        {"rougeL": "ni", "loss": "lm", "perplexity": "lm"}.get(metric, "glue")
    )
    declared = Metric("m", higher_is_better=True) if metric == "m" else spec.metric(metric)
    return resample(examples, {"value": value, "fingerprint": fingerprint}, declared)


def test_a_mean_has_students_interval():
    low, high = stats.ttest_1samp(ARM, 0).confidence_interval()
    assert mean_of(ARM).margin() == pytest.approx((high - low) / 2)
    assert mean_of([3.0]).margin() is None


def test_without_examples_a_difference_is_the_paired_t_test():
    estimate, expected = (
        difference(sample(ARM), sample(BASE), paired=True),
        stats.ttest_rel(ARM, BASE),
    )
    assert estimate.p_value() == pytest.approx(expected.pvalue)
    assert estimate.value - estimate.margin() == pytest.approx(expected.confidence_interval().low)


def test_unpaired_seeds_are_judged_no_more_kindly_than_by_welch():
    estimate = difference(sample(ARM), sample(BASE[:3]), paired=False)
    assert 1 > estimate.p_value() >= stats.ttest_ind(ARM, BASE[:3], equal_var=False).pvalue


def test_examples_widen_the_interval_only_where_the_arms_disagree_on_them():
    shared = np.random.default_rng(0).normal(0, 5, 500)
    own = np.random.default_rng(1).normal(0, 2, 500)

    def margin(noise):
        arm = sample(ARM, resampled={0: shared + noise}, units=400)
        return difference(arm, sample(BASE, resampled={0: shared}, units=400), paired=True).margin()

    alone = difference(sample(ARM), sample(BASE), paired=True).margin()
    assert margin(0) == pytest.approx(alone)
    assert margin(own) == pytest.approx(np.hypot(alone, 1.966 * own.std(ddof=1)), rel=0.002)


def test_a_gap_that_never_varies_has_no_p_value_even_through_rounding():
    estimate = difference(sample([value + 0.1 for value in BASE]), sample(BASE), paired=True)
    assert (estimate.margin(), estimate.p_value()) == (None, None)
    assert estimate.value == pytest.approx(0.1)


def test_a_huge_gap_has_a_p_value_above_zero():
    estimate = difference(sample([value + 1e9 for value in ARM]), sample(BASE), paired=True)
    assert 0 < estimate.p_value() < 1e-9
    assert format_p(estimate.p_value()) == "<0.001"


def test_holm():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert holm([0.6, 0.9]) == [1, 1]


def test_rounding_hides_neither_a_small_difference_nor_the_side_of_the_line():
    assert format_number(-0.001, 2, signed=True, nonzero=True) == "-1e-03"
    assert format_number(-0.001, 2) == "0.00"
    assert format_p(0.0496) == "0.0496"


@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        ("accuracy", lambda gold, guess: np.mean(gold == guess)),
        ("f1", f1_score),
        ("matthews_correlation", matthews_corrcoef),
        ("pearson", lambda gold, guess: stats.pearsonr(gold, guess).statistic),
        ("spearmanr", lambda gold, guess: stats.spearmanr(gold, guess).statistic),
    ],
)
def test_resampled_scores_equal_the_references_on_the_same_draws(metric, reference):
    random = np.random.default_rng(0)
    if metric in ("pearson", "spearmanr"):
        gold = random.integers(0, 6, 80) / 2
        guess = (gold + random.normal(0, 1, 80)).round(1)
    else:
        gold, guess = random.integers(0, 2, (2, 80))
    examples = {"label": gold.tolist(), "prediction": guess.tolist()}
    found = drawn(examples, metric, 100 * reference(gold, guess), fingerprint="")
    expected = [100 * reference(gold[rows], guess[rows]) for rows in resampling.draws(80, 0)[:10]]
    assert found.values[:10] == pytest.approx(expected)


@pytest.mark.parametrize("metric", ["pearson", "spearmanr"])
def test_resamples_without_variance_score_zero(metric):
    assert not drawn({"label": [0.5, 1, 4], "prediction": [0.1] * 3}, metric, 0).values.any()
    two = drawn({"label": [0.3, 1.1], "prediction": [0.1, 0.7]}, metric, 100)
    assert set(two.values.round(6)) == {0, 100}


def test_instances_of_a_task_are_drawn_together():
    examples = {"task": ["a"] * 30 + ["b"] * 10, "rougeL": [0.0] * 30 + [100.0] * 10}
    found = drawn(examples, "rougeL", 25)
    assert (found.unit, found.units, set(found.values)) == ("tasks", 2, {0, 25, 100})


def test_losses_are_weighted_by_their_targets():
    examples = {"loss": [1.0, 9.0], "targets": [1, 3]}
    assert set(drawn(examples, "loss", 2.5).values) == {1, 2.5, 3}
    assert set(drawn(examples, "perplexity", np.exp(2.5)).values) == set(np.exp([1, 2.5, 3]))


def test_many_examples_are_drawn_in_bundles_with_the_same_variance(monkeypatch):
    monkeypatch.setattr(resampling, "_MAX_UNITS", 1000)
    values = np.random.default_rng(0).normal(0, 1, 4500)
    found = drawn({"m": values}, "m", values.mean())
    assert found.units == 1000
    assert found.values.std() == pytest.approx(4500**-0.5, rel=0.1)


def test_examples_that_do_not_give_the_score_are_not_resampled():
    assert drawn({"m": [1.0, 2.0]}, "m", 1.7) is None
    assert drawn({"label": [0, 1], "prediction": [0, 0]}, "accuracy", 90) is None
    assert drawn({"loss": [4.0], "targets": [2]}, "loss", 2) is None


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("world", WORLDS)
def test_intervals_cover_the_truth_and_equal_arms_are_rarely_called_different(world, seeds):
    covered, called = simulate(world, seeds, gap=0)
    assert covered >= 0.93
    assert called <= 0.06


def test_a_gap_of_three_deviations_is_found_with_five_seeds():
    covered, called = simulate("pretraining", 5, gap=3)
    assert covered >= 0.93
    assert called >= 0.85
