"""Studies through the shipped profile slurm, on a real Slurm."""

import hashlib
import signal
import sys

import pytest
from support.own_models import use_own_bert
from support.profiles import (
    copy_profile,
    holdable_study,
    in_background,
    losses,
    plain_snakemake,
    program,
)
from support.studies import tiny_glue

SMALL = {"partition": "main", "threads": 1, "memory": "2GB", "time": "50m"}
GLUE = {"glue": tiny_glue(dropout=0)}


@pytest.fixture
def project(tmp_path):
    return holdable_study(tmp_path / "a $study", finetune=GLUE)


@pytest.fixture
def profile(request, tmp_path):
    def profile(resources=(), **changes):
        if "container" not in changes:
            sif = request.getfixturevalue("sif")
            changes["container"] = {"runtime": "apptainer", "image": str(sif)}
        resources = {"default": SMALL, **dict(resources)}
        return copy_profile("slurm", tmp_path / "profile", resources=resources, **changes)

    return profile


def test_a_study_survives_a_stopped_job_and_a_killed_launcher(
    slurm, sif, profile, project, tmp_path
):
    two_nodes, work = profile({"pretrain": {"nodes": 2}}), project.workdir
    local = holdable_study(tmp_path / "local", finetune=GLUE)
    for one in (project, local):
        use_own_bert(one)
    for step in (6, 14):
        (work / f"hold-{step}").touch()

    with in_background(plain_snakemake(project, two_nodes), tmp_path / "1", slurm.popen) as run:
        run.until((work / "hold-6.reached").exists)
        (stopped,) = slurm.live_jobs()
        assert slurm.run(["squeue", "-h", "-o", "%N"]).stdout.strip() == "n[1-2]"
        slurm.run(["scancel", stopped], check=True)
        run.until(lambda: stopped not in slurm.live_jobs())
        (work / "hold-6").unlink()
        run.until((work / "hold-14.reached").exists)
        assert "goes on in a new job" in run.output
        run.signal(signal.SIGKILL)
    (survivor,) = slurm.live_jobs()
    restart = project.command("run", "--profile", two_nodes)
    with in_background(restart, tmp_path / "2", slurm.popen) as run:
        run.until(lambda: f"To go on at once: scancel {survivor}" in run.output)
        (work / "hold-14").unlink()
        assert "pretrain_model" not in run.finish()

    (log,) = work.glob("launches/*/logs/pretrain_model-*.log")
    assert log.read_text().count("continuing from the checkpoint") == 1
    with sif.open("rb") as handle:
        digest = f"sha256:{hashlib.file_digest(handle, 'sha256').hexdigest()}"
    assert all(digest in manifest.values() for manifest in project.manifests().values())
    local.run()
    found, due = losses(project), losses(local)
    assert {stage for stage, _, _ in due} == {"pretrain", "finetune"}
    assert found == pytest.approx(due, abs=1e-4)
    print("largest difference in loss:", max(abs(found[key] - due[key]) for key in due))


def test_a_two_gpu_job_is_one_launch_and_ctrl_c_cancels_it(slurm, profile, project, tmp_path):
    worker = """
        if [ -z "$CUDA_VISIBLE_DEVICES" ]; then exit 0; fi
        echo "$CUDA_VISIBLE_DEVICES $SLURM_CPUS_PER_TASK" >> launches.txt; exec sleep 600
    """
    python = program(tmp_path / "python", worker)
    gpus = profile({"pretrain": {"gpus": 2}}, container=None, python=python)
    command, seen = project.command("run", "--profile", gpus), project.workdir / "launches.txt"
    with in_background(command, tmp_path / "log", slurm.popen) as run:
        run.until(seen.exists)
        run.signal(signal.SIGINT)
        run.finish(expect=130)
    slurm.wait_until(lambda: not slurm.live_jobs(), "the cancelled job to end")
    assert seen.read_text() == "0,1 2\n"


def test_a_failing_job_stops_after_three_tries(slurm, profile, project, tmp_path):
    python = program(tmp_path / "python", "echo try >> tries; echo the last words; exit 3")
    done = slurm.run(project.command("run", "--profile", profile(container=None, python=python)))
    assert done.returncode == 1
    assert "ended with exit code 3" in done.stderr
    assert "| the last words" in done.stderr
    assert (project.workdir / "tries").read_text() == "try\n" * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"resources": {"finetune": {"partition": "mian"}}}, "Did you mean 'main'"),
        ({"resources": {"finetune": {"gpus": 3}}}, "3 GPUs on a node, but partition 'main' has"),
        ({"container": {"runtime": "apptainer", "image": "no.sif"}}, "no.sif is missing"),
    ],
)
def test_what_could_never_run_is_refused_before_any_job(slurm, profile, project, changes, message):
    done = slurm.run(project.command("run", "--profile", profile(**changes)))
    assert done.returncode == 2
    assert message in done.stderr
    assert not (project.workdir / "launches").exists()


def test_the_doctor_runs_an_all_reduce_on_two_nodes(slurm, profile, tmp_path):
    command = [sys.executable, "-m", "makelm", "doctor", "--submit", "--profile", profile()]
    done = slurm.run([*command, "--workdir", tmp_path / "work"])
    assert done.returncode == 0, done.stdout + done.stderr
    assert "holds the locked packages" in done.stdout
    assert "all-reduce ok: 2 ranks" in done.stdout
