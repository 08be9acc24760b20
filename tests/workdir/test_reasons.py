"""`makelm plan` says why a step would run."""

import json

import pytest
from support.studies import write_corpus


@pytest.fixture
def reasons(project, makelm):
    def of(stage):
        steps = json.loads(makelm("plan", project.save(), "--json"))["steps"]
        return [s["reason"] for s in steps if s["stage"] == stage and s["state"] == "todo"]

    return of


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"learning_rate": 5e-4}, "learning_rate: 1e-3 -> 5e-4"),
        ({"learning_rate": 1.0000001e-3}, "learning_rate: 1e-3 -> 1.0000001e-3"),
        ({"optimizer": {"eps": 1e-8}, "steps": 9}, "optimizer.eps: 1e-6 -> 1e-8; steps: 6 -> 9"),
        ({"steps": None, "hours": 1234.5678}, "hours: unset -> 1234.5678; steps: 6 -> unset"),
    ],
)
def test_a_changed_setting_is_named_with_both_values(project, reasons, change, reason):
    project.study["pretrain"]["bert"] |= change
    assert reasons("pretrain") == [reason]
    assert reasons("finetune") == ["its input from pretrain 'bert (pretrain_seed=0)'"] * 2


def test_an_added_grid_value_runs_its_trial_and_the_selection(project, reasons):
    project.study["finetune"]["glue"]["grid"]["learning_rate"].append(0.1)
    (trial,) = reasons("finetune")
    assert trial.startswith("new; differs from a stored step in learning_rate: ")
    assert reasons("evaluate")[0].startswith("its candidates changed")
    assert reasons("pretrain") == []


def test_an_edited_corpus_is_named(project, reasons):
    write_corpus(project.corpus, seed=1)
    assert reasons("preprocess")[0] == f"the content of {project.corpus}"
