"""Groups the missing steps into jobs: several small steps to one, or one large step to several."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from makelm.config.resources import Resources
from makelm.launch.gpus import GpuGroups, jobs_at_once
from makelm.launch.profile import Profile
from makelm.planning.steps import Local, Requirement, Step
from makelm.planning.trunks import trunk_of
from makelm.store.plan import Plan
from makelm.store.unusable import Doubt

_MAX_TRIALS_PER_JOB = 50
_MAX_LIGHT_STEPS_PER_JOB = 500
# Below this, starting another job costs more than it saves.
_BYTES_PER_PART, _BYTES_PER_CLUSTER_PART = 4 * 1024**2, 1024**3
# For a download, whose size is not known yet.
_CLUSTER_PARTS = 4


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
    after_failures: bool = False
    """Steps of its launch have failed, so a report shows what there is, and is not stored."""
    doubts: dict[str, Doubt] | None = None
    """For the report of a launch under `--only`, which may leave wrong results in the store."""
    study: str = ""
    """For the report: the study's file."""

    @property
    def label(self) -> str:
        more = f" and {len(self.steps) - 1} more" if len(self.steps) > 1 else ""
        part = f" (part {self.part[0] + 1} of {self.part[1]})" if self.part else ""
        return self.steps[0].name + more + part


@dataclass(frozen=True)
class Capacity:
    """What can run at the same time."""

    cores: int
    """On a cluster, the number of jobs."""
    is_cluster: bool = False
    gpu_groups: GpuGroups = field(default_factory=list)

    def threads(self, resources: Resources, alike: int) -> int:
        """For each process of a job, when `alike` such jobs would share this machine."""
        if resources.threads or self.is_cluster:
            return resources.threads or 1
        sharing = min(alike, self._gpu_slots(resources) or alike)
        return max(1, self.cores // (sharing * resources.local_ranks))

    def slots(self, resources: Resources) -> int:
        if self.is_cluster:
            return self.cores
        by_cores = max(1, self.cores // ((resources.threads or 1) * resources.local_ranks))
        return min(by_cores, self._gpu_slots(resources) or by_cores)

    def _gpu_slots(self, resources: Resources) -> int:
        if not self.gpu_groups or not resources.gpus:
            return 0
        return jobs_at_once(self.gpu_groups, resources.gpus) * resources.jobs_per_gpu


JOB = TypeAdapter(Job)


def make_jobs(plan: Plan, profile: Profile, capacity: Capacity) -> list[Job]:
    """Jobs for the plan's missing steps, parents first."""
    jobs: list[Job] = []
    job_of: dict[str, Job] = {}
    tracking = plan.graph.study.tracking.model_dump(mode="json")

    def add(rule: str, steps: list[Step], resources: Resources) -> Job:
        earlier = (key for step in steps for key in _comes_after(plan, step))
        parents = {job_of[key].name: None for key in earlier if key in job_of}
        jobs.append(
            Job(str(len(jobs) + 1), rule, steps, resources, list(parents), tracking=tracking)
        )
        return jobs[-1]

    for resources, steps in _batches(plan, profile, capacity):
        kind = steps[0].kind
        parts = []
        if kind.part_rule and (count := _num_parts(steps[0], resources, capacity)) > 1:
            alone = {"nodes": 1, "ranks_per_node": None, "gpus": min(1, resources.gpus)}
            each = resources.model_copy(update=alone).with_memory_for_its_ranks()
            parts = [add(kind.part_rule, steps, each) for _ in range(count)]
        for index, part in enumerate(parts):
            part.part = (index, len(parts))
        job = add(kind.rule, steps, resources)
        job.parents += [part.name for part in parts]
        job_of |= {step.key: job for step in steps}
    _attach_checks(plan, job_of)
    if report := job_of.get(plan.graph.report.key):
        report.study = str(plan.graph.document.path)
        if plan.is_partial:
            report.doubts = {k: one for k, one in plan.doubts.items() if k != report.steps[0].key}
    return jobs


def _comes_after(plan: Plan, step: Step) -> list[str]:
    keys = [parent.key for parent in step.parents]
    return [*keys, plan.waits[step.key]] if step.key in plan.waits else keys


def _batches(
    plan: Plan, profile: Profile, capacity: Capacity
) -> list[tuple[Resources, list[Step]]]:
    # Counted over the whole study, so that a resumed run gets the threads, and with them the
    # rounding, of the run that it continues. A trunk's runs take turns, and count once.
    lanes = {trunk_of(step) or key: step for key, step in plan.graph.steps.items()}
    rule_sizes = Counter(step.kind.rule for step in lanes.values())
    resources: dict[tuple[Any, ...], Resources] = {}
    depths: dict[str, int] = {}
    groups: dict[tuple[Any, ...], list[Step]] = defaultdict(list)
    for step in plan.todo.values():
        kind = step.kind
        # Steps of one depth never depend on each other, so their jobs form no circle.
        depths[step.key] = 1 + max(
            (depths.get(key, 0) for key in _comes_after(plan, step)), default=0
        )
        if (alike := _resource_key(step)) not in resources:
            given = profile.resources_for(step)
            if kind.distributed:
                threads = capacity.threads(given, rule_sizes[kind.rule])
            else:
                threads = 1 if kind.light else given.threads or 1
            resources[alike] = given.model_copy(update={"threads": threads})
        together = None if kind.batched else step.key
        groups[depths[step.key], kind.rule, resources[alike], together].append(step)
    batches = []
    for (_, _, given, _), steps in sorted(groups.items(), key=lambda group: group[0][0]):
        count = _num_jobs(steps, profile, capacity.slots(given))
        batches += [(given, steps[index::count]) for index in range(count)]
    return batches


def requests(plan: Plan, profile: Profile) -> list[tuple[str, Resources]]:
    """What the missing steps ask for, each with the name of one of them."""
    heavy = (step for step in reversed(plan.todo.values()) if not step.kind.light)
    steps = {_resource_key(step): step for step in heavy}
    return [(step.name, profile.resources_for(step)) for step in steps.values()]


def _resource_key(step: Step) -> tuple[Any, ...]:
    """The fields that resource rules match on."""
    return step.kind.name, step.entry, step.model, step.settings.get("method")


def _num_jobs(steps: list[Step], profile: Profile, slots: int) -> int:
    if steps[0].kind.light:
        return math.ceil(len(steps) / _MAX_LIGHT_STEPS_PER_JOB)
    if profile.settings.trials_per_job:
        return math.ceil(len(steps) / profile.settings.trials_per_job)
    rounds = math.ceil(len(steps) / (slots * _MAX_TRIALS_PER_JOB))
    return min(len(steps), rounds * slots)


def _num_parts(step: Step, resources: Resources, capacity: Capacity) -> int:
    if resources.jobs or step.kind.distributed:
        return resources.jobs or 1
    source = next(iter(step.inputs.values()))
    if isinstance(source, Local):
        size = _BYTES_PER_CLUSTER_PART if capacity.is_cluster else _BYTES_PER_PART
        return min(capacity.cores, math.ceil(source.size_bytes / size))
    return min(capacity.cores, _CLUSTER_PARTS) if capacity.is_cluster else capacity.cores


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
