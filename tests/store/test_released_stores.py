"""What a release stored opens whole: steps, checkpoints, the lock file and the results."""

import tarfile

import pytest
import yaml
from support.interruptions import count_updates
from support.release_stores import ARCHIVES
from support.studies import Project
from transformers import AutoModel

from makelm.store.lock_file import read_pins
from makelm.store.manifest import FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def project(request, tmp_path):
    project = Project(tmp_path)
    with tarfile.open(ARCHIVES / f"format-{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    project.study = yaml.safe_load((tmp_path / "finished.yaml").read_text())
    return project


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
