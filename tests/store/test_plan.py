"""Stale, damaged, redone and disabled steps."""

import json
import shutil

import pytest
from support.studies import Project, tiny_bert, tiny_glue, write_corpus

from makelm.errors import UserError
from makelm.store.execute import Executor


def kinds(steps):
    return [step.kind.name for step in steps]


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path, pretrain={"bert": tiny_bert()}, finetune={"glue": tiny_glue()})
    project.run()
    return project


def test_redo_runs_a_stage_and_its_dependants_and_keeps_the_old_output(project):
    before = project.manifests()
    assert kinds(project.run(redo=["pretrain"])) == ["mlm", "glue_trial", "report"]
    assert len(list(project.workdir.glob("retired/*/model/model.safetensors"))) == 2
    digests = [  # The report shows how long each step took.
        {key: step["digest"] for key, step in steps.items() if step["stage"] != "report"}
        for steps in (before, project.manifests())
    ]
    assert digests[0] == digests[1]


def test_an_input_rebuilt_with_other_output_makes_its_dependants_stale(project):
    shutil.rmtree(project.workdir / "store" / "pretrain")
    project.study["finetune"]["glue"]["seeds"] = [0, 1]
    # Other rounding and dropout draws, as on other hardware.
    assert kinds(project.run(micro_batch_size=2)) == ["mlm", "glue_trial", "report"]
    statuses = {
        row["seed"]: (row["status"], bool(row["value"])) for row in project.rows(entry="glue")
    }
    assert statuses == {"0": ("stale", False), "1": ("ok", True)}
    plan = project.plan()
    trial, _ = plan.todo.values()
    assert plan.reasons()[trial.key].startswith("stale: pretrain 'bert")
    project.run()
    assert {row["status"] for row in project.rows()} == {"ok"}
    assert not project.plan().todo


def test_a_model_with_a_missing_file_is_rebuilt_and_its_trials_stay(project):
    (project.model("bert") / "model.safetensors").unlink()
    assert kinds(project.run()) == ["mlm", "report"]
    assert not project.plan().todo


def test_a_disabled_entry_lends_its_stored_result_or_says_there_is_none(project):
    project.study["pretrain"]["bert"]["enabled"] = False
    project.study["finetune"]["glue"]["seeds"] = [1]
    assert kinds(project.run()) == ["glue_trial", "report"]
    assert not project.rows(entry="bert")
    project.study["pretrain"]["bert"]["steps"] = 7
    with pytest.raises(UserError, match="'bert' has enabled: false and there is no stored result"):
        project.plan()


def test_a_file_edited_after_planning_is_never_stored_under_the_old_key(tmp_path):
    project = Project(tmp_path, pretrain={"bert": tiny_bert()})
    plan = project.plan()
    write_corpus(project.corpus, seed=1)
    with pytest.raises(UserError, match="changed after this run was planned"):
        Executor(plan.store).run(next(iter(plan.todo.values())))
    assert not project.manifests()


def test_deleted_results_come_back_and_the_users_own_files_stay(project):
    results = project.workdir / "results"
    (results / "notes.txt").write_text("mine")
    (results / "runs.csv").unlink()
    assert kinds(project.run()) == ["report"]
    assert project.rows()
    assert (results / "notes.txt").read_text() == "mine"


def test_a_manifest_of_a_newer_format_is_refused(project):
    (path,) = project.workdir.glob("store/pretrain/*/manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="newer makelm"):
        project.plan()
