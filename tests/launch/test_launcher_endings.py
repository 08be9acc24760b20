"""A launcher always ends: however its threads start, when one of them dies, and at SIGTERM."""

import signal

import pytest
from support.pjm import pjm  # noqa: F401
from support.profiles import in_background, scripted_run
from support.stand_in_slurm import site  # noqa: F401

from makelm.launch.schedulers.submitted import recorded

# ruff: noqa: F811

# Holds the main thread just after it has started the polling thread, as a busy machine may.
SLOW_START = """
import time
from snakemake_interface_executor_plugins.executors import remote

def late(make=remote.Throttler, **limits):
    time.sleep(1)
    return make(**limits)

remote.Throttler = late
"""
BROKEN_POLLING = """
from makelm.launch.schedulers import slurm
slurm.live = lambda ids: 1 / 0
"""
# The main thread never comes back from cancelling.
STUCK = """
import time
from makelm.launch.snakemake import executors, termination
termination._GRACE_SECONDS = 1
executors._Supervised.cancel = lambda self: time.sleep(9999)
"""
SAVES_AT_SIGTERM = """
    trap 'trap "" TERM; sleep 1; echo saved my work; touch saved; exit 75' TERM
    touch started; while :; do sleep 0.1; done
"""


def test_polling_waits_until_the_executor_is_whole(site, tmp_path):
    _, command = scripted_run(tmp_path, "slurm", "exit 0", patch=SLOW_START)
    with in_background(command, tmp_path / "log") as run:
        assert "is done" in run.finish()


def test_a_launcher_whose_polling_dies_says_so_and_leaves_its_job(site, tmp_path):
    project, command = scripted_run(tmp_path, "slurm", "exec sleep 9999", patch=BROKEN_POLLING)
    with in_background(command, tmp_path / "log") as run:
        output = run.finish(expect=1)
    assert "polling the scheduler failed, so the launcher ends: division by zero" in output
    assert "To cancel them: scancel 100" in output
    assert site.states() == ["RUNNING"]
    assert list(recorded(project.workdir)["slurm"]) == ["100"]


@pytest.mark.faults
def test_an_answer_of_pjstat_that_cannot_be_read_ends_the_launcher(pjm, tmp_path):
    (pjm.bin / "pjstat").write_text("#!/bin/sh\necho 49047001 RUN\n")
    _, command = scripted_run(tmp_path, "fugaku", "exit 0")
    with in_background(command, tmp_path / "log") as run:
        output = run.finish(expect=2)
    assert "so the launcher ends: pjstat printed '49047001 RUN'" in output
    assert "Traceback" not in output


@pytest.mark.parametrize("patch", ["", pytest.param(STUCK, marks=pytest.mark.faults, id="stuck")])
def test_sigterm_ends_a_launcher_whose_scheduler_hangs(site, tmp_path, patch):
    site.hook("squeue", "if [ -e requests ]; then touch asked; sleep 9999; fi")
    project, command = scripted_run(tmp_path, "slurm", "exec sleep 9999", patch=patch)
    with in_background(command, tmp_path / "log") as run:
        run.until((site.folder / "asked").exists)
        run.process.terminate()
        output = run.finish(expect=143)
    assert ("ending now" in output) == bool(patch)
    assert site.states() == ["RUNNING"]
    assert list(recorded(project.workdir)["slurm"]) == ["100"]


@pytest.mark.parametrize("to_group", [False, pytest.param(True, marks=pytest.mark.faults)])
def test_sigterm_lets_a_local_job_save_first(tmp_path, to_group):
    project, command = scripted_run(tmp_path, "local", SAVES_AT_SIGTERM)
    with in_background(command, tmp_path / "log") as run:
        run.until((project.workdir / "started").exists)
        (run.signal if to_group else run.process.send_signal)(signal.SIGTERM)
        output = run.finish(expect=143)
        assert (project.workdir / "saved").exists()
    assert "saved my work" in output
    assert "the same command goes on from here" in output
    assert "ending now" not in output
