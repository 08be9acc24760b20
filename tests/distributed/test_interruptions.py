"""Time limits and faults during training lose no saved work, and change no result."""

import errno
import os
import time
from unittest import mock

import pytest
from support.engine_studies import assert_agree
from support.troubles import STEPS, checkpoints, unbroken_case

from makelm.store.time_limits import LIMITS, PAUSED


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return unbroken_case(tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def case(unbroken, tmp_path):
    return unbroken.copy(tmp_path)


def saved_steps(case):
    return [int(path.stem.partition("-")[2]) for path in checkpoints(case)]


def finish(case, unbroken, updates):
    case.run_here()
    assert (case.workdir / "updates.txt").read_text() == str(updates)
    assert case.manifest.outputs == unbroken.manifest.outputs
    assert case.losses() == unbroken.losses()


def test_every_job_saves_before_its_deadline_and_the_last_one_finishes(case, unbroken):
    # Never past the deadline, and never with time for another update.
    with mock.patch.object(LIMITS, "job_seconds_left", lambda: 1.0):
        for step in range(1, STEPS + 1):
            assert case.work_here() == PAUSED
            assert saved_steps(case)[-1] == step
        assert case.work_here() == 0
    assert case.manifest.outputs == unbroken.manifest.outputs


def test_the_deadline_comes_from_the_environment(case, unbroken, monkeypatch):
    monkeypatch.setenv("MAKELM_DEADLINE", str(time.time() - 1))
    assert case.work_here() == PAUSED
    assert not case.folder.exists()
    monkeypatch.setenv("MAKELM_DEADLINE", "soon")
    assert case.work_here() == 1
    assert "Unix seconds" in case.failure()
    monkeypatch.setenv("MAKELM_DEADLINE", str(time.time() + 86400))
    assert case.work_here() == 0


def test_a_timeout_counts_all_jobs_and_saves_before_it_fails(case, unbroken, monkeypatch):
    case.resources["timeout"] = "10h"
    six_hours_pass = "from makelm.store.time_limits import LIMITS; LIMITS._origin -= 6 * 3600"
    monkeypatch.setenv("TROUBLE", f"{six_hours_pass}; 1 / 0")
    assert case.work_here() == 1
    assert "ZeroDivisionError" in case.failure()
    monkeypatch.setenv("TROUBLE", six_hours_pass)
    for _ in range(2):
        assert case.work_here() == 1
        assert "used up its timeout of 10h" in case.failure()
        assert saved_steps(case) == [4, 6]
    case.resources["timeout"] = "13h"
    finish(case, unbroken, updates=2)


def test_sigterm_to_one_of_two_ranks_pauses_both_and_one_process_goes_on(case, unbroken):
    case.resources["ranks_per_node"] = 2
    line = "os.environ['RANK'] == '1' and os.kill(os.getpid(), signal.SIGTERM)"
    done = case.work(TROUBLE=line)
    assert done.returncode == PAUSED, done.stderr
    assert "saved a checkpoint at step 6" in done.stderr
    assert not case.launch.failures()
    del case.resources["ranks_per_node"]
    assert_agree(case.run_here(), unbroken)
    assert (case.workdir / "updates.txt").read_text() == "2"


def cut(content):
    return content[: len(content) // 2]


def with_a_hole(content):
    start = len(content) // 2
    return content[:start] + bytes(4096) + content[start + 4096 :]


@pytest.mark.parametrize("damage", [cut, with_a_hole, lambda content: b"", lambda c: c[:-1]])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(case, unbroken, damage, caplog):
    newest = checkpoints(case.run_here(pause_after=5))[-1]
    newest.write_bytes(damage(newest.read_bytes()))
    finish(case, unbroken, updates=STEPS - 4)
    assert f"{newest} is damaged" in caplog.text


def test_damaged_checkpoints_do_not_crowd_out_new_ones(case, unbroken):
    for path in checkpoints(case.run_here(pause_after=7)):
        path.write_bytes(cut(path.read_bytes()))
    assert saved_steps(case.run_here(pause_after=3)) == [2, 3]
    finish(case, unbroken, updates=STEPS - 3)


@pytest.mark.parametrize("line", ["torch.empty(2**58)", "bytearray(2**60)"])
def test_out_of_memory_names_the_setting_to_lower(case, unbroken, monkeypatch, line):
    with monkeypatch.context() as patch:
        patch.setenv("TROUBLE", line)
        assert case.work_here() == 1
    assert case.failure().startswith("out of memory. Lower 'micro_batch_size'")
    case.resources["micro_batch_size"] = 1
    assert case.work_here() == 0
    assert_agree(case, unbroken)


def test_a_checkpoint_that_finds_the_disk_full_spoils_nothing(case, unbroken):
    real = os.fsync

    def fsync(descriptor):
        if list(case.folder.glob("scratch/*/.checkpoint-000000006*")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(descriptor)

    with mock.patch("os.fsync", fsync):
        assert case.work_here() == 1
    assert case.failure().startswith("the disk is full")
    assert sorted(checkpoints(case)[0].parent.iterdir()) == checkpoints(case)
    finish(case, unbroken, updates=STEPS - 4)
