"""The launcher and its job scripts on a real Slurm, with stand-ins for the worker."""

import os

import pytest
from support import restarting_ranks
from support.profiles import in_background, scripted_run
from support.restarting_ranks import pretraining_script

TWO_NODES = ["sbatch", "--wait", "--nodes=2", "--ntasks=2", "--output=/dev/null"]
SMALL = {"threads": 1, "memory": "2GB", "time": "10m"}


def test_ranks_on_two_nodes_restart_within_their_job(slurm, tmp_path):
    script, workdir = pretraining_script(tmp_path, "slurm", restarting_ranks.worker(), nodes=2)
    assert slurm.run([*TWO_NODES, script]).returncode == 0
    assert restarting_ranks.attempts(workdir) == restarting_ranks.ATTEMPTS


def test_a_restart_is_seen_where_srun_kills_the_other_ranks(slurm, tmp_path):
    worker = """
        [ -e asked ] && exit 0
        if [ $SLURM_PROCID = 0 ]; then trap '' TERM; touch waiting; exec sleep 600; fi
        until [ -e waiting ]; do sleep 0.1; done; touch asked; exit 76
    """
    script, workdir = pretraining_script(tmp_path, "slurm", worker, nodes=2)
    done = slurm.run([*TWO_NODES, script], env=os.environ | {"SLURM_KILL_BAD_EXIT": "1"})
    (log,) = workdir.glob("launches/*/logs/*.log")
    assert "task 0: Killed" in log.read_text()
    assert done.returncode == 0


@pytest.mark.parametrize(
    ("changes", "granted"),
    [
        ({"gpu_type": "v100-32"}, "gres:gpu:v100-32:2 3000"),
        ({"slurm": {"omit": ["mem", "gres"]}}, "N/A"),
    ],
)
def test_what_a_job_asks_for_gpus_and_memory(slurm, tmp_path, changes, granted):
    worker = "echo $(squeue -h -j $SLURM_JOB_ID -o %b) $SLURM_MEM_PER_NODE > granted"
    resources = {"default": SMALL, "pretrain": {"gpus": 2, "memory_per_rank": "1500MB"}}
    project, command = scripted_run(
        tmp_path, "slurm", worker, until="pretrain_model", resources=resources, **changes
    )
    with in_background(command, tmp_path / "log", slurm.popen) as run:
        run.finish()
    assert (project.workdir / "granted").read_text().strip() == granted


def test_launches_in_a_row_all_end(slurm, tmp_path):
    """A race at the start shows only now and then. MAKELM_LAUNCHES=30 looks harder."""
    for number in range(int(os.environ.get("MAKELM_LAUNCHES", "2"))):
        folder = tmp_path / str(number)
        _, command = scripted_run(folder, "slurm", "exit 0", resources={"default": SMALL})
        with in_background(command, folder / "log", slurm.popen) as run:
            assert "is done: train_tokenizer" in run.finish()


def test_sigterm_ends_the_launcher_and_leaves_its_job(slurm, tmp_path):
    worker = "touch started; exec sleep 600"
    project, command = scripted_run(tmp_path, "slurm", worker, resources={"default": SMALL})
    with in_background(command, tmp_path / "log", slurm.popen) as run:
        run.until((project.workdir / "started").exists)
        run.process.terminate()
        output = run.finish(expect=143)
    (job,) = slurm.live_jobs()
    assert f"To cancel them: scancel {job}" in output
