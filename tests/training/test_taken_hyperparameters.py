"""Tune small, run large: an arm's own grid, and hyperparameters from another entry's selection."""

import pytest
from support.gpt import tiny_gpt
from support.instructions import DATASETS, tiny_sft
from support.interruptions import count_updates, weight_files
from support.studies import Project, tiny_bert, tiny_glue

from makelm.config.resources import Resources
from makelm.errors import UserError
from makelm.planning.parallelism import check_parallelism

RECIPES = {
    "adamw": {"optimizer": "adamw", "grid": {"learning_rate": [1e-5, 1e-2]}},
    "sgd": {"optimizer": "sgd", "grid": {"learning_rate": [0.3, 1e-4]}},
}
PLAIN = {name: {"optimizer": name} for name in RECIPES}


def small_and_large(folder, small=(), large=()):
    pretrain = {
        "large": tiny_gpt({"hidden_size": 24}, steps=3, hyperparameters_from="small")
        | {"matrix": {"recipe": PLAIN}, **dict(large)},
        "small": tiny_gpt(steps=2) | {"matrix": {"recipe": RECIPES}, **dict(small)},
    }
    return Project(folder, pretrain=pretrain)


def test_an_arm_has_its_own_grid(tmp_path):
    recipes = RECIPES | {"lamb": {"optimizer": "lamb", "learning_rate": 0.5}}
    entry = tiny_gpt(matrix={"recipe": recipes}, grid={"weight_decay": [0, 0.1]})
    runs = Project(tmp_path, pretrain={"gpt": entry}).plan().graph.outline.runs
    grids = {(run.arm["recipe"], run.grid.get("learning_rate")) for run in runs}
    assert grids == {("adamw", 1e-5), ("adamw", 1e-2), ("sgd", 0.3), ("sgd", 1e-4), ("lamb", None)}
    assert len(runs) == 10 and len({run.selection for run in runs}) == 3
    recipes["lamb"]["grid"] = {"learning_rate": [1, 2]}
    with pytest.raises(UserError, match=r"lamb\.grid\.learning_rate.*Vary a setting in one place"):
        Project(tmp_path, pretrain={"gpt": entry}).plan()


def test_each_arm_takes_its_winner_and_is_the_run_with_those_settings(tmp_path):
    project = small_and_large(tmp_path)
    assert count_updates(project) == 4 * 2 + 2 * 3
    taken = {row["recipe"]: row["learning_rate"] for row in project.rows(entry="large")}
    assert taken == {"adamw": "0.01", "sgd": "0.3"}
    table = (project.workdir / "results" / "large.md").read_text()
    assert "Taken from the grid of small" in table and "were fixed" not in table
    assert "| chosen learning_rate |" in table and "| 0.3 " in table
    written = tiny_gpt({"hidden_size": 24}, steps=3, optimizer="sgd", learning_rate=0.3)
    alone = Project(tmp_path / "alone", pretrain={"large": written})
    alone.run()
    assert weight_files(alone.model("large")) == weight_files(project.model("large-recipe=sgd"))
    # A wider grid with the same winners trains only its new configurations.
    project.study["pretrain"]["small"]["matrix"]["recipe"] = RECIPES | {
        "sgd": {"optimizer": "sgd", "grid": {"learning_rate": [0.3, 1e-4, 1e-3]}}
    }
    assert count_updates(project) == 2
    project.study["pretrain"] = {"large": written}
    assert count_updates(project) == 0


@pytest.mark.studies
def test_budgets_that_take_from_a_pruned_grid_share_a_trunk(tmp_path):
    small = {"matrix": {}, "grid": {"learning_rate": [1e-5, 1e-2]}, "prune": {"factor": 2}}
    small["schedule"] = {"warmup_steps": 0}  # At the rate 0, the rung would be a tie.
    large = {"matrix": {"steps": [10, 5]}, "schedule": {"kind": "wsd", "warmup_steps": 1}}
    project = small_and_large(tmp_path, small, large)
    assert count_updates(project) == 3 + 11
    assert {row["learning_rate"] for row in project.rows(entry="large")} == {"0.01"}


@pytest.mark.studies
def test_fine_tuning_takes_each_tasks_own_winner(tmp_path):
    grid, tasks = {"learning_rate": [1e-4, 1e-2]}, ["sst2", "stsb"]
    per_task = {"stsb": {"grid": {"learning_rate": [2e-4, 2e-2]}}}
    finetune = {
        "small": tiny_glue(tasks=tasks, grid=grid, per_task=per_task),
        "large": tiny_glue(tasks=tasks, steps=4, hyperparameters_from="small"),
        "few": tiny_sft(models=["gpt"], grid=grid),
        "many": tiny_sft(models=["gpt"], seeds=[1], hyperparameters_from="few"),
    }
    pretrain = {"bert": tiny_bert(), "gpt": tiny_gpt({"max_positions": 512}, steps=1)}
    project = Project(tmp_path, datasets=DATASETS, pretrain=pretrain, finetune=finetune)
    project.run()

    def rates(entry):
        rows = project.rows(entry=entry, selected=True, status="ok")
        return {row["task"]: row["learning_rate"] for row in rows}

    assert rates("large") == rates("small") and len(set(rates("large").values())) == 2
    assert rates("many") == rates("few") != {}


@pytest.mark.parametrize("seed", range(4))  # The keys decide which optimizer the plan shows.
def test_zero_is_refused_if_any_optimizer_that_may_win_needs_whole_weights(tmp_path, seed):
    small = {"matrix": {}, "grid": {"optimizer": ["adamw", "sgd", "lamb"]}, "seeds": [seed]}
    steps = small_and_large(tmp_path, small, {"matrix": {}}).plan().graph.steps.values()
    (large,) = (step for step in steps if step.name.startswith("large"))
    with pytest.raises(UserError, match="lamb would see only a part"):
        check_parallelism(large, Resources(ranks_per_node=2, engine="zero2"))


@pytest.mark.parametrize(
    ("small", "large", "message"),
    [
        ({}, {"hyperparameters_from": "smal"}, "Did you mean 'small'"),
        ({}, {"hyperparameters_from": "large"}, "in a circle"),
        ({}, {"matrix": {}}, "2 arms of 'small' fit this entry.*small/recipe=adamw"),
        ({}, {"matrix": {"recipe": {"lamb": {}}}}, "no arm with recipe=lamb"),
        ({}, {"grid": {"weight_decay": [0, 1]}}, "a 'grid' of its own"),
        ({"matrix": {}}, {}, "selects nothing"),
        (
            {},
            {"hyperparameters_from": "small/recipe=sgd", "matrix": {"learning_rate": [1, 2]}},
            "'learning_rate' comes from 'small'",
        ),
        (
            {"matrix": {}, "grid": {"optimizer": ["adamw", "lamb"]}},
            {"matrix": {"optimizer.kind": ["sgd", "adafactor"]}},
            r"matrix\.optimizer\.kind: the grid of 'small' sets this too",
        ),
        (
            {"matrix": {}, "grid": {"schedule.kind": ["cosine", "linear"]}},
            {"matrix": {"schedule": ["constant", "wsd"]}},
            r"matrix\.schedule: the grid of 'small' sets this too",
        ),
    ],
)
def test_what_cannot_be_taken_is_refused(tmp_path, small, large, message):
    with pytest.raises(UserError, match=message):
        small_and_large(tmp_path, small, large).plan()


def test_nothing_is_taken_from_a_grid_that_diverged_throughout(tmp_path):
    small = {"matrix": {}, "grid": {"learning_rate": [1e12, 1e13]}, "steps": 4}
    project = small_and_large(tmp_path, small, {"matrix": {}})
    with pytest.raises(UserError, match=r"every configuration .* diverged"):
        project.run()
