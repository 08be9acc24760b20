import shutil

import pytest
from support.studies import Project, tiny_bert, tiny_glue


def _project(folder):
    adapted = tiny_glue(method="lora", lora={"rank": 2}, grid={"learning_rate": [1e-3, 1e-2]})
    scored = {"benchmark": "glue", "dataset": "glue", "models": "glue", "tasks": "sst2"}
    return Project(
        folder,
        pretrain={"bert": tiny_bert()},
        finetune={"glue": adapted},
        evaluate={"again": scored | {"max_length": 32}},
    )


@pytest.fixture(scope="session")
def adapted_workdir(tmp_path_factory):
    project = _project(tmp_path_factory.mktemp("adapted"))
    project.run()
    shutil.rmtree(project.workdir / "store" / "studies")
    return project.workdir


@pytest.fixture
def adapted(adapted_workdir, tmp_path):
    """A finished study: a BERT, a grid of two adapters, and a score of the one selected."""
    project = _project(tmp_path)
    shutil.copytree(adapted_workdir, project.workdir, symlinks=True)
    return project
