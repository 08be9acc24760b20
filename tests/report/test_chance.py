"""Chance levels, the mark for a score near one, and the centred average, on made-up runs."""

import numpy as np
import pytest

from makelm.metrics.aggregates import aggregate, chance_level
from makelm.metrics.metric import Metric
from makelm.metrics.scores import make_scores
from makelm.planning.runs import Run, Table
from makelm.planning.specs import Average, EntrySpec
from makelm.planning.steps import Stored
from makelm.results.runs import Outcome
from makelm.results.tables import build_table

RIGHT = Metric("right", higher_is_better=True, scale=100, chance="odds", weight="weight")
SPEC = EntrySpec(metrics=(RIGHT,), average=Average("centred", "", centred=("right",)))


def table_of(monkeypatch, *runs, planned=(("test", "right"),)):
    """Each run is a task, its number of choices, and how many of its 100 examples are right."""
    monkeypatch.setattr("makelm.results.tables.spec_of_table", lambda _: SPEC)
    outcomes = []
    for index, (task, choices, right) in enumerate(runs):
        seed = [one[0] for one in runs[:index]].count(task)
        run = Run(Stored("evaluate", str(index)), "e", "m", task, planned, {}, {}, {"seed": seed})
        level = chance_level(RIGHT, {"odds": [1 / choices] * 100})
        outcomes.append(outcome := Outcome(run, None, "ok", True))
        vars(outcome)["scores"] = make_scores(
            "test", {"right": right}, 100, task, task=task, **level
        )
    return build_table(Table("e", "evaluate", "made-up"), outcomes)


def test_the_chance_level_is_that_of_simulated_guessers():
    rng = np.random.default_rng(0)
    examples = {"odds": 1 / rng.integers(2, 6, 50), "weight": rng.integers(1, 9, 50)}
    guesses = rng.random((4000, 50)) < examples["odds"]
    scores = [aggregate(RIGHT, examples | {"right": right}) for right in guesses]
    expected = {"chance": np.mean(scores), "chance_deviation": np.std(scores)}
    assert chance_level(RIGHT, examples) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize(
    ("seeds", "is_marked"),
    [([59], True), ([61], False), ([41], True), ([39], False), ([64, 65, 66], False),
     ([55, 65, 75], True)],
)  # fmt: skip
def test_a_score_within_a_guessers_luck_and_the_seeds_spread_is_marked(
    monkeypatch, seeds, is_marked
):
    (cell,) = table_of(monkeypatch, *(("two", 2, right) for right in seeds)).cells
    assert ("at chance" in cell.text) == is_marked


@pytest.mark.parametrize("planned", [(("test", "right"),), ()])
def test_the_average_is_centred_on_each_tasks_chance(monkeypatch, planned):
    built = table_of(monkeypatch, ("two", 2, 75), ("four", 4, 40), planned=planned)
    assert built.cells[-1].estimate.value == pytest.approx((50 + 20) / 2)
    assert list(built.reference_rows["chance"].values()) == pytest.approx([50, 25, 0])
