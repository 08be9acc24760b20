"""Deals the missing steps out to jobs: several small steps to one, or one large step to several."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from makelm.launch.profile import Profile
from makelm.store.plan import Plan
from makelm.study.resources import Resources
from makelm.study.steps import Local, Requirement, Step

_MAX_TRIALS_PER_JOB = 50
_MAX_LIGHT_STEPS_PER_JOB = 500
# Below this, starting another job costs more than it saves.
_BYTES_PER_PART = 4 * 1024**2


@dataclass
class Job:
    name: str
    rule: str
    steps: list[Step]
    resources: Resources
    parents: list[str] = field(default_factory=list)
    """The jobs that must end first."""
    part: tuple[int, int] | None = None
    """Which of how many, for a job that does part of its step."""
    checks: dict[str, list[Requirement]] = field(default_factory=dict)
    """By the key of a download: what later steps require of it."""
    tracking: dict[str, Any] = field(default_factory=dict)


JOB = TypeAdapter(Job)


def make_jobs(plan: Plan, profile: Profile, cores: int) -> list[Job]:
    """Jobs for the plan's missing steps, parents first. `cores` is what runs at the same time."""
    jobs: list[Job] = []
    job_of: dict[str, Job] = {}
    tracking = plan.graph.study.tracking.model_dump(mode="json")

    def add(rule: str, steps: list[Step], resources: Resources) -> Job:
        parents = {
            job_of[parent.key].name: None
            for step in steps
            for parent in step.parents
            if parent.key in job_of
        }
        jobs.append(
            Job(str(len(jobs) + 1), rule, steps, resources, list(parents), tracking=tracking)
        )
        return jobs[-1]

    for resources, steps in _batches(plan, profile, cores):
        kind = steps[0].kind
        parts = []
        if kind.part_rule and (count := _num_parts(steps[0], resources, cores)) > 1:
            parts = [add(kind.part_rule, steps, resources) for _ in range(count)]
        for index, part in enumerate(parts):
            part.part = (index, len(parts))
        job = add(kind.rule, steps, resources)
        job.parents += [part.name for part in parts]
        job_of |= {step.key: job for step in steps}
    _attach_checks(plan, job_of)
    return jobs


def _batches(plan: Plan, profile: Profile, cores: int) -> list[tuple[Resources, list[Step]]]:
    # Counted over the whole study, so that a resumed run gets the threads, and with them the
    # rounding, of the run that it continues.
    rule_sizes = Counter(step.kind.rule for step in plan.graph.steps.values())
    resources: dict[tuple[str, str], Resources] = {}
    depths: dict[str, int] = {}
    groups: dict[tuple[Any, ...], list[Step]] = defaultdict(list)
    for step in plan.todo.values():
        kind = step.kind
        # Steps of one depth never depend on each other, so their jobs form no circle.
        depths[step.key] = 1 + max(
            (depths.get(parent.key, 0) for parent in step.parents), default=0
        )
        if (kind.rule, step.entry) not in resources:
            given = profile.resources_for(step)
            share = max(1, cores // rule_sizes[kind.rule]) if kind.distributed else 1
            threads = 1 if kind.light else given.threads or share
            resources[kind.rule, step.entry] = given.model_copy(update={"threads": threads})
        together = None if kind.batched else step.key
        groups[depths[step.key], kind.rule, resources[kind.rule, step.entry], together].append(step)
    batches = []
    for (_, _, given, _), steps in sorted(groups.items(), key=lambda group: group[0][0]):
        count = _num_jobs(steps, profile, max(1, cores // given.threads))
        batches += [(given, steps[index::count]) for index in range(count)]
    return batches


def _num_jobs(steps: list[Step], profile: Profile, slots: int) -> int:
    if steps[0].kind.light:
        return math.ceil(len(steps) / _MAX_LIGHT_STEPS_PER_JOB)
    if profile.settings.trials_per_job:
        return math.ceil(len(steps) / profile.settings.trials_per_job)
    rounds = math.ceil(len(steps) / (slots * _MAX_TRIALS_PER_JOB))
    return min(len(steps), rounds * slots)


def _num_parts(step: Step, resources: Resources, cores: int) -> int:
    if resources.jobs:
        return resources.jobs
    sources = list(step.inputs.values())
    if isinstance(sources[0], Local):
        return min(cores, math.ceil(sources[0].size_bytes / _BYTES_PER_PART))
    return cores


def _attach_checks(plan: Plan, job_of: dict[str, Job]) -> None:
    for step in plan.todo.values():
        for requirement in step.requirements:
            source = step.inputs[requirement.role]
            if (
                not isinstance(source, Local)
                and source.stage == "download"
                and source.key in job_of
            ):
                checks = job_of[source.key].checks.setdefault(source.key, [])
                if requirement not in checks:
                    checks.append(requirement)
