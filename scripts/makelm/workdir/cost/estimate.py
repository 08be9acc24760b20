"""Estimates each step that a plan would run."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from makelm.files import read_json
from makelm.launch.profile import Profile
from makelm.store.plan import Plan
from makelm.store.store import PROGRESS
from makelm.study.resources import Resources
from makelm.study.steps import Step
from makelm.study.training import BUDGETS
from makelm.workdir.cost.nodes import UNUSABLE, Node, Nodes, Unknown
from makelm.workdir.cost.speeds import Speeds, count_devices, resources_of
from makelm.workdir.cost.work import Work, WorkCounter

# These change neither the tokens in an update nor the size of what is saved.
_FREE_OF_COST = {
    *BUDGETS, "seed", "learning_rate", "optimizer", "schedule", "weight_decay", "clip_grad_norm",
    "dropout", "kl", "model",
}  # fmt: skip
_MODEL_ROLES = ("model", "base", "optimizer", "schedule")
_TWINS_KEPT = 5
_RECORD_BYTES = 4_000
_BYTES_PER_POINT = 200
# Weights and Adam's two moments in fp32; two checkpoints are kept while a third is written.
_CHECKPOINT_BYTES_PER_PARAMETER = 3 * 12


@dataclass(frozen=True)
class Estimate:
    """None where a figure can't be told."""

    tokens: int | None = 0
    """To train on."""
    device: str | None = None
    """`gpu` or `cpu` (a core), for a step that runs a model."""
    device_hours: float | None = 0.0
    disk_bytes: int | None = 0
    checkpoint_bytes: int = 0
    """Held only while it trains."""
    basis: str = ""
    """Where the speed comes from, or why there is no estimate."""


@dataclass(frozen=True)
class Cost:
    steps: dict[str, Estimate]
    assumptions: list[str]


def estimate_cost(plan: Plan, profile: Profile) -> Cost:
    if not plan.todo:
        return Cost({}, [])
    estimator = _Estimator(plan, profile)
    steps = {key: estimator.estimate(step) for key, step in plan.todo.items()}
    return Cost(steps, list(estimator.assumptions))


class _Estimator:
    def __init__(self, plan: Plan, profile: Profile) -> None:
        self._plan, self._profile, self._nodes = plan, profile, Nodes(plan)
        self.assumptions: dict[str, None] = {}
        self._counter = WorkCounter(self._nodes, self.assumptions)
        # Its own counter, since what it assumes of finished steps is not the plan's concern.
        self._past = WorkCounter(self._nodes, {})
        finished = [node for node in self._nodes.finished if _ran_to_its_end(node)]
        self._speeds = Speeds(finished, self._past, profile.settings.gpu_type)
        self._twins: dict[str, list[Node]] = defaultdict(list)
        for node in finished:
            with suppress(*UNUSABLE):
                self._twins[self._likeness(node)].append(node)

    def estimate(self, step: Step) -> Estimate:
        node = self._nodes.planned(step)
        resources = self._profile.resources_for(step) if step.kind.distributed else None
        device = ("gpu" if resources.gpus else "cpu") if resources else None
        try:
            if resources:
                return replace(self._with_model(step, node, resources), device=device)
            return Estimate(disk_bytes=round(self._disk_without_model(step, node)))
        except Unknown as error:
            tokens = None if step.kind.stage in ("pretrain", "finetune") else 0
            return Estimate(tokens, device, None if device else 0.0, None, basis=str(error))

    def _disk_without_model(self, step: Step, node: Node) -> float:
        if earlier := self._plan.manifests.get(step.key):
            return sum(output["bytes"] for output in earlier.outputs.values()) + _RECORD_BYTES
        if step.kind.stage == "download":
            raise Unknown("a download's size isn't known offline")
        if step.kind.name in self._counter.kinds:
            return self._counter.count(node).disk_bytes + _RECORD_BYTES
        return _RECORD_BYTES

    def _with_model(self, step: Step, node: Node, resources: Resources) -> Estimate:
        twins = self._twins.get(self._likeness(node), [])[:_TWINS_KEPT]
        # The clock of a step that ran in parts covers only its last job.
        is_whole = not step.kind.part_function
        if step.kind.stage == "evaluate" and is_whole and (same := _scored_alike(twins, resources)):
            return same
        work = self._counter.count(node, twins[0] if twins else None)
        speed = self._speeds.of(node, work, resources)
        basis, overhead = speed.basis, speed.overhead_seconds if work.flops_per_token else 0.0
        if hours := node.settings.get("hours"):
            seconds = 3600 * hours * (count_devices(resources) or speed.devices or 1)
            work = replace(work, tokens=seconds * speed.flops_per_second / work.flops_per_token)
        else:
            seconds = work.flops / speed.flops_per_second
        left = self._share_left(step)
        disk = twins[0].output_bytes if twins else work.disk_bytes
        return Estimate(
            round(left * work.tokens), None, (left * seconds + overhead) / 3600,
            round(disk + _RECORD_BYTES + _BYTES_PER_POINT * _points(node, work)),
            _CHECKPOINT_BYTES_PER_PARAMETER * work.parameters, basis,
        )  # fmt: skip

    def _likeness(self, node: Node) -> str:
        """The same for steps that read the same data in the same way, with models of one size."""
        settings = {k: v for k, v in node.keyed_settings.items() if k not in _FREE_OF_COST}
        inputs = {k: v for k, v in node.inputs.items() if k not in _MODEL_ROLES}
        size = self._past.models.of(node)
        return json.dumps([node.kind, settings, inputs, size], sort_keys=True, default=str)

    def _share_left(self, step: Step) -> float:
        """Of a run that was stopped, or is going."""
        if step.key not in self._plan.outdated:
            with suppress(OSError, ValueError, KeyError, ZeroDivisionError):
                progress: Any = read_json(self._plan.store.folder(step.output()) / PROGRESS)
                left = progress["seconds_left"]
                return float(left / (progress["seconds"] + left))
        return 1.0


def _ran_to_its_end(node: Node) -> bool:
    runs_model = node.stage == "pretrain" or "model" in node.inputs
    is_counted = node.stage == "evaluate" or bool(node.result.get("tokens"))
    return runs_model and is_counted and node.result.get("status", "ok") == "ok"


def _scored_alike(twins: list[Node], resources: Resources) -> Estimate | None:
    seconds = [
        twin.manifest.seconds * (count_devices(had) or 1)
        for twin in twins
        if twin.manifest and bool((had := resources_of(twin)).gpus) == bool(resources.gpus)
    ]
    if not seconds:
        return None
    return Estimate(
        device_hours=median(seconds) / 3600,
        disk_bytes=twins[0].output_bytes + _RECORD_BYTES,
        basis=f"measured: as long as '{twins[0].name}'",
    )


def _points(node: Node, work: Work) -> float:
    """On the loss curve."""
    interval = node.settings.get("log_interval") or min(100, max(1, work.updates // 100))
    return float(work.updates / interval)
