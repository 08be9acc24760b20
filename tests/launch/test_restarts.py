"""A job's script runs its worker again while that asks for it, and not for ever."""

import os
import subprocess

import pytest
from support import restarting_ranks
from support.pjm import pjm  # noqa: F401
from support.profiles import program
from support.restarting_ranks import pretraining_script

# ruff: noqa: F811

PJM_JOB = {"PJM_JOBID": "7", "PJM_MPI_PROC": "2", "PJM_PROC_BY_NODE": "2"}


def run(script, **variables):
    return subprocess.run([script], env=os.environ | variables, timeout=300).returncode


@pytest.mark.parametrize(
    ("ending", "code", "count"),
    [
        ("[ $(wc -l < runs) = 3 ] || exit 76", 0, 3),
        ("[ $(wc -l < runs) = 2 ] && exit 3; exit 76", 3, 2),
        ("exit 76", 76, 21),
        ("kill -TERM $PPID; exit 76", 75, 1),
    ],
    ids=["succeeds", "fails", "never-ends", "was-told-to-stop"],
)
def test_the_worker_runs_again(tmp_path, ending, code, count):
    script, workdir = pretraining_script(tmp_path, "local", f"echo >> runs; {ending}")
    assert run(script) == code
    assert len((workdir / "runs").read_text()) == count


def test_ranks_under_mpiexec_reconnect_past_a_stale_address_file(pjm, tmp_path):
    worker = restarting_ranks.worker()
    script, workdir = pretraining_script(tmp_path, "pjm", worker, ranks_per_node=2)
    assert run(script, **PJM_JOB, MAKELM_MASTER_ADDR="127.0.0.1") == 0
    assert restarting_ranks.attempts(workdir) == restarting_ranks.ATTEMPTS


def test_a_starter_that_reports_a_killed_rank_does_not_hide_the_restart(tmp_path):
    program(tmp_path / "bin" / "srun", 'while [[ $1 == --* ]]; do shift; done; "$@" || exit 137')
    worker = "echo >> runs; [ $(wc -l < runs) = 2 ] && exit 3; exit 76"
    script, workdir = pretraining_script(tmp_path, "slurm", worker, nodes=2)
    assert run(script, PATH=f"{tmp_path / 'bin'}:{os.environ['PATH']}") == 137
    assert len((workdir / "runs").read_text()) == 2


def test_a_signal_reaches_the_rank_and_its_exit_code_the_starter(pjm, tmp_path):
    worker = "trap 'sleep 0.2; exit 75' TERM; kill -TERM $PPID; while :; do sleep 0.1; done"
    script, _ = pretraining_script(tmp_path, "pjm", worker, ranks_per_node=2)
    assert run(script, **PJM_JOB) == 75
