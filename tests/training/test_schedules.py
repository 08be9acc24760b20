import pytest

from makelm.config.training import Schedule
from makelm.training.optimizers import make_schedule


@pytest.mark.parametrize(
    ("step", "factor"),
    [(0, 0), (690, 0.5), (20297, 1), (20298, 0.7071), (21089, 0.5), (21649, 0.3535), (23000, 0)],
)
def test_elastic_step_decay_has_extremeberts_values(step, factor):
    rate = make_schedule(Schedule(kind="elastic_step_decay"), 1.0, 23000)
    assert rate(step) == pytest.approx(factor, abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"kind": "linear"}, [1, 2, 1.5, 1, 0.5]),
        ({"kind": "linear", "min_learning_rate": 1}, [1, 2, 1.75, 1.5, 1.25]),
        ({"kind": "cosine"}, [1, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5]),
        ({"kind": "constant"}, [1, 2, 2, 2, 2]),
        ({"kind": "step", "intervals": 2, "decay_rate": 10}, [1, 2, 2, 0.2, 0.2]),
        ({"kind": "inverse_time", "decay_rate": 0.025}, [1, 2, 1, 2 / 3, 0.5]),
    ],
)
def test_each_kind_after_its_warmup(settings, rates):
    rate = make_schedule(Schedule(warmup_fraction=0.2, **settings), 2.0, 100)
    assert [rate(step) for step in (10, 20, 40, 60, 80)] == pytest.approx(rates)


def test_a_budget_in_hours_follows_the_same_curve():
    schedule = Schedule(kind="elastic_step_decay")
    by_steps, by_hours = (
        make_schedule(schedule, 1, 1000),
        make_schedule(schedule, 1, 0.5, timed=True),
    )
    steps = (30, 500, 900, 950, 990)
    assert [by_hours(step / 2000) for step in steps] == pytest.approx(
        [by_steps(step) for step in steps]
    )
