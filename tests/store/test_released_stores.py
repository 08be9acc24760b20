"""What a release stored opens whole: steps, checkpoints, the lock file and the results."""

import shutil
import tarfile

import pytest
import yaml
from support.interruptions import count_updates
from support.release_stores import ARCHIVES
from support.reruns import trained
from support.step_types import step_types
from support.studies import Project
from transformers import AutoModel

from makelm.store.lock_file import read_pins
from makelm.store.manifest import FORMAT_VERSION


def unpack(name, folder, study):
    project = Project(folder)
    with tarfile.open(ARCHIVES / f"{name}.tar.xz") as archive:
        # An adapter's link to a model of the user's is absolute, and is not followed here.
        archive.extractall(folder, filter="tar")
    project.study = yaml.safe_load((folder / study).read_text())
    return project


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def project(request, tmp_path):
    return unpack(f"format-{request.param}", tmp_path, "finished.yaml")


@pytest.fixture
def on_folders(tmp_path):
    return unpack("folders-0.1.0", tmp_path, "finished.yaml")


def losses(project):
    return [(row["entry"], row["value"]) for row in project.rows() if row["metric"] == "loss"]


def test_nothing_is_computed_again_and_the_results_are_the_same(project):
    stored = project.rows()
    assert {row["entry"] for row in stored} == {"bert", "gpt", "glue", "lm"}
    project.makelm("verify")
    assert list(read_pins(project.workdir).values()) == ["0123456789" * 4]
    assert [step.kind.stage for step in project.run(redo=["report"])] == ["report"]
    columns = stored[0].keys()
    assert [{name: row[name] for name in columns} for row in project.rows()] == stored
    assert AutoModel.from_pretrained(project.model("bert")).config.hidden_size == 8


def test_a_checkpoint_is_continued(project):
    project.study = yaml.safe_load(project.config.read_text())
    assert count_updates(project) == 4
    assert project.rows(entry="cut")[0]["status"] == "ok"


@pytest.mark.parametrize("purged", [False, True])
def test_its_models_are_reused_for_the_same_text_with_other_line_ends(project, purged):
    stored = losses(project)
    if purged:
        shutil.rmtree(project.workdir / "store" / "preprocess")
    project.corpus.write_bytes(project.corpus.read_bytes().replace(b"\n", b"\r\n"))
    assert trained(project) == []
    assert losses(project) == stored


def test_its_models_are_reused_where_other_files_now_enter_the_key(on_folders):
    stored, keys = losses(on_folders), {row["key"] for row in on_folders.rows()}
    assert trained(on_folders) == []
    assert not keys & {row["key"] for row in on_folders.rows()}
    assert losses(on_folders) == stored
    assert (on_folders.model("chat") / "base").resolve() == on_folders.folder / "model"


def test_but_not_if_a_file_that_it_did_not_hash_is_newer(on_folders):
    (on_folders.folder / "tokenizer" / "bpe.codes").write_text("a b")
    assert trained(on_folders) == ["clm"]


def test_its_checkpoints_are_continued_under_the_new_keys(on_folders):
    on_folders.study = yaml.safe_load(on_folders.config.read_text())
    assert count_updates(on_folders) == 4 + 4


def test_a_workdir_with_every_step_type_needs_only_its_report(tmp_path):
    project = unpack("every-step-0.1.0", tmp_path, "study.yaml")
    stored, made = project.rows(), {one["kind"] for one in project.manifests().values()}
    assert len(made) == 33 and made <= {step_type.name for step_type in step_types()}
    plan = project.plan()
    assert [step.kind.name for step in plan.todo.values()] == ["report"]
    project.run()
    project.makelm("verify")
    assert [{name: row[name] for name in stored[0]} for row in project.rows()] == stored
