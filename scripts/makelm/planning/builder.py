"""Collects the steps, runs and tables that entries plan."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from makelm.config.schema import Study
from makelm.config.settings import Settings
from makelm.planning.content import ContentCache
from makelm.planning.fan_out import MAX_TRIALS, Entry
from makelm.planning.model_checks import enforce
from makelm.planning.pins import (
    PinnedDocument,
    pin_revision,
)
from makelm.planning.runs import Model, Run, Table
from makelm.planning.steps import Input, Local, Requirement, Step, StepType, make_step

log = logging.getLogger(__name__)


@dataclass
class Builder:
    document: PinnedDocument
    study: Study
    content: ContentCache
    entries: dict[str, Entry]
    plan_entry: Callable[["Builder", Entry], list[Model]]
    steps: dict[str, Step] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    memo: dict[Any, Any] = field(default_factory=dict)
    """For planners to remember what many trials share, such as a folder's listing."""
    made: dict[str, list[Model]] = field(default_factory=dict)
    _planning: list[Entry] = field(default_factory=list)
    enabled_keys: set[str] = field(default_factory=set)

    def add(
        self,
        kind: StepType,
        name: str,
        settings: Settings | Mapping[str, Any],
        inputs: Mapping[str, Input] | None = None,
        *,
        extra: Mapping[str, Any] | None = None,
        requirements: tuple[Requirement, ...] = (),
    ) -> Step:
        """Add a step, or find that another entry already asked for the same one."""
        entry = self._planning[-1]
        step = make_step(
            kind, name, settings, inputs, extra=extra, entry=entry.name, requirements=requirements
        )
        return self.put(pin_revision(step, self.study.pins))

    def put(self, step: Step) -> Step:
        """As `add`, for a step that is made already."""
        entry, requirements = self._planning[-1], step.requirements
        for requirement in requirements:
            source = step.inputs[requirement.role]
            checked = (requirement.function, source, repr(requirement.arguments))
            if isinstance(source, Local) and checked not in self.memo:
                enforce(requirement, Path(source.root))
                self.memo[checked] = True
        if entry.fan_out.enabled:
            self.enabled_keys.add(step.key)
        if len(self.steps) > 2 * MAX_TRIALS:
            message = f"the study has over {2 * MAX_TRIALS:,} steps. Split it into several files."
            raise self.document.error(entry.address, message)
        known = self.steps.setdefault(step.key, step)
        if further := [need for need in requirements if need not in known.requirements]:
            known = replace(known, requirements=(*known.requirements, *further))
            self.steps[step.key] = known
        return known

    @contextmanager
    def drafting(self) -> Iterator[list[Step]]:
        """Steps put in the list leave the graph again, unless they were in it before."""
        known, drafts = len(self.steps), list[Step]()
        yield drafts
        new = set(islice(reversed(self.steps), len(self.steps) - known))
        for key in new & {step.key for step in drafts}:
            del self.steps[key]
            self.enabled_keys.discard(key)

    def name_model(self, step: Step, model: Model) -> Step:
        self.steps[step.key] = replace(self.steps[step.key], model=model.name)
        return self.steps[step.key]

    def warn(self, message: str) -> None:
        if ("warning", message) not in self.memo:
            self.memo["warning", message] = True
            log.warning("Warning: %s", message)

    def is_planned(self, name: str) -> bool:
        return name in self.made

    def models_of(self, name: str) -> list[Model]:
        """The models that an entry makes. Plans the entry, if that hasn't happened yet."""
        entry = self.entries[name]
        if name not in self.made:
            names = [other.name for other in self._planning]
            if name in names:
                circle = " -> ".join([*names[names.index(name) :], name])
                message = f"entries start from each other in a circle: {circle}. Break it."
                raise self.document.error(entry.address, message)
            self._planning.append(entry)
            self.made[name] = self.plan_entry(self, entry)
            self._planning.pop()
        return self.made[name]
