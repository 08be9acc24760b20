"""PJM jobs end up in the right state, against stand-ins that really run the scripts."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError
from support.pjm import pjm  # noqa: F401

from makelm.errors import UserError
from makelm.launch.schedulers import pjm as scheduler
from makelm.launch.schedulers.pjm import (
    JobRequest,
    Pjm,
    State,
    cancel,
    job_name,
    live,
    mpiexec,
    read_row,
    render,
    status,
)

# ruff: noqa: F811


@pytest.fixture
def submit(pjm, tmp_path, monkeypatch):
    folder = tmp_path / "a study"
    folder.mkdir()
    monkeypatch.chdir(folder)

    def submit(shell, site=None, **needs):
        job = JobRequest(**{"name": "step", "seconds": 60, "log": folder / "job.log", **needs})
        return scheduler.submit(site or Pjm(), job, shell)

    return submit


@pytest.fixture
def outcome(pjm):
    def outcome(job_id):
        pjm.wait(job_id)
        return status(job_id)

    return outcome


def test_the_script_has_every_directive_of_a_fugaku_job():
    site = Pjm(
        rscunit="rscunit_ft01",
        rscgrp="small",
        group="hp000000",
        limits={"freq": 2200},
        variables={"PJM_LLIO_GFSCACHE": "/vol0003:/vol0004"},
    )
    script = render(site, JobRequest("pretrain/gpt", 7325, Path("log"), 2, 4), "true")
    assert script.splitlines()[1:12] == [
        "#PJM -N pretrain_gpt",
        '#PJM -L "rscunit=rscunit_ft01,rscgrp=small"',
        '#PJM -L "elapse=02:02:05"',
        '#PJM -L "node=2"',
        '#PJM -L "freq=2200"',
        '#PJM --mpi "proc=8"',
        '#PJM --mpi "max-proc-per-node=4"',
        "#PJM -g hp000000",
        "#PJM -x PJM_LLIO_GFSCACHE=/vol0003:/vol0004",
        "#PJM -j",
        "#PJM -S",
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"rscgrp": "small\ntouch x"},
        {"rscgrp": "small\n"},
        {"group": "-X"},
        {"variables": {"A": "two words"}},
        {"variables": {"A B": "1"}},
        {"limits": {"gpu": "1,node=9"}},
        {"limits": {"elapse": "1:00:00"}},
        {"limits": {"node": 2}},
    ],
)
def test_settings_that_would_change_other_directives_are_refused(settings):
    with pytest.raises(ValidationError):
        Pjm(**settings)


def test_job_names_follow_the_rules():
    assert job_name("3 ü" + "x" * 99) == "j3__" + "x" * 59


@pytest.mark.parametrize(
    ("row", "state"),
    [
        ("EXT 0 0 0", State.SUCCEEDED),
        ("EXT 0 0 -", State.SUCCEEDED),
        ("EXT 0 11 24", State.TIMED_OUT),
        ("EXT 0 11 0", State.TIMED_OUT),
        ("EXT 0 0 9", State.FAILED),
        ("EXT 0 23 0", State.FAILED),
        ("EXT 0 140 0", State.FAILED),
        ("EXT - - -", State.FAILED),
        ("ACC - - -", State.WAITING),
        *((f"{name} 0 0 0", State.RUNNING) for name in ("RNA", "RNP", "RNE", "RNO", "SPD", "RSM")),
    ],
)
def test_only_a_clean_end_is_a_success(row, state):
    assert read_row(["1", *row.split()]).state is state


def test_hidden_columns_are_never_guessed():
    with pytest.raises(UserError, match="time-out looks like a success"):
        read_row(["1", "EXT", "0"])


def test_a_job_runs_in_a_clean_environment(submit, outcome, monkeypatch):
    monkeypatch.setenv("LOGIN_ONLY", "x")
    job_id = submit('echo "[$LOGIN_ONLY] $A $PJM_ELAPSE_LIMIT $PWD" >&2', Pjm(variables={"A": "a"}))
    assert outcome(job_id).state is State.SUCCEEDED
    assert Path("job.log").read_text() == f"[] a 60 {Path.cwd()}\n"
    assert Path("job.log.stats").exists()


def test_a_refusal_is_an_error_though_pjsub_exits_with_0(submit):
    with pytest.raises(UserError, match=r"node=500 is greater than the upper limit \(384\)"):
        submit("true", nodes=500)


def test_a_time_out_warns_then_kills_and_is_no_success(pjm, submit, outcome):
    pjm.configure(grace_seconds=1)
    pjm.inject("time_out", when="ready")
    trainer = (
        "import signal, time\n"
        "signal.signal(signal.SIGXCPU, lambda *_: open('warned', 'w'))\n"
        "open('ready', 'w'); time.sleep(600)"
    )
    job_id = submit(shlex.join([sys.executable, "-Sc", trainer]) + "; touch survived")
    assert outcome(job_id).state is State.TIMED_OUT
    assert pjm.jobs()[0]["ec"] == 0
    assert Path("warned").exists()
    assert not Path("survived").exists()


def test_the_elapse_limit_ends_a_job(pjm, submit, outcome):
    pjm.configure(grace_seconds=0)
    assert outcome(submit("sleep 600", seconds=1)).state is State.TIMED_OUT


@pytest.mark.parametrize(
    ("fault", "state"),
    [("reject", State.REJECTED), ("node_failure", State.NODE_FAILED), ("preempt", State.PREEMPTED)],
)
def test_faults_are_told_apart(pjm, submit, outcome, fault, state):
    pjm.inject(fault)
    assert outcome(submit("sleep 600")).state is state


def test_a_held_job_is_alive_and_runs_once_released(pjm, submit, outcome):
    pjm.inject("hold")
    job_id = submit("true")
    pjm.wait(job_id, ["HLD"])
    assert live([job_id]) == {job_id}
    assert "pjrls" in str(status(job_id))
    subprocess.run(["pjrls", job_id], check=True)
    assert outcome(job_id).state is State.SUCCEEDED


def test_a_job_in_error_fails_and_leaves_the_queue(pjm, submit):
    pjm.inject("error")
    job_id = submit("true")
    pjm.wait(job_id, ["ERR"])
    assert status(job_id).state is State.FAILED
    assert pjm.wait(job_id)["st"] == "CCL"


@pytest.mark.parametrize("unknown_id_fails", [False, True])
def test_a_job_in_neither_list_is_told_from_an_outage(pjm, submit, outcome, unknown_id_fails):
    pjm.configure(unknown_id_fails=unknown_id_fails)
    pjm.inject("hide", polls=2)
    job_id = submit("true")
    assert outcome(job_id).state is State.UNLISTED
    assert [status(job_id).state for _ in range(2)] == [State.UNLISTED, State.SUCCEEDED]
    assert status("7").state is State.UNLISTED


def test_an_outage_of_pjstat_ends_no_job(pjm):
    pjm.configure(pjstat_down=True)
    assert status("7").state is State.UNKNOWN
    with pytest.raises(UserError, match="Unable to connect"):
        live(["7"])


def test_cancelling_stops_a_job_and_accepts_an_ended_one(pjm, submit, outcome):
    job_id = submit("sleep 600")
    pjm.wait(job_id, ["RUN"])
    cancel([job_id])
    assert outcome(job_id).state is State.CANCELLED
    cancel([job_id])


def test_mpiexec_starts_every_rank(submit, outcome):
    rank = ["sh", "-c", "echo $PMIX_RANK $PLE_RANK_ON_NODE $(pjshowip | wc -l)"]
    job_id = submit(shlex.join([*mpiexec(4, Path("rank")), *rank]), nodes=2, ranks_per_node=2)
    assert outcome(job_id).state is State.SUCCEEDED
    logs = [path.read_text() for path in sorted(Path().glob("rank.out*"))]
    assert logs == ["0 0 4\n", "1 1 4\n", "2 0 4\n", "3 1 4\n"]


def test_the_stand_in_can_make_the_submitting_python_unusable(pjm, submit, outcome):
    pjm.configure(break_python=True)
    assert outcome(submit(shlex.join([sys.executable, "-c", "pass"]))).state is State.FAILED


def test_a_machine_without_pjm_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match="pjstat is not on PATH"):
        status("7")
