"""The recipes for instruction tuning, and a released model against Tk-Instruct's own scores."""

import json

import pytest
from support.studies import ROOT, Project

from makelm.planning.graph import build_graph


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("tk-instruct", {"ni_tasks": 2, "ni_trial": 1, "ni_answers": 1, "ni_score": 3}),
        ("customize", {"sft_rows": 3, "sft_trial": 3, "sft_loss": 1, "sft_score": 4}),
    ],
)
def test_the_recipe_plans_offline(tmp_path, recipe, expected):
    steps = build_graph(ROOT / "recipes" / f"{recipe}.yaml", tmp_path).steps.values()
    kinds = [step.kind.name for step in steps]
    assert {kind: kinds.count(kind) for kind in expected} == expected


@pytest.mark.slow
def test_flan_t5_scores_as_under_tk_instructs_code(tmp_path, shared):
    expected = json.loads((shared / "expected" / "ni.json").read_text())["flan-t5-small"]
    del expected["method"]
    entry = {
        "benchmark": "ni",
        "dataset": "ni",
        "models": "hf://google/flan-t5-small",
        "tasks": [task for task in expected if task != "all"],
        "encoding": {"num_pos_examples": 2},
    }
    datasets = {"ni": {"path": str(shared / "data" / "natural-instructions")}}
    project = Project(tmp_path, datasets=datasets, evaluate={"released": entry})
    project.run()
    for task, values in expected.items():
        found = {row["metric"]: float(row["value"]) for row in project.rows(task=task)}
        assert found == pytest.approx(values, abs=0.3)
