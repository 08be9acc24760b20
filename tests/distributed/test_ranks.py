"""A job's ranks find each other on free ports, and end together."""

import os
import subprocess
import sys

import pytest
from support.ranks import Case, environment
from support.waiting_step import waiting_step

KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def assert_ranks_are_gone(workdir):
    paths = list(workdir.glob("rank-*.pid"))
    assert len(paths) == 2
    for path in paths:
        with pytest.raises(ProcessLookupError):
            os.kill(int(path.read_text()), 0)


@pytest.mark.parametrize(
    ("rank", "line", "message"),
    [
        (0, KILL, "rank 0 died"),
        pytest.param(1, "bytearray(2**60)", "out of memory. Lower 'micro_", marks=pytest.mark.slow),
    ],
)
def test_a_rank_that_fails_ends_the_job_with_its_reason(tmp_path, rank, line, message):
    case = Case(tmp_path, waiting_step(rank, line), {"ranks_per_node": 2})
    done = case.work()
    assert done.returncode == 1, done.stderr
    assert case.failure().startswith(message)
    assert case.manifest is None
    assert_ranks_are_gone(tmp_path)


def test_ranks_that_a_scheduler_started_notice_a_death_by_themselves(tmp_path):
    case = Case(tmp_path, waiting_step(1, KILL), {"nodes": 2})
    command = [*case.freeze(), "--ranks-started"]
    ranks = [
        subprocess.Popen(command, env=environment(SLURM_PROCID=n, MAKELM_MASTER_ADDR="127.0.0.1"))
        for n in "10"
    ]
    try:
        assert [rank.wait(900) for rank in ranks] == [-9, 1]
    finally:
        for rank in ranks:
            rank.kill()
    assert case.failure().startswith("rank 1 died")


@pytest.mark.slow
def test_two_jobs_at_once_each_find_a_port(tmp_path):
    checks = [
        subprocess.Popen(
            [sys.executable, "-m", "makelm.launch.ranks.check", tmp_path / name, "2"],
            stdout=subprocess.PIPE,
            text=True,
        )
        for name in "ab"
    ]
    for check in checks:
        assert "all-reduce ok: 2 ranks over gloo" in check.communicate()[0]
        assert check.returncode == 0
