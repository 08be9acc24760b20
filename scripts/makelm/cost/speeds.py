"""How fast a device works: as measured by the most similar finished step, or else assumed."""

import json
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from statistics import median
from typing import Any

from makelm.config.resources import Resources
from makelm.cost.nodes import UNUSABLE, Node
from makelm.cost.work import Work, WorkCounter
from makelm.planning.flops import peak_tflops
from makelm.store.store import HISTORY
from makelm.units import format_count

_ASSUMED_MFU = 0.4
_ASSUMED_GPU = "A100"
_ASSUMED_GFLOPS_PER_CORE = 40
_RUNS_AVERAGED = 5
_SIZE_RATIO_OF_NOTE = 4


@dataclass(frozen=True)
class Speed:
    flops_per_second: float
    """Of one GPU or core."""
    overhead_seconds: float
    """Device time outside the training loop: loading, the last scores, saving."""
    basis: str
    devices: float | None = None


@dataclass(frozen=True)
class Workload:
    """What speed depends on."""

    kind: str
    on_gpu: bool
    precision: str
    partition: str | None
    devices: float | None
    """None where the profile leaves the threads open."""
    flops_per_token: float
    tokens_per_update: float

    @classmethod
    def of(cls, node: Node, work: Work, resources: Resources) -> "Workload":
        return cls(
            node.kind, bool(resources.gpus), node.settings.get("precision", "auto"),
            resources.partition, count_devices(resources), _coarse(work.flops_per_token),
            _coarse(work.tokens / work.updates if work.updates else 0),
        )  # fmt: skip

    def distance(self, other: "Workload") -> float:
        def ratio(name: str) -> float:
            first, second = getattr(self, name), getattr(other, name)
            return abs(math.log2(first / second)) if first and second else 0.0

        # Scoring has no size in these terms, and goes best by the largest model measured.
        smallness = 0.0 if self.flops_per_token else -math.log2(other.flops_per_token)
        return (
            8 * (self.partition != other.partition) + 4 * (self.precision != other.precision)
            + 2 * (self.kind != other.kind) + ratio("flops_per_token") + ratio("devices")
            + ratio("tokens_per_update") / 2 + smallness
        )  # fmt: skip


def count_devices(resources: Resources) -> float | None:
    """A job that shares a GPU counts as its share of it."""
    if resources.gpus:
        return resources.gpus * resources.nodes / resources.jobs_per_gpu
    return resources.threads and resources.threads * resources.num_ranks


def resources_of(node: Node) -> Resources:
    assert node.manifest
    had = node.manifest.resources
    known = {name: had[name] for name in had.keys() & Resources.model_fields.keys()}
    return Resources.model_construct(**{"threads": 1, **known})


class Speeds:
    def __init__(self, finished: list[Node], counter: WorkCounter, gpu_type: str | None) -> None:
        self._gpu_type = gpu_type
        self._runs: dict[Workload, list[tuple[Node, Work]]] = defaultdict(list)
        for node in finished:
            if node.manifest and node.manifest.measurements.get("train_seconds"):
                with suppress(*UNUSABLE):
                    work = counter.count(node)
                    self._runs[Workload.of(node, work, resources_of(node))].append((node, work))
        self._nearest = cache(self._measured)

    def of(self, node: Node, work: Work, resources: Resources) -> Speed:
        return self._nearest(Workload.of(node, work, resources)) or self._assumed(node, resources)

    def _measured(self, wanted: Workload) -> Speed | None:
        candidates = [workload for workload in self._runs if workload.on_gpu == wanted.on_gpu]
        if not candidates:
            return None
        nearest = min(candidates, key=wanted.distance)
        runs = self._runs[nearest][:_RUNS_AVERAGED]
        rates, overheads = zip(*(_timing(*run) for run in runs), strict=True)
        devices, newest = nearest.devices or 1, runs[0][0]
        assert newest.manifest
        device = newest.manifest.hardware.get("gpu") or newest.manifest.hardware["cpu"]
        rate = median(rates) / devices
        basis = f"measured: {_show(rate, nearest.on_gpu)}, by '{newest.name}' on {device}"
        ratio = (wanted.flops_per_token or nearest.flops_per_token) / nearest.flops_per_token
        if not 1 / _SIZE_RATIO_OF_NOTE < ratio < _SIZE_RATIO_OF_NOTE:
            basis += f", a far {'smaller' if ratio > 1 else 'larger'} model, so the time is rough"
        return Speed(rate, median(overheads) * devices, basis, devices)

    def _assumed(self, node: Node, resources: Resources) -> Speed:
        if resources.peak_tflops:
            threads = 1 if resources.gpus else resources.threads or 1
            rate = _ASSUMED_MFU * resources.peak_tflops * 1e12 / threads
            why = f", {_ASSUMED_MFU:.0%} of the profile's peak_tflops"
        elif resources.gpus:
            precision, name = node.settings.get("precision", "auto"), (self._gpu_type or "").upper()
            name = name if peak_tflops(name, precision) else _ASSUMED_GPU
            rate = _ASSUMED_MFU * (peak_tflops(name, precision) or 0) * 1e12
            why = f", {_ASSUMED_MFU:.0%} of one {name}'s peak"
        else:
            rate, why = _ASSUMED_GFLOPS_PER_CORE * 1e9, ""
        return Speed(rate, 0.0, f"assumed: {_show(rate, bool(resources.gpus))}{why}")


def _timing(node: Node, work: Work) -> tuple[float, float]:
    """FLOP/s once warm, and the seconds of the step that this rate doesn't explain."""
    assert node.manifest
    seconds, flops = node.manifest.measurements["train_seconds"], work.flops
    first = _first_point(node)
    if first and first["tokens"] < work.tokens and first["seconds"] < seconds:
        seconds, flops = seconds - first["seconds"], flops - first["tokens"] * work.flops_per_token
    rate = flops / seconds
    # The manifest of a resumed step has only the last attempt's seconds.
    return rate, max(0.0, node.manifest.seconds - work.flops / rate)


def _first_point(node: Node) -> dict[str, Any] | None:
    """The end of the first updates, which compiling and allocating slow down."""
    try:
        with (node.folder / HISTORY).open() as lines:
            return next((p for p in map(json.loads, islice(lines, 3)) if "loss" in p), None)
    except (OSError, ValueError):
        return None


def _coarse(value: float) -> float:
    """To a quarter of a doubling, which keeps the workloads to compare few."""
    return float(2 ** (round(4 * math.log2(value)) / 4)) if value > 0 else 0.0


def _show(flops_per_second: float, on_gpu: bool) -> str:
    unit, scale = ("TFLOP/s a GPU", 1e12) if on_gpu else ("GFLOP/s a core", 1e9)
    return f"{format_count(flops_per_second / scale)} {unit}"
