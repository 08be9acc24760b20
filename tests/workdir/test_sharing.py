"""Results that others can read and copy, and those of an earlier study."""

import os
import shutil
import stat

import pytest
from support.launches import freeze
from support.reruns import trained
from support.studies import Project, tiny_bert

from makelm.launch.worker import Worker


def launch(project):
    """As `makelm run` does it, with its workers."""
    frozen, jobs = freeze(project)
    assert {Worker(frozen, job).run_alone() for job in jobs} == {0}


@pytest.mark.parametrize(("umask", "mode"), [(0o027, 0o640), (0o077, 0o600)])
def test_saved_files_follow_the_umask(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        project = Project(tmp_path, pretrain={"bert": tiny_bert(steps=2, snapshots=[1])})
        project.run()
    finally:
        os.umask(before)
    files = [path for path in project.workdir.rglob("*") if path.is_file()]
    assert sum(path.name == "model.safetensors" for path in files) >= 2
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {mode}


def test_a_workdir_copied_without_its_links_goes_on(project, makelm):
    project.workdir = shutil.copytree(project.workdir, project.folder / "copy")
    assert not project.model("glue").is_symlink()
    assert "none damaged" in makelm("verify")
    assert not project.plan().todo
    project.study["finetune"]["glue"]["grid"]["learning_rate"].append(1e-4)
    assert [step.kind.name for step in project.plan().todo.values()] == [
        "glue_trial", "select", "report",
    ]  # fmt: skip
    launch(project)
    assert project.model("glue").is_symlink() and trained(project) == []


def test_an_earlier_study_s_results_stay_until_it_is_shown_again(project, makelm):
    first, study = project.config, project.study
    weights = (project.model("glue") / "model.safetensors").resolve()
    project.config = project.folder / "second.yaml"
    project.study = {name: part for name, part in study.items() if name != "finetune"}
    launch(project)
    kept = project.workdir / "results-study"
    makelm("gc", "--delete")
    assert (kept / "models" / "glue" / "model.safetensors").resolve(strict=True) == weights
    assert not project.model("glue").exists()
    makelm("export", kept / "models" / "glue", "--output", project.folder / "hub")
    assert (project.folder / "hub" / "model.safetensors").read_bytes() == weights.read_bytes()

    (kept / "mine.txt").write_text("A note.")
    makelm("report", first)
    assert [path.name for path in kept.iterdir()] == ["mine.txt"]
    assert project.model("glue").exists()
    assert (project.workdir / "results-second" / "models" / "bert" / "config.json").exists()


def test_a_name_exports_the_model_that_the_results_show(project, makelm):
    first, project.config = project.config, project.folder / "second.yaml"
    del project.study["finetune"]
    project.study["pretrain"]["bert"]["steps"] = 2
    launch(project)
    makelm("report", first)
    makelm("export", "bert", "--output", project.folder / "hub")
    shown, exported = (
        (folder / "model.safetensors").read_bytes()
        for folder in (project.model("bert"), project.folder / "hub")
    )
    assert exported == shown


def test_a_mistyped_study_sets_no_results_aside(project, makelm):
    makelm("report", project.config)
    makelm("report", project.folder / "sutdy.yaml", expect=2)
    assert not list(project.workdir.glob("results-*"))


def test_cleaning_up_leaves_no_dead_link_in_earlier_results(project, makelm):
    first, project.config = project.config, project.folder / "second.yaml"
    del project.study["finetune"]
    launch(project)
    makelm("gc", "--delete", "--forget", first)
    models = shutil.copytree(project.workdir / "results-study", project.folder / "copy") / "models"
    assert [path.name for path in models.iterdir()] == ["bert"]
