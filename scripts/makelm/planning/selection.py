"""The steps that choose among a grid's configurations: at its end, early, or for another entry."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from makelm.errors import UserError, suggest
from makelm.planning.builder import Builder
from makelm.planning.decisions import GATE, RUNG, SELECTION, with_choices
from makelm.planning.fan_out import Config
from makelm.planning.runs import Labels, describe, in_arm, split_arm
from makelm.planning.steps import Input, Step, StepType, Stored, identities_of, key_of

SELECT = StepType(
    "select", "evaluate", 1, "makelm.training.selection:select_best", "select_best",
    light=True, batched=True,
)  # fmt: skip


@dataclass(frozen=True)
class Criterion:
    split: str
    metric: str
    maximize: bool


@dataclass(frozen=True)
class Draft:
    """A trial as its benchmark planned it, taken out of the graph to come back changed."""

    training: Step
    scoring: list[Step]
    """The steps that score its model, if it doesn't itself. Parents first."""

    @classmethod
    def of(cls, builder: Builder, add_trial: Callable[[], Step]) -> "Draft":
        with builder.drafting() as drafts:
            steps = _from_training(builder, add_trial())
            drafts += steps
        return cls(steps[0], steps[1:])

    def add(self, builder: Builder, training: Step, inputs: dict[str, Input]) -> Step:
        """Add it with this training step and these further inputs. Returns its last step."""
        last = _add_changed(builder, training, inputs)
        keys = {self.training.key: last.key}
        for step in self.scoring:
            moved: dict[str, Input] = {
                role: replace(source, key=keys[source.key])
                for role, source in step.inputs.items()
                if isinstance(source, Stored) and source.key in keys
            }
            last = _add_changed(builder, step, moved)
            keys[step.key] = last.key
        return last


def _from_training(builder: Builder, last: Step) -> list[Step]:
    """The training step that `last` scores, and those between."""
    if last.kind.stage != "evaluate":
        return [last]
    parents = (builder.steps[source.key] for source in last.parents)
    made = (step for step in parents if step.kind.stage in ("finetune", "evaluate"))
    # An adapter's base was trained too, but by an earlier trial.
    base = last.inputs.get("base")
    own = (step for step in made if not (isinstance(base, Stored) and step.key == base.key))
    steps = [step for parent in own for step in _from_training(builder, parent)]
    return [*{step.key: step for step in steps}.values(), last]


def _add_changed(builder: Builder, step: Step, inputs: dict[str, Input]) -> Step:
    inputs = step.inputs | inputs
    key = key_of(step.kind, step.keyed_settings, identities_of(inputs))
    return builder.put(replace(step, key=key, inputs=inputs))


def add_selection(
    builder: Builder,
    name: str,
    trials: Sequence[Sequence[Step]],
    folders: Sequence[str],
    settings: dict[str, Any],
) -> tuple[Step, list[int]]:
    """The step, and the number under which it knows each configuration."""
    # Sorted, so that the order of a grid's values changes neither the key nor who wins a tie.
    order = sorted(
        range(len(trials)),
        key=lambda index: (
            json.dumps({**trials[index][0].keyed_settings, "seed": 0}, sort_keys=True),
            min(step.key for step in trials[index]),
        ),
    )
    inputs = {
        f"{number}/{folder}": step.output()
        for number, index in enumerate(order)
        for folder, step in zip(folders, trials[index], strict=True)
    }
    numbers = sorted(range(len(order)), key=order.__getitem__)
    return builder.add(SELECT, name, settings, inputs), numbers


def rungs_of(count: int, factor: int, limit: int | None) -> list[tuple[float, int]]:
    """For each rung, the share of the updates and how many configurations go on after it."""
    rungs = 1
    while factor ** (rungs + 1) <= count and rungs != limit:
        rungs += 1
    return [
        (1 / factor ** (rungs - rung), math.ceil(count / factor ** (rung + 1)))
        for rung in range(rungs)
    ]


def add_halving(
    builder: Builder,
    configs: Sequence[Config[Any]],
    drafts: Sequence[Sequence[Draft]],
    title: str,
    folders: Sequence[str],
    criterion: Criterion,
) -> list[list[Step]]:
    """Successive halving (Jamieson and Talwalkar, 2016). Returns each configuration's trials.

    A rung is the trial itself, on its whole schedule, stopped early and scored.
    """
    pruning = configs[0].entry.fan_out.prune
    assert pruning
    for config in configs:
        if config.settings.hours:
            raise config.error("hours", "'prune' needs to know the steps. Use another budget.")
    gates: list[dict[str, Input]] = [{} for _ in drafts]
    for share, keep in rungs_of(len(drafts), pruning.factor, pruning.rungs):
        rungs = [
            [_add_changed(builder, _stopped_at(draft.training, share), gate) for draft in own]
            for own, gate in zip(drafts, gates, strict=True)
        ]
        name = f"best {keep} after {share:.0%} of {title}"
        settings = vars(criterion) | {"keep": keep, "after": share}
        step, numbers = add_selection(builder, name, rungs, folders, settings)
        gates = [{GATE: step.output(str(number))} for number in numbers]
    return [
        [draft.add(builder, draft.training, gate) for draft in own]
        for own, gate in zip(drafts, gates, strict=True)
    ]


def _stopped_at(step: Step, share: float) -> Step:
    return replace(
        step,
        name=f"{step.name} to {share:.0%}",
        settings=step.settings | {RUNG: share},
        keyed_settings=step.keyed_settings | {RUNG: share},
    )


@dataclass(frozen=True)
class Tuned:
    """One arm's grid, as another entry can take it."""

    labels: Labels
    """The arm, with its `model` and `task` in fine-tuning."""
    selection: Stored | None
    configs: dict[str, Config[Any]]
    """By the key of their first trial."""


def find_tuned(builder: Builder, config: Config[Any], labels: Labels) -> Tuned:
    """The grid that `hyperparameters_from` names for the arm with these labels."""
    entry = config.entry
    name, levels = split_arm(entry.fan_out.hyperparameters_from or "")

    def error(message: str) -> UserError:
        return entry.document.error((*entry.address, "hyperparameters_from"), message)

    others = [one.name for one in builder.entries.values() if one.section == entry.section]
    if name not in others:
        raise error(f"'{name}' is no entry under {entry.section}. {suggest(name, others)}")
    builder.models_of(name)
    found: list[Tuned] = builder.memo.get(("tuned", name), [])
    theirs = [one.labels for one in found]
    alike = {axis: labels[axis] for axis in labels if theirs and all(axis in on for on in theirs)}
    for axis in alike.keys() & {"model", "task"}:
        if len({each[axis] for each in theirs}) == 1:
            del alike[axis]  # Tuning on one model or task for others is the point.
    try:
        found = in_arm(found, lambda one: one.labels, alike | levels)
    except UserError as problem:
        raise error(f"'{name}': {problem} Name the arm to take as {name}/AXIS=LEVEL.") from None
    if len(found) > 1:
        first, second = (one.labels for one in found[:2])
        axis = next(axis for axis in first | second if first.get(axis) != second.get(axis))
        hint = f"Name one, as in {name}/{axis}={first.get(axis)}."
        raise error(f"{len(found)} arms of '{name}' fit {describe(labels) or 'this entry'}. {hint}")
    if not (found and found[0].selection):
        raise error(f"'{name}' selects nothing for {describe(labels) or 'it'}. Give it a 'grid'.")
    for tried in found[0].configs.values():
        _require_own_arm(config, tried)
    return found[0]


def _require_own_arm(config: Config[Any], theirs: Config[Any]) -> None:
    """Refuse a grid that replaces what the matrix sets, even by another name for that setting."""
    entry, taking = config.entry, config.with_grid_of(theirs)
    for axis in entry.matrix:
        own = tuple(axis.by_label[repr(config.arm[axis.name])])
        again = entry.config(type(config.settings), taking.overrides, own, config.arm, config.grid)
        if again.settings != taking.settings:
            message = f"the grid of '{theirs.entry.name}' sets this too. Set it in one place."
            raise entry.document.error(axis.origin, message)


def add_taking(
    builder: Builder, config: Config[Any], tuned: Tuned, drafts: dict[str, Draft]
) -> Step:
    """The trial that becomes the one of `drafts` which the selection chooses."""
    assert tuned.selection
    steps = {key: draft.training for key, draft in drafts.items()}
    first = drafts[min(drafts)]

    def apart_from_training(draft: Draft) -> object:
        return draft.training.inputs, [step.keyed_settings for step in draft.scoring]

    if any(apart_from_training(draft) != apart_from_training(first) for draft in drafts.values()):
        message = "that grid varies what a run reads or how it is scored. Move that to 'matrix'."
        raise config.entry.document.error((*config.entry.address, "hyperparameters_from"), message)
    labels = {
        key: {"entry": theirs.entry.name, "grid": theirs.grid}
        for key, theirs in tuned.configs.items()
    }
    return first.add(builder, with_choices(steps, labels), {SELECTION: tuned.selection})
