"""PJM jobs end up in the right state, against stand-ins that really run the scripts."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError
from support.pjm import pjm  # noqa: F401

from makelm.errors import UserError
from makelm.launch.pjm import scheduler
from makelm.launch.pjm.__main__ import main
from makelm.launch.pjm.scheduler import State, cancel, read_row, settled_status, status
from makelm.launch.pjm.script import Job, Pjm, job_name, mpiexec, render

# ruff: noqa: F811


@pytest.fixture
def submit(pjm, tmp_path, monkeypatch):
    folder = tmp_path / "a study"
    folder.mkdir()
    monkeypatch.chdir(folder)

    def submit(shell, site=None, setup=(), **needs):
        job = Job(**{"name": "step", "seconds": 60, "log": folder / "job.log", **needs})
        return scheduler.submit(site or Pjm(), job, ["bash", "-c", shell], setup)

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
    script = render(site, Job("pretrain/gpt", 7325, Path("log"), 2, 4), ["true"])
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


def test_a_job_runs_its_setup_in_a_clean_environment(submit, outcome, monkeypatch):
    monkeypatch.setenv("LOGIN_ONLY", "x")
    shell = 'echo "[$LOGIN_ONLY] $A $B $PJM_ELAPSE_LIMIT it\'s $PWD" >&2'
    job_id = submit(shell, Pjm(variables={"A": "a"}), ["export B=b"])
    assert outcome(job_id).state is State.SUCCEEDED
    assert Path("job.log").read_text() == f"[] a b 60 it's {Path.cwd()}\n"
    assert Path("job.log.stats").exists()


def test_a_failing_setup_line_ends_the_job(submit, outcome):
    found = outcome(submit("touch ran", setup=["(exit 3)"]))
    assert str(found) == "failed (exit code 3, PC 0)"
    assert not Path("ran").exists()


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
    assert state.interrupted == (fault != "reject")


def test_a_held_job_is_alive_and_runs_once_released(pjm, submit, outcome, capsys):
    pjm.inject("hold")
    job_id = submit("true")
    pjm.wait(job_id, ["HLD"])
    assert main(["status", job_id]) == 0
    printed = capsys.readouterr()
    assert printed.out == "running\n"
    assert "pjrls" in printed.err
    subprocess.run(["pjrls", job_id], check=True)
    assert outcome(job_id).state is State.SUCCEEDED


def test_a_job_in_error_fails_and_leaves_the_queue(pjm, submit):
    pjm.inject("error")
    job_id = submit("true")
    pjm.wait(job_id, ["ERR"])
    assert status(job_id).state is State.FAILED
    assert pjm.wait(job_id)["st"] == "CCL"


@pytest.mark.parametrize("unknown_id_fails", [False, True])
def test_a_job_in_neither_list_is_asked_about_again(pjm, submit, outcome, unknown_id_fails):
    pjm.configure(unknown_id_fails=unknown_id_fails)
    pjm.inject("hide", polls=2)
    job_id = submit("true")
    assert outcome(job_id).state is State.UNLISTED
    assert settled_status(job_id, pauses=[0]).state is State.SUCCEEDED
    assert settled_status("7", pauses=[0]).state is State.UNLISTED


def test_an_outage_of_pjstat_fails_no_job(pjm, capsys):
    pjm.configure(pjstat_down=True)
    assert main(["status", "7"]) == 0
    printed = capsys.readouterr()
    assert printed.out == "running\n"
    assert "Unable to connect" in printed.err


def test_cancelling_stops_a_job_and_accepts_an_ended_one(pjm, submit, outcome):
    job_id = submit("sleep 600")
    pjm.wait(job_id, ["RUN"])
    assert main(["cancel", job_id]) == 0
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


def test_a_queued_job_keeps_its_own_script(pjm, submit, capsys):
    pjm.inject("hold")
    pjm.configure(groups=["hp1"])
    Path("site.json").write_text(Pjm(group="hp1").model_dump_json())
    Path("inner.sh").write_text("exit 1")
    words = ["submit", "--site", "site.json", "--log", "logs/%j", "--minutes", "2", "inner.sh"]
    assert main(words) == 0
    job_id = capsys.readouterr().out.strip()
    Path("inner.sh").write_text("exit 0")
    assert main(words) == 0
    capsys.readouterr()
    Path("inner.sh").unlink()
    subprocess.run(["pjrls", job_id], check=True)
    job = pjm.wait(job_id)
    assert (job["ec"], job["elapse"]) == (1, 120)
    assert main(["status", job_id]) == 0
    assert capsys.readouterr().out == "failed\n"


def test_a_machine_without_pjm_says_so(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["status", "7"]) == 2
    assert "pjstat is not on PATH" in capsys.readouterr().err


@pytest.mark.slow
def test_snakemake_runs_a_job_through_the_commands(pjm, submit):
    Path("Snakefile").write_text('rule one:\n output: "id"\n shell: "echo $PJM_JOBID > {output}"\n')
    module = f"{shlex.quote(sys.executable)} -m makelm.launch.pjm"
    command = [sys.executable, "-m", "snakemake", "--executor", "cluster-generic", "--jobs", "1"]
    command += ["--cluster-generic-submit-cmd", f"{module} submit --log logs/{{jobid}} --minutes 5"]
    command += ["--cluster-generic-status-cmd", f"{module} status"]
    command += ["--cluster-generic-cancel-cmd", "pjdel"]
    subprocess.run([*command, "--seconds-between-status-checks", "1"], check=True)
    assert Path("id").read_text().strip() == pjm.jobs()[0]["jid"]
