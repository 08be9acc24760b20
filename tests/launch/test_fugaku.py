"""The profile fugaku runs whole studies, against stand-ins that really run the job scripts."""

import hashlib
import signal
import subprocess
import sys
import time

import pytest
from support.nodes import through_llio
from support.pjm import pjm  # noqa: F401
from support.profiles import (
    ARM_SIF,
    copy_profile,
    holdable_study,
    in_background,
    losses,
    plain_snakemake,
    program,
)

from makelm.cli.main import main
from makelm.launch.containers.images import this_machine
from makelm.launch.schedulers.submitted import recorded

pytestmark = pytest.mark.studies

# ruff: noqa: F811


@pytest.fixture
def project(tmp_path):
    return holdable_study(tmp_path / "it's $(a) `study`")


@pytest.fixture
def first_job(pjm, project, tmp_path):
    """The command that runs only the tokenizer's job, with this shell code as its worker."""

    def command(worker):
        python = program(tmp_path / "python", worker)
        profile = copy_profile("fugaku", tmp_path / "profile", container=None, python=python)
        return project.command("run", "--profile", profile, "--", "--until", "train_tokenizer")

    return command


def test_a_study_survives_every_fault_and_equals_the_local_run(pjm, project, tmp_path):
    profile = copy_profile(
        "fugaku", tmp_path / "profile",
        container={"runtime": "singularity", "image": "arm.sif"},
        resources={"default": {"threads": 1}, "pretrain": {"nodes": 2, "account": "hp1"}},
    )  # fmt: skip
    (profile / "arm.sif").write_bytes(ARM_SIF)
    (project.workdir / "hold-8").touch()
    pjm.configure(break_python=True, grace_seconds=600)
    pjm.inject("hold", "train_tokenizer")
    pjm.inject("hide", "merge_shards", polls=2)
    pjm.inject("node_failure", "pretrain")
    pjm.inject("time_out", "pretrain", when=str(project.workdir / "hold-8.reached"))

    # No lease expires here, so the job that meets its time limit has to give up its own.
    command = [*through_llio(pjm), *plain_snakemake(project, profile)]
    with in_background(command, tmp_path / "log") as run:
        run.until(lambda: "pjrls" in run.output)
        subprocess.run(["pjrls", pjm.jobs()[0]["jid"]], check=True)
        run.until(lambda: len(pjm.jobs()) == 5)
        (project.workdir / "hold-8").unlink()
        output = run.finish()

    jobs = pjm.jobs()
    assert [(job["name"].split("-")[0], job["ec"], job["pc"]) for job in jobs] == [
        ("train_tokenizer", 0, 0),
        ("merge_shards", 0, 0),
        *(("pretrain_model", 0, end_code) for end_code in (20, 11, 0)),
    ]
    assert "lost a node" in output
    assert "goes on in a new job" in output
    options = jobs[-1]["options"]
    assert (jobs[-1]["nodes"], options["-g"], options["-L"]["rscgrp"]) == (2, "hp1", "small")
    (log,) = project.workdir.glob("launches/*/logs/pretrain_model-?.log")
    assert "continuing from the checkpoint" in log.read_text()
    (manifest,) = project.manifests("pretrain").values()
    assert f"sha256:{hashlib.sha256(ARM_SIF).hexdigest()}" in manifest.values()
    assert not recorded(project.workdir)

    local = holdable_study(tmp_path / "local")
    local.run()
    assert losses(local)
    assert losses(project) == pytest.approx(losses(local), abs=1e-4)


@pytest.fixture
def shipped_profile(tmp_path):
    """Unedited, with its image built."""
    profile = copy_profile("fugaku", tmp_path / "profile")
    (profile / "containers").mkdir()
    (profile / "containers" / "makelm-cpu-aarch64.sif").write_bytes(ARM_SIF)
    return profile


def doctor(login, profile, workdir):
    command = [*login, sys.executable, "-m", "makelm", "doctor", "--submit", "--profile", profile]
    return subprocess.run([*command, "--workdir", workdir], capture_output=True, text=True)


def test_the_shipped_profile_passes_its_doctor_where_flock_stays_in_a_job(
    pjm, shipped_profile, tmp_path
):
    done = doctor(through_llio(pjm), shipped_profile, tmp_path / "work")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "leases work in" in done.stdout and "all-reduce ok: 2 ranks" in done.stdout
    (seen,) = tmp_path.glob("work/cache/doctor-*/lock-seen-on-*")
    assert seen.name.endswith(f"job{pjm.jobs()[0]['jid']}")


@pytest.mark.faults
def test_the_doctor_refuses_a_workdir_where_renewals_do_not_show(pjm, shipped_profile, tmp_path):
    login = [*through_llio(pjm, expiry=1), "NODE_RENEW=3600"]
    done = doctor(login, shipped_profile, tmp_path / "work")
    assert done.returncode == 2
    assert "a compute node did not see the lock held here" in done.stdout


@pytest.mark.faults
def test_the_next_job_takes_over_the_step_of_a_node_that_failed(pjm, project, tmp_path):
    profile = copy_profile(
        "fugaku", tmp_path / "profile",
        container={"runtime": "singularity", "image": "arm.sif"},
        resources={"default": {"threads": 1}},
    )  # fmt: skip
    (profile / "arm.sif").write_bytes(ARM_SIF)
    (project.workdir / "hold-8").touch()
    pjm.inject("node_failure", "pretrain", when=str(project.workdir / "hold-8.reached"))

    command = [*through_llio(pjm, expiry=30), *plain_snakemake(project, profile)]
    with in_background(command, tmp_path / "log") as run:
        run.until(lambda: "lost a node" in run.output)
        (project.workdir / "hold-8").unlink()
        run.finish()

    (log,) = project.workdir.glob("launches/*/logs/pretrain_model-?.log")
    assert f"on job{pjm.jobs()[-2]['jid']}. Waiting up to 30 s" in log.read_text()
    assert len(project.manifests("pretrain")) == 1
    project.makelm("verify")


def test_a_refused_job_is_an_error_at_once(pjm, first_job):
    pjm.configure(groups=["hp1"])
    done = subprocess.run(first_job("exit 0"), capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.count("Group not authorized") == 1


def test_progress_earns_new_jobs_and_failures_do_not(pjm, first_job):
    pjm.inject("reject")
    command = first_job("""
        echo $((MAKELM_DEADLINE - $(date +%s))) >> left; attempt=$(wc -l < left)
        if ((attempt > 4)); then echo "the last words of $attempt"; exit 1; fi
        key=$(grep -o '"key":"[0-9a-f]*' launches/*/jobs/1.json | head -1 | cut -d'"' -f4)
        mkdir -p store/preprocess/$key/scratch/a; touch store/preprocess/$key/scratch/a/$attempt
        exit 75
    """)
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert [job["ec"] for job in pjm.jobs()] == [0, 75, 75, 75, 75, 1, 1, 1]
    assert "was rejected" in done.stderr
    assert "| the last words of 7" in done.stderr


def test_bad_input_in_one_step_lets_the_others_go_on_in_a_new_job(pjm, first_job):
    command = first_job("""
        echo '[{"step": "a", "key": "a", "message": "a typo", "bad_input": true, "log": "x"}]' > f
        mkdir -p "$4/failures"; cp f "$4/failures/$5.json"
        key=$(grep -o '"key":"[0-9a-f]*' launches/*/jobs/1.json | head -1 | cut -d'"' -f4)
        if [ -d store/preprocess/$key/scratch/a ]; then exit 1; fi
        mkdir -p store/preprocess/$key/scratch/a; touch store/preprocess/$key/scratch/a/saved
        exit 75
    """)
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, [job["ec"] for job in pjm.jobs()]) == (2, [75, 1])
    assert "makelm: a typo" in done.stderr


def test_a_restart_waits_for_live_jobs_and_ctrl_c_cancels_them(pjm, project, first_job, tmp_path):
    command = first_job("echo $MAKELM_DEADLINE > deadline; exec sleep 600")
    deadline = project.workdir / "deadline"
    started = time.time()
    with in_background(command, tmp_path / "first") as run:
        run.until(lambda: "Submitted" in run.output and deadline.exists() and deadline.read_text())
        assert started - 1 < int(deadline.read_text()) - (2 * 3600 - 60) <= time.time()
    with in_background(command, tmp_path / "second") as run:
        run.until(lambda: "To go on at once: pjdel" in run.output)
        (job,) = pjm.jobs()
        assert job["st"] == "RUN"
        subprocess.run(["pjdel", job["jid"]], check=True)
        run.until(lambda: "Submitted" in run.output)
        run.signal(signal.SIGINT)
        run.finish(expect=130)
    assert [pjm.wait(job["jid"])["pc"] for job in pjm.jobs()] == [1, 1]


@pytest.mark.skipif(this_machine() == "aarch64", reason="builds in place there")
def test_the_arm_image_is_built_in_a_job(pjm, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("PIP_FIND_LINKS", raising=False)
    container = {"runtime": "singularity", "image": str(tmp_path / "images/makelm-aarch64.sif")}
    profile = copy_profile("fugaku", tmp_path / "profile", container=container)
    pjm.configure(break_python=True)
    assert main(["containers", "--profile", str(profile)]) == 0
    (built,) = (tmp_path / "images").iterdir()
    assert capsys.readouterr().out == f"{built}\n"
    assert built.read_bytes().startswith(ARM_SIF + b"--build-arg VARIANT=cpu")

    copy_profile("fugaku", profile, container=container, setup=["false"])
    assert main(["containers", "--profile", str(profile)]) == 2
    assert "a setup line of the profile failed: false" in capsys.readouterr().err
    assert built.exists()
