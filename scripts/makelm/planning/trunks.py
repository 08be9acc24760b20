"""Which runs share a trunk, and in what order they go.

Under `wsd` the updates before the cooldown don't depend on the budget. So a run leaves its
checkpoint where its cooldown begins, and a longer one goes on from there. No key shows this: each
run has the key, and the outputs, of that run made alone.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from makelm.config.training import BUDGETS, Schedule
from makelm.planning.decisions import DECIDING_ROLES, RUNG
from makelm.planning.steps import Step, identities_of, key_of

_AFTER_THE_TRUNK = ("cooldown_fraction", "cooldown_shape", "min_learning_rate")


def has_trunk(schedule: Schedule) -> bool:
    """Whether the rates before the cooldown are the same under any budget."""
    has_fixed_warmup = schedule.warmup_steps is not None or not schedule.warmup_fraction
    return schedule.kind == "wsd" and has_fixed_warmup and not schedule.decay_steps


def schedule_of(step: Step) -> Schedule:
    return Schedule.model_construct(**step.settings["schedule"])


def trunk_of(step: Step) -> str | None:
    """The name of the step's trunk, if it has one."""
    if not step.kind.shares_trunk or step.settings["hours"] or not has_trunk(schedule_of(step)):
        return None
    settings = _without(step.keyed_settings, (*BUDGETS, "snapshots", RUNG))
    settings["schedule"] = _without(settings["schedule"], _AFTER_THE_TRUNK)
    return _name(step, settings)


def rungs_trunk_of(step: Step) -> str | None:
    """The name of the trunk on which a trial's rungs leave their checkpoints."""
    is_training = step.kind.stage in ("pretrain", "finetune")
    return _name(step, _without(step.keyed_settings, [RUNG])) if is_training else None


def _name(step: Step, settings: dict[str, Any]) -> str:
    return key_of(step.kind, settings, identities_of(_without(step.inputs, DECIDING_ROLES)))


def order_branches(steps: dict[str, Step]) -> tuple[dict[str, Step], dict[str, str]]:
    """`steps`, still parents first, with each trunk's runs from short to long. Also, by key, the
    run that each should wait for."""
    groups: dict[object, list[Step]] = defaultdict(list)
    for key, step in steps.items():
        trunk = trunk_of(step)
        # With the same parents, none of a group can depend on another.
        parents = frozenset(parent.key for parent in step.parents)
        alike = (trunk, parents, step.settings.get(RUNG), _budget(step)[0]) if trunk else key
        groups[alike].append(step)
    for group in groups.values():
        if len(group) > 1:
            group.sort(key=lambda one: _budget(one)[1] * (1 - schedule_of(one).cooldown_fraction))
    ordered = {step.key: step for group in groups.values() for step in group}
    waits = {later.key: first.key for group in groups.values() for first, later in pairwise(group)}
    return ordered, waits


def _budget(step: Step) -> tuple[str, float]:
    """Its unit and amount. Other units than these two compare only once a run has begun."""
    settings = step.settings
    if settings["steps"]:
        return "tokens", settings["steps"] * settings["batch_size"] * settings["sequence_length"]
    return next((unit, settings[unit]) for unit in BUDGETS if settings[unit])


def _without(settings: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: settings[name] for name in settings.keys() - set(names)}
