"""`makelm gc` frees what is unused, and nothing else."""

import shutil

from support.launches import freeze
from support.studies import tiny_glue

from makelm.launch.launch import workdir_lock
from makelm.launch.schedulers import submitted
from makelm.locks import locked
from makelm.store.store import Store


def models(project):
    return {key for stage in ("pretrain", "finetune") for key in project.manifests(stage)}


def change_the_model(project):
    """Runs another pretraining alone, and returns the keys of what that leaves unused."""
    old = models(project)
    project.study["pretrain"]["bert"]["steps"] = 1
    project.study.pop("finetune")
    project.run()
    return old


def test_it_lists_first_and_then_removes_only_what_it_listed(project, makelm):
    old = change_the_model(project)
    mine = [project.workdir / name / "mine" for name in ("store/pretrain", "retired", "launches")]
    for folder in mine:
        folder.mkdir(parents=True)
    before = set(project.manifests())
    listing = makelm("gc")
    assert set(project.manifests()) == before
    assert "Add --delete to free" in listing
    makelm("gc", "--delete")
    gone = before - set(project.manifests())
    assert old <= gone == {key for key in before if key in listing}
    assert all(folder.is_dir() for folder in mine)
    assert not project.plan().todo
    assert "Nothing to free" in makelm("gc")


def test_every_study_of_the_workdir_is_kept_until_it_is_forgotten(project, makelm):
    first, project.config = project.config, project.folder / "second.yaml"
    old = change_the_model(project)
    makelm("gc", "--delete")
    assert old < models(project)
    assert "no study of this workdir" in makelm("gc", "--forget", "third.yaml", expect=2)
    makelm("gc", "--forget", first)
    makelm("gc", "--delete")
    assert old < models(project)
    makelm("gc", "--forget", first, "--delete")
    assert len(models(project)) == 1


def test_a_study_keeps_what_it_last_ran_and_what_it_asks_for_now(project, makelm):
    original = project.config.read_text()
    change_the_model(project)
    both = models(project)
    project.config.write_text(original)
    makelm("gc", "--delete")
    assert models(project) == both


def test_a_copy_of_a_study_in_the_workdir_counts_though_it_never_ran(project, makelm):
    text = project.config.read_text().replace("corpus.txt", "../corpus.txt")
    (project.workdir / "before.yaml").write_text(text)
    (project.workdir / "other.yaml").write_text("name: not a study\n")
    old = change_the_model(project)
    assert "before.yaml" in makelm("gc", "--delete")
    assert old < models(project)


def test_disabled_entries_keep_their_steps(project, makelm):
    old = models(project)
    project.study["finetune"]["glue"]["enabled"] = False
    project.run()
    makelm("gc", "--delete")
    assert models(project) == old


def test_a_stored_model_that_a_study_names_by_its_path_stays(project, makelm):
    (key,) = project.manifests("pretrain")
    folder = str(project.model("bert").resolve())
    project.study.pop("pretrain")
    project.study["finetune"] = {"glue": tiny_glue(models=[folder])}
    project.run()
    makelm("gc", "--delete")
    assert key in models(project)
    assert len(project.manifests("finetune")) == 1


def test_nothing_goes_while_a_study_is_broken_or_missing(project, makelm):
    change_the_model(project)
    before = project.manifests()
    project.config.write_text("pretrain: [")
    assert "keeping everything" in makelm("gc", "--delete")
    project.config.unlink()
    assert "--forget" in makelm("gc", "--delete")
    shutil.rmtree(project.workdir / "store" / "studies")
    assert "no study is recorded" in makelm("gc", "--delete")
    assert project.manifests() == before


def test_a_job_that_outlived_its_launcher_keeps_its_inputs(project, makelm):
    (parent,) = project.manifests("pretrain")
    project.study["finetune"]["glue"]["seeds"] = [1]
    launch, jobs = freeze(project)
    running = Store(project.workdir).lock_path(trial := jobs[0].steps[0].output())
    Store(project.workdir).folder(trial).mkdir()
    change_the_model(project)
    project.study["pretrain"]["bert"]["steps"] = 2
    freeze(project)
    with locked(running):
        makelm("gc", "--delete")
        assert parent in models(project) and launch.folder.exists()
        (launch.folder / "jobs" / "1.json").write_text("{}")  # As from another release.
        assert "is of no known study" in makelm("gc", "--delete")
        assert parent in models(project)
    makelm("gc", "--delete")
    assert parent not in models(project) and not launch.folder.exists()


def test_a_queued_cluster_job_keeps_its_inputs(project, makelm):
    (parent,) = project.manifests("pretrain")
    project.study["finetune"]["glue"]["seeds"] = [1]
    launch, _ = freeze(project)
    submitted.record(launch.folder, "slurm", "77", "glue")
    change_the_model(project)
    assert "slurm jobs left by an earlier run, and maybe still going: 77" in makelm("status")
    makelm("gc", "--delete")
    assert parent in models(project)
    submitted.forget(launch.folder, "slurm", "77")
    makelm("gc", "--delete")
    assert parent not in models(project)


def test_during_a_run_it_only_lists(project, makelm):
    old = change_the_model(project)
    with workdir_lock(project.workdir):
        assert min(old) in makelm("gc")
        assert "another run is using" in makelm("gc", "--delete", expect=2)
    assert old < models(project)


def test_a_retired_step_stays_until_it_has_been_rebuilt(project, makelm):
    plan = project.plan()
    trial = next(step for step in plan.graph.steps.values() if step.kind.stage == "finetune")
    plan.store.retire(trial.output())
    makelm("gc", "--delete")
    assert len(list(project.workdir.glob("retired/*/manifest.json"))) == 1
    project.run()
    makelm("gc", "--delete")
    assert not list(project.workdir.glob("retired/*"))


def test_a_folder_that_is_no_workdir_is_refused(project, makelm):
    project.workdir = project.folder
    assert "no study has run in" in makelm("gc", "--delete", expect=2)
