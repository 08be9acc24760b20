"""What a profile gives to each job, and what it refuses before any job starts."""

import subprocess
from dataclasses import replace

import pytest
from support.profiles import ARM_SIF, copy_profile, program
from support.studies import ROOT, Project, tiny_bert, tiny_glue

from makelm.cli.main import main
from makelm.config.resources import Resources
from makelm.errors import UserError
from makelm.launch.containers.images import this_machine
from makelm.launch.containers.runtime import Container
from makelm.launch.job_script import job_script
from makelm.launch.jobs import Capacity, make_jobs, requests
from makelm.launch.launch import Launch
from makelm.launch.profile import check_profile, read_profile
from makelm.launch.schedulers.slurm import Nodes, Request, why_unschedulable
from makelm.launch.site import find_gpus, prepare_site


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    finetune = {"glue": tiny_glue(models=["bert", "other"], seeds=[0, 1])}
    pretrain = {"bert": tiny_bert(), "other": tiny_bert(steps=7)}
    return Project(tmp_path_factory.mktemp("study"), pretrain=pretrain, finetune=finetune).plan()


@pytest.fixture
def profile(tmp_path):
    return lambda name, **changes: read_profile(copy_profile(name, tmp_path / name, **changes))


def jobs_of(rule, plan, profile, capacity):
    return [job for job in make_jobs(plan, profile, capacity) if job.rule == rule]


@pytest.mark.parametrize(
    ("name", "scheduler", "runtime"),
    [("local", "local", None), ("gpu", "local", None), ("slurm", "slurm", "apptainer"),
     ("fugaku", "pjm", "singularity")],
)  # fmt: skip
def test_the_shipped_profiles_fit_a_study(plan, name, scheduler, runtime):
    shipped = read_profile(ROOT / "profiles" / name)
    check_profile(plan, shipped)
    container = shipped.settings.container
    assert (shipped.scheduler, container and container.runtime) == (scheduler, runtime)
    if container:
        assert shipped.image_home(container) == ROOT


@pytest.mark.parametrize(("folder", "home"), [("profiles/slurm", "."), ("mine", "mine")])
def test_a_copied_profile_keeps_its_image_out_of_the_installation(tmp_path, folder, home):
    container = {"runtime": "apptainer", "image": "containers/new.sif"}
    copied = read_profile(copy_profile("slurm", tmp_path / folder, container=container))
    assert copied.image_home(copied.settings.container) == tmp_path / home
    shipped = Container(runtime="apptainer", image="./containers/Dockerfile")
    assert copied.image_home(shipped) == ROOT
    assert copied.image_home(shipped, is_new=True) == tmp_path / home


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("local", {"resources": {"pretrian": {}}}, "Did you mean 'pretrain'"),
        ("local", {"resources": {"pretrain": {"nodes": 2}}}, "takes Slurm or PJM"),
        ("local", {"resources": {"default": {"deepspeed_config": "no.json"}}}, "is missing"),
        ("local", {"env": {"A;B": "1"}}, "not a variable name"),
        ("local", {"login": {"image": "a.sif"}}, "needs a `container`"),
        ("gpu", {"gpu_groups": [[0, 1], [1]]}, "listed twice"),
        ("gpu", {"gpu_groups": ["0,1"]}, "not a GPU id"),
        ("gpu", {"gpu_groups": [[0, 1]], "jobs_per_gpu": 2}, "2 GPUs, and only a job of one"),
        ("gpu", {"resources": {"pretrain": {"jobs_per_gpu": 2, "ranks_per_node": 2}}},
         "2 processes, .* for 'pretrain'"),
        ("slurm", {"jobs_per_gpu": 2}, "the scheduler hands out whole GPUs"),
        ("slurm", {"slurm": {"omit": ["time"]}}, "Choose from: gres, mem"),
        ("slurm", {"gpu_type": "a100:2"}, "gpu_type"),
        ("slurm", {"gpu_groups": [0]}, "the scheduler hands out"),
        ("slurm", {"python": "python3"}, "its own Python"),
        ("slurm", {"snakemake": {"slurm-array-jobs": "all"}}, "trials_per_job"),
        ("slurm", {"catalogue": {"bert": {"lora": {"gpus": 1}}}}, "by 'all_weights', which is not"),
        ("slurm", {"catalogue": {"bert": {"all_weights": {"gpus": 3, "tensor_parallel_size": 2}}}},
         "tensor_parallel_size"),
    ],
)  # fmt: skip
def test_what_cannot_work_is_refused_at_planning(plan, profile, name, changes, message):
    with pytest.raises(UserError, match=message):
        check_profile(plan, profile(name, **changes))


def test_the_catalogue_gives_each_model_of_an_entry_its_own_resources(plan, profile):
    listed = profile("slurm", catalogue={"other": {"all_weights": {"gpus": 4, "nodes": 2}}})
    jobs = jobs_of("finetune_glue", plan, listed, Capacity(50, is_cluster=True))
    given = {(step.model, job.resources.num_ranks) for job in jobs for step in job.steps}
    assert given == {("bert", 1), ("other", 8)}


def test_cores_are_divided_among_the_gpus_and_not_among_a_clusters_jobs(plan, profile):
    two_gpus = Capacity(16, gpu_groups=[{"0": "0", "1": "1"}])
    jobs = jobs_of("finetune_glue", plan, profile("gpu"), two_gpus)
    assert [(len(job.steps), job.resources.threads) for job in jobs] == [(2, 8), (2, 8)]
    bare, cluster = profile("slurm", resources={}), Capacity(50, is_cluster=True)
    assert {job.resources.threads for job in make_jobs(plan, bare, cluster)} == {1}


@pytest.mark.parametrize(
    ("pretrain", "gigabytes"),
    [({}, 16), ({"gpus": 8, "nodes": 2}, 128), ({"gpus": 8, "memory": "40GB"}, 40),
     ({"ranks_per_node": 2, "memory_per_rank": "3GB"}, 6)],
)  # fmt: skip
def test_the_shipped_slurm_profiles_memory_follows_the_ranks(plan, profile, pretrain, gigabytes):
    shipped = profile("slurm").document.data["resources"]
    changed = profile(
        "slurm", resources={"default": dict(shipped["default"]), "pretrain": pretrain}
    )
    memory = {job.rule: job.resources.memory_mb for job in make_jobs(plan, changed, Capacity(1))}
    assert memory["pretrain_model"] == Resources(memory=f"{gigabytes}GB").memory_mb
    assert memory["train_tokenizer"] == Resources(memory="16GB").memory_mb


def test_trials_are_dealt_out_to_every_share_of_a_gpu(plan, profile):
    sharing, two_gpus = (
        profile("gpu", jobs_per_gpu=2),
        Capacity(16, gpu_groups=[{"0": "0", "1": "1"}]),
    )
    jobs = jobs_of("finetune_glue", plan, sharing, two_gpus)
    assert [(len(job.steps), job.resources.threads) for job in jobs] == [(1, 4)] * 4
    shares = {job.rule: job.resources.jobs_per_gpu for job in make_jobs(plan, sharing, two_gpus)}
    assert (shares["finetune_glue"], shares["pretrain_model"]) == (2, 1)


def test_more_gpus_than_exist_are_refused(plan, profile, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    greedy = profile("gpu", resources={"pretrain": {"gpus": 3}})
    with pytest.raises(UserError, match=r"asks for 3 GPUs, but there are only 2 to use \(0, 1\)"):
        find_gpus(greedy, requests(plan, greedy))


def test_an_image_that_is_missing_or_cannot_run_here_is_refused(profile, tmp_path):
    container = {"runtime": "singularity", "image": "arm.sif"}
    with pytest.raises(UserError, match=r"arm\.sif is missing"):
        prepare_site(profile("fugaku", container=container), tmp_path)
    (tmp_path / "fugaku" / "arm.sif").write_bytes(ARM_SIF)
    assert prepare_site(profile("fugaku", container=container), tmp_path).login.image is None
    if this_machine() != "aarch64":
        with pytest.raises(UserError, match="for aarch64, but some steps run on this"):
            prepare_site(profile("fugaku", container=container, login=None), tmp_path)


@pytest.mark.parametrize(
    ("asked", "problem"),
    [
        ({"partition": "gpu", "gpus": 4, "nodes": 2, "time": "1d"}, None),
        ({"time": "9d"}, None),
        ({"partition": "gpus"}, "Did you mean 'gpu'"),
        ({"gpus": 5}, "5 GPUs on a node, but the cluster has at most 4"),
        ({"partition": "cpu", "gpus": 1}, "partition 'cpu' has at most 0"),
        ({"gpus": 4, "threads": 16}, "64 CPUs"),
        ({"memory": "1TB"}, "Lower 'memory'"),
        ({"gpus": 1, "time": "25h"}, "Lower 'time'"),
        ({"gpus": 4, "nodes": 3}, "has 2 that fit"),
    ],
)
def test_requests_are_held_against_slurms_nodes(asked, problem):
    nodes = [
        Nodes("cpu", None, 10, 128, 256000, "(null)"),
        Nodes("gpu", 86400, 2, 32, 256000, "gpu:a100:4(S:0-1),shard:a100:8"),
        Nodes("gpu", 86400, 5, 32, 256000, "gpu:2"),
    ]
    found = why_unschedulable(Request.of(Resources(**asked)), nodes)
    assert problem in found if problem else found is None


def test_no_text_but_setup_lines_is_run_by_the_shell(plan, profile, tmp_path):
    text = """a b'c"d $(touch ran) `touch ran` {e};#"""
    python = program(tmp_path / text / "python", 'printf "%s\\n" "$A" "$B" "$4" > seen')
    odd = profile("local", env={"A": text}, setup=["export B=$((1 + 1))"], python=python)
    (job, _) = jobs_of("pretrain_model", plan, odd, Capacity(1))
    job.steps = [replace(job.steps[0], name=text)]
    launch = Launch.new(tmp_path / text)
    script = job_script(prepare_site(odd, launch.workdir), launch, job, submitted=False)
    subprocess.run(["bash", "-c", script], cwd=tmp_path, check=True)
    assert (launch.workdir / "seen").read_text().splitlines() == [text, "2", str(launch.folder)]
    assert (launch.workdir / launch.receipt(job.rule, job.name)).exists()
    assert not list(tmp_path.rglob("ran"))


def test_the_doctor_names_everything_that_is_missing(tmp_path, monkeypatch, capsys):
    container = {"runtime": "apptainer", "image": "none.sif"}
    lacking = copy_profile("slurm", tmp_path / "slurm", container=container)
    (tmp_path / "bash").symlink_to("/bin/bash")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert main(["doctor", "--workdir", str(tmp_path)]) == 0
    capsys.readouterr()
    assert main(["doctor", "--workdir", str(tmp_path), "--profile", str(lacking), "--submit"]) == 2
    lines = capsys.readouterr().out.splitlines()
    assert [" ".join(line.split()[:2]) for line in lines] == [
        *("ok locks", "FAILED scheduler", "FAILED runtime", "FAILED image", "ok devices"),
        "skipped all-reduce",
    ]
    assert "apptainer is not on PATH. Install it" in lines[2]
