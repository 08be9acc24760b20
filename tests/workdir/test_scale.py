"""Planning grows with the trials and no faster, up to a limit that is refused at once."""

import cProfile

import pytest
from support.studies import tiny_glue

from makelm.errors import UserError
from makelm.launch.jobs import Capacity, make_jobs
from makelm.launch.profile import read_profile
from makelm.planning.builder import Builder
from makelm.workdir.estimate import estimate_cost


def rates(count):
    return {"learning_rate": [index / 1e6 for index in range(1, count + 1)]}


SHAPES = {
    "grid": lambda count: {"glue": tiny_glue(grid=rates(count))},
    "matrix": lambda count: {"glue": tiny_glue(matrix=rates(count))},
    "seeds": lambda count: {"glue": tiny_glue(seeds=list(range(count)))},
    "entries": lambda count: {f"glue{n}": tiny_glue(steps=n + 1) for n in range(count)},
}


def calls_to_plan(project, finetune):
    """Counted, not timed."""
    project.study["finetune"] = finetune
    project.study["evaluate"] = {"overlap": {"benchmark": "contamination"}}
    profile = read_profile(None)
    with cProfile.Profile() as calls:
        plan = project.plan()
        plan.reasons(), estimate_cost(plan, profile), make_jobs(plan, profile, Capacity(2))
    return sum(entry.callcount for entry in calls.getstats())


@pytest.mark.parametrize("shape", SHAPES)
def test_each_further_trial_costs_the_same(project, shape):
    calls_to_plan(project, SHAPES[shape](2))
    one, two, four = (calls_to_plan(project, SHAPES[shape](n)) for n in (20, 40, 80))
    assert four - two < 2.03 * (two - one)


def test_too_many_trials_are_refused_before_any_is_expanded(project, monkeypatch):
    monkeypatch.delattr(Builder, "add")
    project.study["pretrain"]["bert"]["seeds"] = list(range(50))
    project.study["finetune"]["glue"] |= {"grid": rates(40), "seeds": list(range(30))}
    project.study["finetune"]["glue"]["tasks"] = ["sst2", "mrpc"]
    message = "finetune.glue: the study has 120,050 trials, 120,000 of them here, and the limit is"
    with pytest.raises(UserError, match=f"{message} 100,000"):
        project.plan()
