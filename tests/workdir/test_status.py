"""`makelm status` through a launch's life."""

import json
from collections import Counter
from unittest import mock

from support.launches import freeze

from makelm.launch.launch import workdir_lock
from makelm.launch.worker import Worker
from makelm.training.progress import Progress


def states(makelm):
    return Counter(step["state"] for step in json.loads(makelm("status", "--json"))["steps"])


def test_a_finished_study_is_done(makelm):
    assert states(makelm) == {"done": 8}
    assert "no run is going" in makelm("status")


def test_running_queued_failed_and_stopped(project, makelm):
    project.study["pretrain"]["bert"]["steps"] = 7
    seen, show = [], Progress.show

    def look_and_fail(*arguments):
        show(*arguments)
        seen.extend([makelm("status"), states(makelm)])
        raise RuntimeError("the card fell out")

    with workdir_lock(project.workdir):
        launch, jobs = freeze(project)
        assert states(makelm) == {"done": 3, "queued": 5}
        with mock.patch.object(Progress, "show", look_and_fail):
            assert Worker(launch, jobs[0]).run_alone() == 1
    assert "a run is going (process" in seen[0]
    assert "running: bert (pretrain_seed=0): step 1/7, loss 4." in seen[0] and " s left" in seen[0]
    assert seen[1] == {"done": 3, "running": 1, "queued": 4}

    folder = project.workdir / "store" / "pretrain" / jobs[0].steps[0].key
    text = makelm("status")
    assert "failed: bert (pretrain_seed=0): RuntimeError: the card fell out" in text
    assert f"log: {folder / 'log.txt'}" in text
    assert states(makelm) == {"done": 3, "failed": 1, "not started": 4}
    with workdir_lock(project.workdir):
        freeze(project)
        assert states(makelm) == {"done": 3, "queued": 5}
    (folder / "failure.txt").unlink()  # A kill leaves none.
    assert "stopped: bert (pretrain_seed=0): step 1/7" in makelm("status")


def test_a_study_that_never_ran_shows_what_it_shares(project, makelm):
    project.config = project.folder / "second.yaml"
    project.study["finetune"]["glue"]["seeds"] = [0, 1]
    assert "finetune: 2 done, 2 not started" in makelm("status", project.save())
