"""Crosses an arm's grid with its seeds and starting models, and selects the best configuration."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config
from makelm.planning.runs import RESULT_COLUMNS, Labels, Model, Run, describe, split_arm
from makelm.planning.selection import SELECT as SELECT
from makelm.planning.selection import Criterion as Criterion
from makelm.planning.selection import (
    Draft,
    Tuned,
    add_halving,
    add_selection,
    add_taking,
    find_tuned,
)
from makelm.planning.steps import Step, Stored

VALIDATION_LOSS = Criterion("validation", "loss", maximize=False)


@dataclass(frozen=True)
class Trial:
    """One configuration with one seed, from one starting model."""

    config: Config[Any]
    start: Model
    seed: int
    name: str


def by_replicates(models: Sequence[Model]) -> list[list[Model]]:
    """Groups of models that differ only in their seeds."""
    groups: dict[str, list[Model]] = {}
    for model in models:
        groups.setdefault(repr((model.name, model.arm, model.task)), []).append(model)
    return list(groups.values())


def require_same(configs: Sequence[Config[Any]], fields: Sequence[str]) -> None:
    """Refuse a grid over settings that change what the configurations are scored on."""
    for field in fields:
        for config in configs[1:]:
            if getattr(config.settings, field) != getattr(configs[0].settings, field):
                reason = (
                    f"configurations that differ in '{field}' have no common score to select by"
                )
                raise config.error(field, f"{reason}. Move it from 'grid' to 'matrix'.")


def sweep(
    builder: Builder,
    configs: Sequence[Config[Any]],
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
    entry, first = configs[0].entry, starts[0]
    pretraining = entry.section == "pretrain"
    arm = joined_arm(first, configs[0])
    replicates = _replicates(configs[0], starts)
    title = entry.name if first.name == entry.name else f"{entry.name}: {first.name}"
    title += "" if pretraining else _on(task)
    folders = [describe(seeds).replace(", ", ",") for _, seeds, _ in replicates]
    whole = title + (f" ({describe(arm)})" if arm else "")
    labels = arm if pretraining else {"model": first.name, "task": task, **arm}

    def add_named(trial: Trial) -> Step:
        return builder.name_model(add_trial(trial), trial.start)

    def adders(config: Config[Any]) -> list[Callable[[], Step]]:
        """For each replicate."""
        return [
            partial(
                add_named,
                Trial(config, start, seed, f"{title} ({describe(arm | config.grid | seeds)})"),
            )
            for start, seeds, seed in replicates
        ]

    if entry.fan_out.hyperparameters_from:
        trials = [_taking_trials(builder, configs, labels, adders)]
    elif entry.fan_out.prune and len(configs) > 1:
        drafts = [[Draft.of(builder, add) for add in adders(config)] for config in configs]
        trials = add_halving(builder, configs, drafts, whole, folders, criterion)
    else:
        trials = [[add() for add in adders(config)] for config in configs]
    selection = None
    if len(configs) > 1:
        name = f"best configuration of {whole}"
        selection = add_selection(builder, name, trials, folders, vars(criterion))[0].output()
    by_key = {steps[0].key: config for config, steps in zip(configs, trials, strict=True)}
    builder.memo.setdefault(("tuned", entry.name), []).append(Tuned(labels, selection, by_key))
    for config, steps in zip(configs, trials, strict=True):
        grid = _as_columns(config.grid, entry.name)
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
            sort=step.kind.produces,
        )
        for step, folder, (_, seeds, _) in zip(trials[0], folders, replicates, strict=True)
    ]


def _taking_trials(
    builder: Builder,
    configs: Sequence[Config[Any]],
    labels: Labels,
    adders: Callable[[Config[Any]], list[Callable[[], Step]]],
) -> list[Step]:
    """For each replicate, the trial that takes its hyperparameters from another entry."""
    config, entry = configs[0], configs[0].entry
    if config.grid:
        message = "the entry has a 'grid' of its own. Remove one of the two."
        raise entry.document.error((*entry.address, "hyperparameters_from"), message)
    tuned = find_tuned(builder, config, labels)
    drafts = {
        key: [Draft.of(builder, add) for add in adders(config.with_grid_of(theirs))]
        for key, theirs in tuned.configs.items()
    }
    return [
        add_taking(builder, config, tuned, dict(zip(drafts, replicate, strict=True)))
        for replicate in zip(*drafts.values(), strict=True)
    ]


def _replicates(
    config: Config[Any], starts: Sequence[Model]
) -> list[tuple[Model, dict[str, int], int]]:
    """Each starting model, with the seeds that label a run from it and that run's own."""
    entry = config.entry
    seeds, is_paired = entry.fan_out.seeds, entry.fan_out.pair_seeds
    name = "pretrain_seed" if entry.section == "pretrain" else "seed"
    has_seeds = name == "pretrain_seed" and name in starts[0].seeds
    if is_paired is None:
        is_paired = has_seeds and bool(split_arm(config.settings.model.checkpoint)[1])
    if not is_paired:
        return [
            (start, _joined_seeds(start.seeds, name, seed), seed)
            for start in starts
            for seed in seeds
        ]
    if not has_seeds:
        message = "it is for a run that continues a 'pretrain' entry. Remove it."
        raise entry.document.error((*entry.address, "pair_seeds"), message)
    if "seeds" in entry.raw:
        if lacking := set(seeds) - {start.seeds[name] for start in starts}:
            hint = "Remove it here, or set 'pair_seeds: false'."
            message = f"'{starts[0].name}' has no seed {min(lacking)} to pair with. {hint}"
            raise entry.document.error((*entry.address, "seeds"), message)
        starts = [start for start in starts if start.seeds[name] in seeds]
    return [(start, start.seeds, start.seeds[name]) for start in starts]


def add_score(
    builder: Builder,
    config: Config[Any],
    model: Model,
    add_step: Callable[[str], Step],
    *,
    task: str,
    columns: Sequence[tuple[str, str]],
) -> None:
    """Add the run that scores `model` as it is. `add_step` takes the step's name."""
    entry, arm = config.entry, joined_arm(model, config)
    labels = arm | model.seeds
    name = f"{entry.name}: {model.name}{_on(task)}" + (f" ({describe(labels)})" if labels else "")
    step = builder.name_model(add_step(name), model).output()
    builder.runs.append(
        Run(step, entry.name, model.name, task, tuple(columns), arm, {}, model.seeds)
    )


def joined_arm(start: Model, config: Config[Any]) -> Labels:
    """The starting model's arm and this one. An axis that both have is told apart by name."""
    own = _as_columns(config.arm, config.entry.name)
    return told_apart(start, {*own, *config.grid}).arm | own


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
