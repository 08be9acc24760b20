"""What `matrix`, `grid`, `seeds` and the GLUE options expand into."""

from collections import Counter

import pytest
from support.gpt import tiny_gpt, tiny_lm
from support.studies import ROOT, Project, tiny_bert, tiny_glue

from makelm.planning.graph import build_graph


def steps_of(graph, kind):
    return [step for step in graph.steps.values() if step.kind.name == kind]


def test_bundles_dotted_axes_and_seeds_multiply(tmp_path):
    matrix = {
        "model.layers": [1, 2],
        "recipe": {
            "adam": {"optimizer.eps": 1e-5},
            "lamb": {"optimizer": "lamb", "learning_rate": 0.01},
        },
    }
    bert = tiny_bert(optimizer={"betas": [0.8, 0.9]}, matrix=matrix, seeds=[0, 1])
    project = Project(tmp_path, pretrain={"bert": bert}, finetune={"glue": tiny_glue(seeds=[5, 6])})
    graph = project.plan().graph
    found = {
        (s["model"]["layers"], s["optimizer"]["kind"], s["optimizer"]["eps"], s["learning_rate"])
        for s in (step.settings for step in steps_of(graph, "mlm"))
    }
    assert found == {
        (n, *rest) for n in (1, 2) for rest in [("adamw", 1e-5, 1e-3), ("lamb", 1e-6, 0.01)]
    }
    assert {tuple(step.settings["optimizer"]["betas"]) for step in steps_of(graph, "mlm")} == {
        (0.8, 0.9)
    }
    counts = Counter(step.kind.name for step in graph.steps.values())
    assert counts == {
        "tokenizer": 1,
        "shards": 1,
        "mlm": 8,
        "task": 1,
        "glue_trial": 16,
        "report": 1,
    }
    assert "bert-model.layers=2-recipe=lamb-pretrain_seed=1" in graph.outline.models


def test_an_axis_of_both_stages_gets_two_columns(tmp_path):
    project = Project(
        tmp_path,
        pretrain={"bert": tiny_bert(matrix={"learning_rate": [0.1, 0.2]})},
        finetune={"glue": tiny_glue(grid={"learning_rate": [0.3, 0.4]})},
    )
    runs = [run for run in project.plan().graph.outline.runs if run.entry == "glue"]
    assert [run.arm | run.grid for run in runs] == [
        {"bert.learning_rate": before, "learning_rate": after}
        for before in (0.1, 0.2)
        for after in (0.3, 0.4)
    ]


def test_the_extremebert_recipe_has_its_156_trials(tmp_path):
    graph = build_graph(ROOT / "recipes" / "extremebert.yaml", tmp_path)
    runs = [run for run in graph.outline.runs if run.entry == "glue"]
    assert len(steps_of(graph, "glue_trial")) == len(runs) == 156
    assert Counter(run.task for run in runs) == {
        **dict.fromkeys(("mnli", "qqp", "qnli"), 4),
        **dict.fromkeys(("sst2", "cola", "stsb", "mrpc", "rte", "wnli"), 24),
    }
    (fixed,) = (
        run.step.key
        for run in runs
        if run.task == "mnli" and run.grid == {"epochs": 3, "learning_rate": 5e-5}
    )
    from_mnli = {run.task for run in runs if graph.steps[run.step.key].inputs["model"].key == fixed}
    assert from_mnli == {"rte", "mrpc", "stsb"}
    assert list(graph.outline.tables[-1].files) == ["glue-bert.zip"]


@pytest.mark.parametrize(
    "path", [ROOT / "config.yaml", *sorted(ROOT.glob("recipes/*.yaml"))], ids=lambda path: path.name
)
def test_shipped_studies_plan_offline(path, tmp_path):
    assert build_graph(path, tmp_path).outline.runs


def test_keys_stay_as_stored_results_know_them(tmp_path):
    """A failure here means that users' stored work would rerun. See docs/architecture.md."""
    project = Project(
        tmp_path,
        datasets={"text": {"hf": "example/text"}, "glue": {"hf": "nyu-mll/glue"}},
        pretrain={"bert": tiny_bert(), "gpt": tiny_gpt(), "vae": tiny_bert(objective="vae")},
        finetune={"glue": tiny_glue(grid={"learning_rate": [1e-3, 2e-3]})},
        evaluate={
            "lm": tiny_lm(),
            "latent": {"benchmark": "vae", "dataset": "text", "models": "vae"},
        },
    )
    steps = project.plan().graph.steps.values()
    assert {step.kind.name: step.key for step in steps if step.kind.stage != "report"} == PINNED


PINNED = {
    "hub_corpus": "8447d0c95412aa8afbdc",
    "tokenizer": "e3a6a15ede39db759595",
    "shards": "c4b28bfca7963255b311",
    "mlm": "6684bfd9e9794d761a3e",
    "clm": "ba1992004558feb6053f",
    "sentence_shards": "4e7b5718179d5efe3205",
    "vae": "4da71882e840a9a8f1b4",
    "hub_task": "dca90d432b9f36d1b3a2",
    "task": "86a65ecbd26b91850f54",
    "glue_trial": "57ab49b2b2fa1c0b190d",
    "select": "af6501395597c19ab492",
    "lm": "370d5c6be8cc70222a39",
    "vae_score": "65cdb3216d61e21bbcae",
}
