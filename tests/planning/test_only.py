"""`--only`: an entry, an arm or a cell, and what it needs."""

import pytest
from support.studies import Project, tiny_bert, tiny_glue

from makelm.errors import UserError


@pytest.fixture
def project(tmp_path):
    glue = tiny_glue(tasks=["sst2", "mrpc"], grid={"learning_rate": [1e-3, 1e-2]}, seeds=[0, 1])
    bert = tiny_bert(matrix={"optimizer": ["adamw", "lamb"]})
    return Project(tmp_path, pretrain={"bert": bert}, finetune={"glue": glue})


@pytest.mark.parametrize(
    ("only", "pretrainings", "trials", "selections"),
    [
        (["glue"], 2, 16, 4),
        (["bert"], 2, 0, 0),
        (["bert/optimizer=lamb"], 1, 0, 0),
        (["glue/optimizer=lamb"], 1, 8, 2),
        (["glue/optimizer=lamb/task=mrpc"], 1, 4, 1),
        (["glue/optimizer=lamb/task=mrpc/learning_rate=1e-3"], 1, 2, 0),
        (["glue/task=sst2/seed=1"], 2, 4, 0),
        (["bert/optimizer=adamw", "glue/optimizer=lamb/task=mrpc"], 2, 4, 1),
    ],
)
def test_it_runs_that_and_what_it_needs(project, only, pretrainings, trials, selections):
    plan = project.plan(only=only)
    kinds = [step.kind.name for step in plan.todo.values()]
    counts = [kinds.count(kind) for kind in ("mlm", "glue_trial", "select", "report")]
    assert counts == [pretrainings, trials, selections, 1]
    assert plan.todo.keys() | plan.left_out == project.plan().todo.keys()


@pytest.mark.parametrize(
    ("only", "message"),
    [
        ("glu", "no entry 'glu'. Did you mean 'glue'"),
        ("bert/lamb", "as in bert/AXIS=lamb"),
        ("bert/optimizer=adamw/optimizer=lamb", "names 'optimizer' twice"),
        ("glue/task=cola", "task: sst2, mrpc"),
        ("glue/optimiser=lamb", "Did you mean 'optimizer'"),
    ],
)
def test_a_wrong_name_gets_the_right_ones(project, only, message):
    with pytest.raises(UserError, match=f"(?s)^--only {only}: .*{message}"):
        project.plan(only=[only])


def test_redo_retires_nothing_that_it_would_not_replace(project):
    plan = project.plan(redo=["pretrain"], only=["bert/optimizer=lamb"])
    names = [plan.graph.steps[key].name for key in plan.outdated]
    assert names == ["bert (optimizer=lamb, pretrain_seed=0)"]
