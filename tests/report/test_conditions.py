"""Tables mark runs that got worse, and say what else sets their runs apart."""

import json

import pytest
from support.gpt import tiny_gpt
from support.instructions import DATASETS, tiny_model, tiny_sft
from support.older_release import forget_corrections
from support.stored_results import held_out, report
from support.studies import Project, tiny_bert, tiny_glue

RATES = {
    "optimizer": "adamw",
    "schedule": {"kind": "constant", "warmup_steps": 0},
}


def statuses(project, entry):
    return {row["learning_rate"]: row["status"] for row in project.rows(entry=entry)}


def table(project, entry):
    return (project.workdir / "results" / f"{entry}.md").read_text()


def edit_manifests(project, change):
    for path in project.workdir.glob("store/*/*/manifest.json"):
        manifest = json.loads(path.read_text())
        change(manifest)
        path.write_text(json.dumps(manifest))


@pytest.mark.parametrize("family", ["clm", "sft", "glue"])
def test_a_run_that_ends_worse_than_it_began_is_marked(tmp_path, family):
    tuning = {"models": [tiny_model(tmp_path / "model", "gpt2")], "method": "all_weights"}
    section, entry = {
        "clm": ("pretrain", tiny_gpt()),
        "sft": ("finetune", tiny_sft(**tuning, early_stopping=False)),
        "glue": ("finetune", tiny_glue(**tuning)),
    }[family]
    entry |= RATES | {"steps": 6, "matrix": {"learning_rate": [0.001, 2]}}
    entry.pop("learning_rate", None)
    project = Project(tmp_path, datasets=DATASETS, **{section: {"run": entry}})
    project.run()
    expected = {"0.001": "ok", "2": "worsened"}
    assert statuses(project, "run") == expected
    assert "1 worsened" in table(project, "run")
    assert "Ended worse than it began (1)" in table(project, "run")
    assert all(row["value"] for row in project.rows())

    # An earlier release measured no loss before tuning, and wrote a report without the mark.
    edit_manifests(project, lambda manifest: manifest["measurements"].pop("initial_loss", None))
    forget_corrections(project)
    (project.workdir / "results" / "runs.csv").write_text("")
    assert not {step.kind.stage for step in project.run()} & {"pretrain", "finetune"}
    assert statuses(project, "run") == expected


def two_arms(tmp_path, updates=(6, 6), **changes):
    entry = tiny_bert(matrix={"optimizer": ["adamw", "lamb"]}, **changes)
    project, reached = Project(tmp_path, pretrain={"bert": entry}), iter(updates)
    report(project, lambda _: held_out(3.0, steps=next(reached)))
    return project


def test_equal_conditions_need_no_word(tmp_path):
    text = table(two_arms(tmp_path), "bert")
    assert "differ" not in text and "Updates" not in text and "worse" not in text


@pytest.mark.parametrize(
    ("budget", "steps", "expected"),
    [
        ({"hours": 1}, (1200, 85), "1,200 (optimizer=adamw); 85 (optimizer=lamb)"),
        ({"hours": 1}, (9, 9), "9 (optimizer=adamw); 9 (optimizer=lamb)"),
        ({"epochs": 1}, (7, 9), "7 (optimizer=adamw); 9 (optimizer=lamb)"),
    ],
)
def test_the_updates_reached(tmp_path, budget, steps, expected):
    project = two_arms(tmp_path, steps, steps=None, **budget)
    assert f"Updates reached: {expected}." in table(project, "bert")


def test_other_versions_and_precisions(tmp_path):
    project = two_arms(tmp_path)

    def change(manifest):
        is_lamb = "lamb" in manifest["name"]
        manifest["packages"] |= {"torch": "9.9", "peft": "1"} if is_lamb else {}
        manifest["measurements"]["precision"] = "bf16" if is_lamb else "fp32"

    edit_manifests(project, change)
    report(project)
    text = table(project, "bert")
    assert "version of torch: 1.2.3 (optimizer=adamw), 9.9 (optimizer=lamb)" in text
    assert "precision: fp32 (optimizer=adamw), bf16 (optimizer=lamb)" in text
    assert "peft" not in text
