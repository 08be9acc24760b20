"""Estimates each step that a plan would run, and puts the sum in words."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from makelm.config.resources import Resources
from makelm.config.training import BUDGETS, training_bytes_per_weight
from makelm.cost.nodes import NOT_FETCHED, UNUSABLE, Node, Nodes, Unknown
from makelm.cost.speeds import Speeds, count_devices, resources_of
from makelm.cost.work import Work, WorkCounter
from makelm.files import read_json
from makelm.launch.profile import Profile
from makelm.planning.decisions import (
    CHOICES,
    DECIDING_ROLES,
    GATE,
    PRUNED,
    RUNG,
    SELECTION,
    resolved,
)
from makelm.planning.selection import SELECT
from makelm.planning.steps import Step, Stored
from makelm.planning.trunks import rungs_trunk_of, schedule_of, trunk_of
from makelm.store.plan import Plan
from makelm.store.store import PROGRESS
from makelm.store.trunks import stored_updates, trunks_folder
from makelm.units import format_bytes, format_count, format_duration

# These change neither the tokens in an update nor the size of what is saved.
_FREE_OF_COST = {
    *BUDGETS, "seed", "learning_rate", "optimizer", "schedule", "weight_decay", "clip_grad_norm",
    "dropout", "kl", "model", RUNG, CHOICES,
}  # fmt: skip
_MODEL_ROLES = ("model", "base", "optimizer", "schedule", *DECIDING_ROLES)
_TWINS_KEPT = 5
_RECORD_BYTES = 4_000
_BYTES_PER_POINT = 200
# Weights and Adam's two moments in fp32; two checkpoints are kept while a third is written.
_CHECKPOINT_BYTES_PER_PARAMETER = 3 * 12
_MAX_NOTES = 6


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
    trunk_bytes: int = 0
    """Of `disk_bytes`: the checkpoints that it leaves for other steps."""
    inherited_tokens: int = 0
    """Beyond `tokens`: those that it takes over from another step."""
    overhead_hours: float = 0.0
    """Of `device_hours`: loading and saving."""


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
        self._points: dict[str, set[int]] = {}
        """By trunk: where it has checkpoints, or will have after the steps estimated so far."""
        self._has_stored_trunks = trunks_folder(plan.store).is_dir()
        self._chances: dict[str, float] = {}
        self._twins: dict[str, list[Node]] = defaultdict(list)
        for node in finished:
            with suppress(*UNUSABLE):
                self._twins[self._likeness(node)].append(node)

    def estimate(self, step: Step) -> Estimate:
        """Steps must come in the plan's order. One that may be pruned counts by its chance."""
        if selection := self._decision(step, SELECTION):
            step = resolved(step, selection)
        chance = self._chances[step.key] = self._chance(step)
        whole = self._estimate(step)
        if chance == 1:
            return whole
        counts = ("tokens", "disk_bytes", "trunk_bytes", "inherited_tokens")
        shares = {name: (n := getattr(whole, name)) and round(chance * n) for name in counts}
        hours = whole.device_hours and chance * whole.device_hours
        overhead = chance * whole.overhead_hours
        return replace(whole, device_hours=hours, overhead_hours=overhead, **shares)

    def _decision(self, step: Step, role: str) -> dict[str, Any] | None:
        """The result of the gate or selection that the step waits for, if that is stored."""
        source = step.inputs.get(role)
        if not isinstance(source, Stored) or source.key in self._plan.todo:
            return None
        return self._plan.manifests[source.key].result

    def _chance(self, step: Step) -> float:
        if step.kind == SELECT:
            return 1.0
        if not isinstance(gate := step.inputs.get(GATE), Stored):
            return min((self._chances.get(parent.key, 1.0) for parent in step.parents), default=1)
        if decision := self._decision(step, GATE):
            return float(gate.subpath not in decision[PRUNED])
        planned = self._plan.graph.steps[gate.key]
        configs = {role.partition("/")[0] for role in planned.inputs}
        return float(planned.settings["keep"] / len(configs))

    def _estimate(self, step: Step) -> Estimate:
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
        if step.kind.work:
            return self._counter.count(node).disk_bytes + _RECORD_BYTES
        return _RECORD_BYTES

    def _with_model(self, step: Step, node: Node, resources: Resources) -> Estimate:
        twins = self._twins.get(self._likeness(node), [])[:_TWINS_KEPT]
        # The clock of a step that ran in parts covers only its last job.
        is_whole = not step.kind.part_function
        if step.kind.stage == "evaluate" and is_whole and (same := _scored_alike(twins, resources)):
            return same
        work = self._counter.count(replace(node, twin=twins[0] if twins else None))
        speed = self._speeds.of(node, work, resources)
        basis, overhead = speed.basis, speed.overhead_seconds if work.flops_per_token else 0.0
        if hours := node.settings.get("hours"):
            seconds = 3600 * hours * (count_devices(resources) or speed.devices or 1)
            work = replace(work, tokens=seconds * speed.flops_per_second / work.flops_per_token)
        else:
            seconds = work.flops / speed.flops_per_second
        inherited, end, new_points = self._on_trunks(step, math.ceil(round(work.updates, 6)))
        left = max(0.0, end - max(inherited, 1 - self._share_left(step)))
        disk = 0 if RUNG in step.settings else twins[0].output_bytes if twins else work.disk_bytes
        # A checkpoint has the weights in place of their gradients.
        optimizer = step.settings.get("optimizer", {}).get("kind", "")
        kept = new_points * training_bytes_per_weight(optimizer) * work.parameters
        return Estimate(
            round(left * work.tokens), None, (left * seconds + overhead) / 3600,
            round(disk + kept + _RECORD_BYTES + _BYTES_PER_POINT * _points(node, work)),
            _CHECKPOINT_BYTES_PER_PARAMETER * work.parameters, basis, kept,
            round(inherited * work.tokens), overhead / 3600,
        )  # fmt: skip

    def _on_trunks(self, step: Step, updates: int) -> tuple[float, float, int]:
        """The shares of the run at which it starts and ends, and the checkpoints that it leaves."""
        trunk = trunk_of(step)
        may_have_points = trunk or RUNG in step.settings or self._points or self._has_stored_trunks
        if not (updates and may_have_points and (own := rungs_trunk_of(step))):
            return 0.0, 1.0, 0
        end = math.ceil(round(step.settings.get(RUNG, 1) * updates, 6))
        fork = min(end, schedule_of(step).cooldown_start(updates)) if trunk else 0
        limits = {**({trunk: fork} if trunk else {}), own: end}
        for name in limits.keys() - self._points.keys():
            is_redone = step.key in self._plan.redone
            self._points[name] = set() if is_redone else stored_updates(self._plan.store, name)
        usable = (one for name in limits for one in self._points[name] if one <= limits[name])
        start, new_points = max(usable, default=0), 0
        for name, point in limits.items():
            if start < point and (name == trunk or (RUNG in step.settings and fork < end)):
                self._points[name].add(point)
                new_points += 1
        return start / updates, end / updates, new_points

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
    is_whole = RUNG not in node.settings and node.result.get("status", "ok") == "ok"
    return runs_model and is_counted and is_whole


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


@dataclass(frozen=True)
class Total:
    tokens: int
    gpu_hours: float
    cpu_core_hours: float
    disk_bytes: int
    checkpoint_bytes: int
    """The most that one step holds while it trains."""
    unestimated_steps: int
    """These are missing from the sums."""

    @classmethod
    def of(cls, estimates: Iterable[Estimate]) -> "Total":
        steps = list(estimates)

        def hours(device: str) -> float:
            return sum(step.device_hours or 0.0 for step in steps if step.device == device)

        return cls(
            sum(step.tokens or 0 for step in steps), hours("gpu"), hours("cpu"),
            sum(step.disk_bytes or 0 for step in steps),
            max((step.checkpoint_bytes for step in steps), default=0),
            sum(step.disk_bytes is None for step in steps),
        )  # fmt: skip

    def __str__(self) -> str:
        parts = [f"{format_count(self.tokens)} tokens"] if self.tokens else []
        for hours, unit in ((self.gpu_hours, "GPU-hours"), (self.cpu_core_hours, "core-hours")):
            if hours >= 2:
                parts.append(f"{hours:,.{int(hours < 100)}f} {unit}")
            elif hours:
                amount = f"{hours:.2g}" if hours >= 0.01 else "under 0.01"
                parts.append(f"{amount} {unit} ({format_duration(3600 * hours)})")
        parts += [f"{format_bytes(self.disk_bytes)} of disk"] if self.disk_bytes else []
        text = ", ".join(parts)
        if not self.unestimated_steps:
            return text
        return f"{text}, not counting {_steps(self.unestimated_steps)}" if text else "cost unknown"


def describe_cost(cost: Cost, free_bytes: int) -> list[str]:
    steps = list(cost.steps.values())
    total = Total.of(steps)
    lines = [f"Estimate: {total}. The disk has {format_bytes(free_bytes)} free."]
    if total.checkpoint_bytes:
        size = format_bytes(total.checkpoint_bytes)
        lines.append(f"  Each run holds up to {size} of checkpoints while it trains.")
    if kept := sum(step.trunk_bytes for step in steps):
        lines.append(f"  Of the disk, {format_bytes(kept)} is checkpoints that stay, as trunks.")
    if inherited := sum(step.inherited_tokens for step in steps):
        lines.append(f"  Going on from shared checkpoints spares {format_count(inherited)} tokens.")
    if total.disk_bytes + total.checkpoint_bytes > free_bytes:
        lines.append("  Warning: this may not fit. `makelm gc` lists what can go.")
    hours: Counter[str] = Counter()
    for step in steps:
        if step.device_hours:
            hours[step.basis] += round(3600 * step.device_hours)
    lines += _first([f"Speed {basis}." for basis, _ in hours.most_common()])
    lines += _first([f"Assumed: {assumption}." for assumption in cost.assumptions])
    unknown = Counter(step.basis for step in steps if step.disk_bytes is None)
    lines += _first([f"Not counted: {_steps(n)}, since {why}." for why, n in unknown.most_common()])
    if any(step.device_hours is None and step.basis.endswith(NOT_FETCHED) for step in steps):
        rules = "download_model download_dataset download_url"
        lines.append(f"  To fetch inputs first, add to `makelm run`: -- --until {rules}")
    return lines


def _steps(count: int) -> str:
    return f"{count:,} step{'s' * (count > 1)}"


def _first(notes: list[str]) -> list[str]:
    more = [f"And {len(notes) - _MAX_NOTES} more; --json lists them all."]
    return [f"  {note}" for note in notes[:_MAX_NOTES] + more * (len(notes) > _MAX_NOTES)]
