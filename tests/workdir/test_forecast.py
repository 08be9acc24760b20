"""The time that a launch has left."""

from makelm.workdir.forecast import Clock, Forecast, JobForecast, StepForecast
from makelm.workdir.status import StepStatus


def job(key, seconds, *parents):
    step = StepForecast("pretrain", key, seconds, from_scratch=True)
    return JobForecast("pretrain_model", list(parents), 0.5, 0.0, [step])


def time_left(jobs, **progress):
    steps = {
        key: StepStatus("pretrain", key, key, "running" if own else "queued", progress=own)
        for key in jobs
        for own in [progress.get(key, {})]
    }
    return Clock(None, Forecast(jobs, is_cluster=False)).time_left(steps)


def test_it_is_the_longest_chain_or_the_work_spread_over_the_slots():
    assert time_left({"a": job("a", 100), "b": job("b", 50, "a"), "c": job("c", 20)}).seconds == 150
    assert time_left({key: job(key, 100) for key in "abcd"}).seconds == 200


def test_a_running_step_corrects_the_estimates_of_its_kind():
    jobs = {"a": job("a", 995), "b": job("b", 1000, "a")}
    assert time_left(jobs, a={"seconds": 995, "seconds_left": 2000}).seconds == 2000 + 3000


def test_what_has_no_estimate_is_said_to_be_missing():
    left = time_left({"a": job("a", None), "b": job("b", 600, "a")})
    assert str(left) == "about 10.0 min left, not counting 1 step"
