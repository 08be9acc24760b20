"""Idle threads sleep while other programs need the cores."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from makelm.launch import worker as busy_cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is libgomp's behaviour")
# A thread that doesn't spin sleeps at each barrier, which counts as a voluntary switch.
COUNT_SLEEPS = """
import os, resource, time, torch
from makelm.launch.worker import stop_spinning

def count(values=torch.ones(2**17)):
    time.sleep(0.5)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(300):
        values.mul_(1)
        sum(range(3000))
    sleeps = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before
    print(sleeps, len(os.listdir("/proc/self/task")))

count()
wake = stop_spinning(len(os.sched_getaffinity(0)))
count()
wake()
count()
"""


def test_a_spare_team_makes_idle_threads_sleep_and_can_be_ended():
    variables = os.environ | {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"}
    done = subprocess.run(
        [sys.executable, "-c", COUNT_SLEEPS], env=variables, capture_output=True, text=True
    )
    before, during, after = (list(map(int, line.split())) for line in done.stdout.splitlines())
    assert during[0] >= 250
    assert before[1] == after[1] < during[1]


@pytest.mark.parametrize(("threads", "expected"), [(4, "..S.W"), (3, "...SW"), (2, ".....")])
def test_they_sleep_only_while_the_cores_are_too_few(monkeypatch, threads, expected):
    others, clock, events = [0, 0.2, 1, 2, 0], [0.0, 0.0], []

    def sleep(seconds):
        if not others:
            raise InterruptedError
        clock[0] += seconds
        clock[1] += seconds * others.pop(0)
        events.append(".")

    def stop_spinning(_):
        events[-1] = "S"
        return lambda: events.__setitem__(-1, "W")

    monkeypatch.setattr(busy_cores, "time", mock.Mock(sleep=sleep, monotonic=lambda: clock[0]))
    monkeypatch.setattr(busy_cores, "_seconds_of_others", lambda _: clock[1])
    monkeypatch.setattr(busy_cores, "stop_spinning", stop_spinning)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    with pytest.raises(InterruptedError):
        busy_cores._follow_load(threads)
    assert "".join(events) == expected
