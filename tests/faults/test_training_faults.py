"""Real faults under a real worker: a disk that fills, memory that runs out, a killed rank."""

import shutil
import subprocess
import sys

import pytest
from support.engine_studies import assert_agree
from support.ranks import Case, cases_of, environment
from support.troubles import checkpoints, troubled_project, unbroken_case

pytestmark = pytest.mark.faults

# On a small disk of its own: a run that fills it midway, then the same command with room again.
ON_A_SMALL_DISK = """
disk=$1 kept=$2; shift 2
mount -t tmpfs -o size=8m none "$disk" || exit 99
TROUBLE="os.system('cat /dev/zero > $disk/filler')" "$@" 2> "$kept/first.txt" && exit 98
rm "$disk/filler"
"$@" 2> "$kept/second.txt" && cp -a "$disk/store" "$kept/"
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return unbroken_case(tmp_path_factory.mktemp("unbroken"))


def test_after_a_full_disk_the_same_command_finishes(tmp_path, unbroken):
    own_mounts = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*own_mounts, "true"]).returncode:
        pytest.skip("needs user namespaces, to mount a small disk")
    project = troubled_project(tmp_path)
    project.workdir.mkdir()
    script = ["bash", "-c", ON_A_SMALL_DISK, "-", project.workdir, tmp_path]
    command = project.command("run", "--", "--cores", "1")  # Threads change the rounding.
    done = subprocess.run([*own_mounts, *script, *command], env=environment())
    first = (tmp_path / "first.txt").read_text()
    assert "makelm: the disk is full" in first, first
    second = (tmp_path / "second.txt").read_text()
    assert done.returncode == 0, second
    assert "continuing from the checkpoint at step 4" in second
    finished = Case(tmp_path, unbroken.step)
    assert finished.manifest.outputs == unbroken.manifest.outputs


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on a process's data")
def test_the_setting_that_the_message_names_makes_the_run_fit(tmp_path):
    shape = {"layers": 1, "hidden_size": 16, "heads": 2, "intermediate_size": 4096}
    changes = {"batch_size": 1024, "steps": 1, "model": shape | {"dropout": 0}}
    project = troubled_project(tmp_path)
    project.study["pretrain"]["gpt"] |= changes
    case = cases_of(project, run=False)["gpt"]
    within_limit = ["bash", "-c", 'ulimit -d 1500000; exec "$@"', "-"]
    assert case.work(*within_limit).returncode == 1
    assert case.failure().startswith("out of memory. Lower 'micro_batch_size'")
    case.resources["micro_batch_size"] = 32
    done = case.work(*within_limit)
    assert done.returncode == 0, done.stderr


def test_a_rank_killed_under_zero_ends_the_job_and_the_next_one_finishes(tmp_path, unbroken):
    case = unbroken.copy(tmp_path, ranks_per_node=2, engine="zero2")
    done = case.work(TROUBLE="os.environ['RANK'] == '1' and os.kill(os.getpid(), signal.SIGKILL)")
    assert done.returncode == 1, done.stderr
    assert case.failure().startswith("rank 1 died")
    newest = checkpoints(case)[-1]
    newest.write_bytes(newest.read_bytes()[:1000])
    # One process that offloads is still under DeepSpeed.
    case.resources = {"engine": "zero2", "offload": True}
    done = case.work()
    assert done.returncode == 0, done.stderr
    assert "continuing from the checkpoint at step 2" in done.stderr
    assert_agree(case, unbroken)
