"""Super-NaturalInstructions in the tables: categories, the bootstrap of tasks, published rows."""

import csv

import pytest
from support.pages import Page
from support.stored_results import report
from support.studies import ROOT, Project

from makelm.metrics.scores import make_scores

DATASETS = {"ni": {"path": str(ROOT / "samples" / "ni")}}


def copying(*models, **more):
    return {"benchmark": "ni", "dataset": "ni", "models": list(models), **more}


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """Really scored, with the baseline in two other entries, one of them on fewer instances."""
    entries = {
        "inputs": copying("copy_input"),
        "demos": copying("copy_demo"),
        "few": copying("copy_demo", max_eval_instances_per_task=1),
    }
    settings = {"baseline": {"model": "copy_demo"}}
    project = Project(
        tmp_path_factory.mktemp("ni"), datasets=DATASETS, evaluate=entries, report=settings
    )
    project.run()
    return project


def test_a_model_meets_the_baseline_that_was_scored_on_the_same_instances(scored):
    with (scored.workdir / "results" / "inputs.csv").open(newline="") as handle:
        (line,) = [row for row in csv.DictReader(handle) if row["metric"] == "rougeL"]
    own, base = (
        float(scored.rows(entry=entry, task="all", metric="rougeL")[0]["value"])
        for entry in ("inputs", "demos")
    )
    assert float(line["difference"]) == pytest.approx(own - base)
    assert float(line["difference_low"]) < own - base < float(line["difference_high"])
    text = (scored.workdir / "results" / "inputs.md").read_text()
    assert "a paired bootstrap of tasks" in text
    assert "about that fixed model only" in text


def test_categories_have_their_table_and_their_plot(scored):
    rows = scored.rows(entry="inputs", metric="rougeL")
    expected = {
        row["task"].removeprefix("category:"): f"{float(row['value']):.2f}"
        for row in rows
        if row["task"].startswith("category:")
    }
    table = (scored.workdir / "results" / "inputs.md").read_text().split("ROUGE-L by category")[1]
    lines = [line.strip("|").split("|") for line in table.strip().splitlines()[2:]]
    assert len(expected) > 1
    assert {name.strip(): value.strip() for name, value in lines} == expected
    with (scored.workdir / "results/categories/inputs.csv").open(newline="") as handle:
        exported = [row for row in csv.DictReader(handle) if row["metric"] == "rougeL"]
    assert {row["category"]: f"{float(row['mean']):.2f}" for row in exported} == expected
    assert "ROUGE-L by category}" in (scored.workdir / "results" / "inputs.tex").read_text()
    plots = [image.attributes["alt"] for image in Page.of(scored).named("img")]
    assert plots.count("test ROUGE-L by category") == 3


@pytest.mark.parametrize(
    ("official", "track", "published"),
    [(True, "default", "54.33"), (True, "xlingual", "56.72"), (False, "default", None)],
)
def test_published_scores_stand_only_beside_the_same_protocol(tmp_path, official, track, published):
    def make_up(run):
        values = {metric: 10 for _, metric in run.columns}
        return {"scores": make_scores("test", values, 9, "f", official=official, track=track)}

    project = Project(tmp_path, datasets=DATASETS, evaluate={"copies": copying("copy_input")})
    text = (report(project, make_up) / "copies.md").read_text()
    found = [value for value in ("54.33", "56.72") if value in text]
    assert found == ([published] if published else [])
    assert ("Not the official set" in text) is not official
