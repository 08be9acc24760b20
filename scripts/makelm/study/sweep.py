"""Crosses an arm's grid with its seeds and starting models, and selects among the cells."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from makelm.study.builder import Builder
from makelm.study.fan_out import Cell
from makelm.study.runs import RESULT_COLUMNS, Labels, Model, Run, describe
from makelm.study.steps import Kind, Step, Stored

SELECT = Kind(
    "select", "evaluate", 1, "makelm.evaluation.selection:select_best", "select_best",
    light=True, batched=True,
)  # fmt: skip


@dataclass(frozen=True)
class Criterion:
    split: str
    metric: str
    maximize: bool


VALIDATION_LOSS = Criterion("validation", "loss", maximize=False)


@dataclass(frozen=True)
class Trial:
    """One cell with one seed, from one starting model."""

    cell: Cell[Any]
    start: Model
    seed: int
    name: str


def by_replicates(models: Sequence[Model]) -> list[list[Model]]:
    """Groups of models that differ only in their seeds."""
    groups: dict[str, list[Model]] = {}
    for model in models:
        groups.setdefault(repr((model.name, model.arm, model.task)), []).append(model)
    return list(groups.values())


def require_same(cells: Sequence[Cell[Any]], fields: Sequence[str]) -> None:
    """Refuse a grid over settings that change what the cells are scored on."""
    for field in fields:
        for cell in cells[1:]:
            if getattr(cell.settings, field) != getattr(cells[0].settings, field):
                reason = f"cells that differ in '{field}' have no common score to select by"
                raise cell.error(field, f"{reason}. Move it from 'grid' to 'matrix'.")


def sweep(
    builder: Builder,
    cells: Sequence[Cell[Any]],
    starts: Sequence[Model],
    add_trial: Callable[[Trial], Step],
    *,
    task: str,
    columns: Sequence[tuple[str, str]],
    criterion: Criterion,
) -> list[Model]:
    """Add the runs of one arm from `starts` (replicates of one model); return the selected models.

    A trial saves its model in the folder `model`. From scratch, `starts` is one model named as
    the entry, without a source.
    """
    entry, first = cells[0].entry, starts[0]
    pretraining = entry.section == "pretrain"
    arm = joined_arm(first, cells[0])
    replicates = [
        (start, _joined_seeds(start.seeds, "pretrain_seed" if pretraining else "seed", seed), seed)
        for start in starts
        for seed in entry.fan_out.seeds
    ]
    title = entry.name if first.name == entry.name else f"{entry.name}: {first.name}"
    title += "" if pretraining else _on(task)
    trials = [
        [
            builder.name_model(
                add_trial(
                    Trial(cell, start, seed, f"{title} ({describe(arm | cell.grid | seeds)})")
                ),
                start,
            )
            for start, seeds, seed in replicates
        ]
        for cell in cells
    ]
    folders = [describe(seeds).replace(", ", ",") for _, seeds, _ in replicates]
    selection = None
    if len(cells) > 1:
        name = f"best cell of {title}" + (f" ({describe(arm)})" if arm else "")
        selection = _add_selection(builder, name, trials, folders, criterion).output()
    for cell, steps in zip(cells, trials, strict=True):
        grid = _as_columns(cell.grid, entry.name)
        for step, (_, seeds, _) in zip(steps, replicates, strict=True):
            model = entry.name if pretraining else first.name
            row = arm if first.name == model else {"start_model": first.name, **arm}
            run = Run(
                step.output(), entry.name, model, task, tuple(columns), row, grid, seeds, selection
            )
            builder.runs.append(run)
    made = arm if first.name == entry.name else {"start_model": first.name, **_as_start(arm, first)}
    return [
        Model(
            entry.name,
            Stored(selection.stage, selection.key, f"{folder}/model")
            if selection
            else step.output("model"),
            made,
            seeds,
            None if pretraining else task,
        )
        for step, folder, (_, seeds, _) in zip(trials[0], folders, replicates, strict=True)
    ]


def add_score(
    builder: Builder,
    cell: Cell[Any],
    model: Model,
    add_step: Callable[[str], Step],
    *,
    task: str,
    columns: Sequence[tuple[str, str]],
) -> None:
    """Add the run that scores `model` as it is. `add_step` takes the step's name."""
    entry, arm = cell.entry, joined_arm(model, cell)
    labels = arm | model.seeds
    name = f"{entry.name}: {model.name}{_on(task)}" + (f" ({describe(labels)})" if labels else "")
    step = builder.name_model(add_step(name), model).output()
    builder.runs.append(
        Run(step, entry.name, model.name, task, tuple(columns), arm, {}, model.seeds)
    )


def joined_arm(start: Model, cell: Cell[Any]) -> Labels:
    """The starting model's arm and the cell's own. An axis that both have is told apart by name."""
    own = _as_columns(cell.arm, cell.entry.name)
    return told_apart(start, {*own, *cell.grid}).arm | own


def told_apart(start: Model, taken: Collection[str]) -> Model:
    """`start`, with its name before each of its axes that is `taken`."""
    arm = {
        f"{start.name}.{name}" if name in taken else name: value
        for name, value in start.arm.items()
    }
    return replace(start, arm=arm)


def _on(task: str) -> str:
    """For a step's name. A run that covers a whole benchmark has no task to tell it by."""
    return "" if task == "all" else f" on {task}"


def _as_start(arm: Labels, start: Model) -> Labels:
    return {
        f"{start.name}.{name}" if name == "start_model" else name: value
        for name, value in arm.items()
    }


def _as_columns(labels: Labels, entry: str) -> Labels:
    return {
        f"{entry}.{name}" if name in RESULT_COLUMNS else name: value
        for name, value in labels.items()
    }


def _joined_seeds(inherited: dict[str, int], name: str, seed: int) -> dict[str, int]:
    """`inherited` with one more seed. An older seed of that name becomes `start_<name>`."""
    if name in inherited:
        others = {other: value for other, value in inherited.items() if other != name}
        inherited = _joined_seeds(others, f"start_{name}", inherited[name])
    return {**inherited, name: seed}


def _add_selection(
    builder: Builder, name: str, trials: list[list[Step]], folders: list[str], criterion: Criterion
) -> Step:
    # Sorted, so that the order of a grid's values changes neither the key nor who wins a tie.
    ordered = sorted(
        trials,
        key=lambda steps: (
            json.dumps({**steps[0].keyed_settings, "seed": 0}, sort_keys=True),
            min(step.key for step in steps),
        ),
    )
    inputs = {
        f"{index}/{folder}": step.output()
        for index, steps in enumerate(ordered)
        for folder, step in zip(folders, steps, strict=True)
    }
    return builder.add(SELECT, name, vars(criterion), inputs)
