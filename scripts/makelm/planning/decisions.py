"""Steps that wait for a decision which only a run can make.

The graph is fixed before anything runs. So a trial that may be pruned has a *gate* among its
inputs, and one that takes another entry's hyperparameters has that entry's selection and a
*choice* for each outcome. Such a step has a key of its own, and is a twin of the plain step.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from makelm.planning.steps import Step

GATE, SELECTION = "gate", "hyperparameters"
DECIDING_ROLES = (GATE, SELECTION)
RUNG = "rung"
"""The setting of a trial that stops early: the share of its updates after which it does."""
PRUNED = "pruned"
"""The status of a step that a gate spared."""
CHOICES = "choices"
"""By the key of a trial that the selection may choose: the settings that follow from that."""
TAKEN = "taken"
"""Among a resolved step's settings: the `entry` that chose them, and the `grid`'s labels."""


def with_choices(steps: Mapping[str, Step], labels: Mapping[str, dict[str, Any]]) -> Step:
    """One step that can become any of `steps`. Its key is still that of one of them."""
    base = steps[min(steps)]

    def changes(own: dict[str, Any], usual: dict[str, Any]) -> dict[str, Any]:
        return {name: own.get(name) for name in own | usual if own.get(name) != usual.get(name)}

    keyed = {key: changes(one.keyed_settings, base.keyed_settings) for key, one in steps.items()}
    choices = {
        key: changes(one.settings, base.settings) | {TAKEN: labels[key]}
        for key, one in steps.items()
    }
    return replace(
        base,
        settings=base.settings | {CHOICES: choices},
        keyed_settings=base.keyed_settings | {CHOICES: keyed},
    )


def possible_forms(step: Step) -> list[Step]:
    """All that the step may turn out to be."""
    return [_chosen(step, key) for key in step.settings.get(CHOICES, ())] or [step]


def resolved(step: Step, selection: Mapping[str, Any]) -> Step:
    """The step with the settings that follow from this result of its selection."""
    return _chosen(step, min(step.settings[CHOICES].keys() & selection["chosen"].values()))


def _chosen(step: Step, key: str) -> Step:
    settings, keyed = dict(step.settings), dict(step.keyed_settings)
    settings |= settings.pop(CHOICES)[key]
    for name, value in keyed.pop(CHOICES)[key].items():
        keyed[name] = value
        if value is None:
            del keyed[name]
    return replace(step, settings=settings, keyed_settings=keyed)
