import shutil

import pytest
from support.studies import Project, tiny_bert, tiny_glue

from makelm.cli.main import main


def _project(folder):
    glue = tiny_glue(grid={"learning_rate": [1e-3, 1e-2]})
    return Project(folder, pretrain={"bert": tiny_bert()}, finetune={"glue": glue})


@pytest.fixture(scope="session")
def finished_workdir(tmp_path_factory):
    project = _project(tmp_path_factory.mktemp("finished"))
    project.run()
    shutil.rmtree(project.workdir / "store" / "studies")
    shutil.rmtree(project.workdir / "store" / "report")
    return project.workdir


@pytest.fixture
def project(finished_workdir, tmp_path, monkeypatch):
    """A finished study of its own: one BERT, two trials and a selection."""
    # The report's files are not what these tests are about, and its plots are slow.
    monkeypatch.setattr("makelm.report.write.write_report", _publish_links_only)
    project = _project(tmp_path)
    shutil.copytree(finished_workdir, project.workdir, symlinks=True)
    assert [step.kind.name for step in project.run()] == ["report"]
    return project


def _publish_links_only(context):
    from makelm.report.write import publish

    store = context.workdir / "store"
    links = {
        f"models/{name}": (store / model["stage"] / model["key"] / model["subpath"]).resolve()
        for name, model in context.settings["models"].items()
    }
    publish(context.workdir, context.key, {}, links)
    return {}


@pytest.fixture
def makelm(project, capsys, caplog):
    """Gives a command in this process, on the project's workdir, and returns all that it said."""

    def command(*words, expect=0):
        capsys.readouterr(), caplog.clear()
        code = main([*map(str, words), "--workdir", str(project.workdir)])
        said = "".join(capsys.readouterr()) + "\n".join(caplog.messages)
        assert code == expect, said
        return said

    return command
