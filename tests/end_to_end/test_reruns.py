"""Through real Snakemake: exactly which steps run again after each kind of change."""

import json
import shutil
import subprocess
import sys
from collections import Counter

import pytest
from support.studies import ROOT, Project, tiny_bert, tiny_glue, write_corpus

pytestmark = pytest.mark.studies

# Ends the process outright in its second trial, as the kernel's OOM killer would.
CRASHING_OPTIMIZER = """
import os, pathlib, torch

class Crashing(torch.optim.SGD):
    def __init__(self, groups, lr):
        super().__init__(groups, lr)
        trials = pathlib.Path(__file__).with_name("crash")
        if trials.exists():
            trials.write_text(trials.read_text() + ".")
            if trials.read_text() == "..":
                os._exit(9)
"""


def study(folder):
    return Project(
        folder,
        pretrain={"bert": tiny_bert()},
        finetune={"glue": tiny_glue(grid={"learning_rate": [1e-3, 2e-3]})},
    )


def ran(project, action=None):
    """The steps that a run did, counted by kind. Whatever it didn't do must be untouched."""
    before = project.manifests()
    (action or (lambda: project.makelm("run", "--", "--cores", "1")))()
    after = project.manifests()
    assert before.keys() <= after.keys()
    return Counter(step["kind"] for key, step in after.items() if step != before.get(key))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = study(tmp_path_factory.mktemp("finished"))
    done = ran(project)
    assert done == {
        "tokenizer": 1,
        "shards": 1,
        "task": 1,
        "mlm": 1,
        "glue_trial": 2,
        "select": 1,
        "report": 1,
    }
    return project


@pytest.fixture
def project(finished, tmp_path):
    """The finished study, moved to a folder with an awkward name."""
    moved = study(tmp_path / "é {x} 'a b'")
    shutil.copytree(finished.workdir, moved.workdir, symlinks=True)
    assert ran(moved, moved.run).keys() <= {"report"}
    return moved


def test_nothing_runs_on_a_repeat_or_a_touch(finished):
    assert ran(finished) == {}
    finished.corpus.touch()
    assert ran(finished) == {}
    assert "Nothing to run" in finished.makelm("run").stderr


def test_at_most_the_report_runs_in_a_moved_workdir_without_snakemakes_records(finished, tmp_path):
    moved = study(tmp_path)
    shutil.copytree(finished.workdir, moved.workdir, symlinks=True)
    shutil.rmtree(moved.workdir / ".snakemake")
    assert ran(moved).keys() <= {"report"}
    assert moved.model("bert").resolve().is_relative_to(moved.workdir)


def test_only_the_report_runs_after_renaming_everything(project):
    project.corpus.rename(project.folder / "renamed.txt")
    datasets, glue = project.study["datasets"], project.study["finetune"]["glue"]
    project.study = {
        "datasets": {"prose": {"path": "renamed.txt"}, "labelled": datasets["glue"]},
        "pretrain": {"encoder": tiny_bert(corpus="prose")},
        "finetune": {"tuned": glue | {"models": ["encoder"], "dataset": "labelled"}},
    }
    assert ran(project) == {"report": 1}
    results = project.workdir / "results"
    assert {path.name for path in results.glob("models/*")} == {"encoder", "tuned"}
    assert not (results / "glue.md").exists()


def test_a_new_grid_value_runs_its_trial_and_going_back_trains_nothing(project):
    before = project.rows()
    project.study["finetune"]["glue"]["grid"]["learning_rate"] = [1e-3, 3e-3]
    planned = json.loads(project.makelm("plan", "--json").stdout)["steps"]
    todo = [step for step in planned if step["state"] == "todo"]
    assert [step["stage"] for step in todo] == ["finetune", "evaluate", "report"]
    assert ran(project) == {"glue_trial": 1, "select": 1, "report": 1}
    assert {step["key"] for step in todo} <= project.manifests().keys()
    project.study["finetune"]["glue"]["grid"]["learning_rate"] = ["0.002", "1e-3"]
    assert ran(project) == {"report": 1}
    assert {row["key"]: row["value"] for row in project.rows()} == {
        row["key"]: row["value"] for row in before
    }


def test_a_changed_corpus_reruns_only_what_lies_downstream(project):
    write_corpus(project.folder / "other.txt", seed=1)
    project.study["datasets"]["other"] = {"path": "other.txt"}
    project.study["pretrain"]["untouched"] = tiny_bert(corpus="other")
    project.run()
    write_corpus(project.corpus, seed=2)
    assert ran(project) == {
        "tokenizer": 1,
        "shards": 1,
        "mlm": 1,
        "glue_trial": 2,
        "select": 1,
        "report": 1,
    }


def test_a_crash_spares_the_finished_trials_of_its_job(project):
    (project.folder / "optimizer.py").write_text(CRASHING_OPTIMIZER)
    (project.folder / "crash").touch()
    project.study["finetune"]["glue"]["optimizer"] = "optimizer.py:Crashing"
    crashing = ran(project, lambda: project.makelm("run", "--", "--cores", "1", expect=1))
    assert crashing == {"glue_trial": 1}
    (project.folder / "crash").unlink()
    assert ran(project) == {"glue_trial": 1, "select": 1, "report": 1}


def test_a_purged_input_is_rebuilt_only_when_needed_and_no_model_with_it(project):
    shutil.rmtree(project.workdir / "store" / "preprocess")
    assert ran(project) == {}
    project.study["pretrain"]["longer"] = tiny_bert(steps=7)
    assert ran(project) == {"tokenizer": 1, "shards": 1, "mlm": 1, "report": 1}
    assert not project.plan().todo


def test_plain_snakemake_runs_the_same_study(project):
    project.study["finetune"]["again"] = project.study["finetune"].pop("glue")
    command = [sys.executable, "-m", "snakemake", "--profile", "profiles/local"]
    command += ["--configfile", project.save(), "--config", f"workdir={project.workdir}"]

    def snakemake(*more):
        done = subprocess.run([*command, *more], cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    assert ran(project, lambda: snakemake("-n")) == {}
    assert ran(project, snakemake) == {"report": 1}
    assert project.rows(entry="again")
