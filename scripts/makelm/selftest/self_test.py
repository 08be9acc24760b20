"""Starts the self-test's processes under a time limit, and reads their results."""

import json
import math
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from makelm.files import read_json, read_lines
from makelm.launch.ranks.check import BANDWIDTH_FILE
from makelm.planning.steps import Step
from makelm.selftest.study import REFERENCE, Setup, checked_steps, setups_for, store_of
from makelm.store.manifest import Manifest, hardware
from makelm.store.store import FAILURE, HISTORY
from makelm.units import format_bytes

# Rounding alone stays several times below these. In 16 bits it can flip the near ties of a barely
# trained model, and Adam turns it into whole steps for weights whose gradient is near zero.
_TOLERANCES = {
    32: {"losses": 1e-4, "numbers": 1e-4, "weights": 1e-4, "labels": 0.0},
    16: {"losses": 0.02, "numbers": 0.04, "weights": 0.05, "labels": 0.25},
}
SPEEDS = "speeds.jsonl"
_LIMIT_SECONDS = 570
# Compiled kernels generate other dropout masks, so the two runs are alike but not the same.
_COMPILED_LOSS_TOLERANCE = 0.05


def differences(folder: Path, reference: Path, manifest: Manifest) -> dict[str, float]:
    """The largest relative difference in the curve's `losses` and in the outputs' other `numbers`,
    the relative distance of the `weights`, and the share of `labels` and answers that differ."""
    ours, theirs = (dict(_outputs(one, manifest)) for one in (folder, reference))
    pairs = [(ours.get(place), expected) for place, expected in theirs.items()]
    same = [one == other for one, other in pairs if not isinstance(other, float)]
    weights = [name for name in manifest.outputs if name.endswith(".safetensors")]
    found = {
        "losses": _largest(list(zip(_losses(folder), _losses(reference), strict=True))),
        "numbers": _largest([pair for pair in pairs if isinstance(pair[1], float)]),
        "weights": max((_distance(folder / n, reference / n) for n in weights), default=None),
        "labels": same.count(False) / len(same) if same else None,
    }
    return {name: value for name, value in found.items() if value is not None}


def beyond_tolerance(found: dict[str, float], precision: str) -> list[str]:
    limits = _TOLERANCES[32 if precision == "fp32" else 16]
    if not found:
        return ["it wrote nothing that can be compared"]
    return [
        f"{name} differ by {value:.2g}, and rounding explains {limits[name]:.2g}"
        for name, value in found.items()
        if not value <= limits[name]
    ]


def _losses(folder: Path) -> list[float]:
    points = read_lines(folder / HISTORY) if (folder / HISTORY).exists() else []
    return [
        point[name] for point in points for name in ("loss", "validation_loss") if name in point
    ]


def _outputs(folder: Path, manifest: Manifest) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Every value in the step's own JSON files. A model's files lie in folders beneath."""
    for name in manifest.outputs:
        if "/" not in name and name.endswith((".json", ".jsonl")):
            path = folder / name
            values = list(read_lines(path)) if path.suffix == ".jsonl" else read_json(path)
            yield from _leaves(values, (name,))


def _leaves(value: Any, place: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, (*place, key))
    else:
        yield place, value


def _largest(pairs: list[tuple[Any, float]]) -> float | None:
    """NaN and missing values count as infinitely far."""
    errors = (
        math.inf if one is None else abs(one - expected) / max(1.0, abs(expected))
        for one, expected in pairs
    )
    return max((math.inf if math.isnan(error) else error for error in errors), default=None)


def _distance(path: Path, reference: Path) -> float:
    ours, theirs = (
        np.concatenate([values.ravel() for _, values in sorted(load_file(one).items())])
        for one in (path, reference)
    )
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))


@dataclass(frozen=True)
class CheckResult:
    verdict: str
    """`ok`, `FAILED` or `skipped`."""
    check: str
    text: str


@dataclass
class SelfTest:
    folder: Path
    limit_seconds: float = _LIMIT_SECONDS
    report: dict[str, Any] = field(default_factory=dict)
    """The measurements behind the results so far, for the JSON file."""

    def __post_init__(self) -> None:
        self._deadline = time.monotonic() + self.limit_seconds
        self.gpus: list[str] = []
        self.report.update(hardware=hardware(), gpus=[], steps=[], speed=[], all_reduce=None)

    def findings(self) -> Iterator[CheckResult]:
        yield self._find_gpus()
        yield from self.check_steps(setups_for(len(self.gpus)))
        yield self._all_reduce()
        yield from self._speeds()

    def _find_gpus(self) -> CheckResult:
        if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
            return CheckResult(
                "ok", "devices", "no NVIDIA GPU is available, so everything runs on the CPU"
            )
        command = [sys.executable, "-P", "-m", "makelm.training.gpu.availability"]
        seconds = self.limit_seconds / 3
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
        except subprocess.TimeoutExpired:
            text = f"torch or the driver gave no answer in {seconds:.0f} s. Check `nvidia-smi`."
            return CheckResult("FAILED", "devices", text)
        if done.returncode:
            return CheckResult("FAILED", "devices", done.stderr.strip().rpartition("\n")[2])
        self.gpus = self.report["gpus"] = done.stdout.splitlines()
        counted = (f"{count} x {name}" for name, count in Counter(self.gpus).items())
        return CheckResult("ok", "devices", ", ".join(counted))

    def check_steps(self, setups: list[Setup]) -> Iterator[CheckResult]:
        """Setups with the same ranks share processes, which take longer to start than to run."""
        if problem := self._run_setups([REFERENCE]):
            yield CheckResult("FAILED", "steps", f"on the CPU: {problem}")
            return
        checked = checked_steps(self.folder)
        for _, grouped in groupby(setups, lambda setup: setup.resources.num_ranks):
            group = list(grouped)
            problem = self._run_setups(group)
            for setup in group:
                if setup.against:
                    yield self._compare(setup, setup.steps(checked), problem)

    def _run_setups(self, setups: list[Setup]) -> str | None:
        listed = json.dumps([asdict(setup) for setup in setups])
        return self._run("makelm.selftest.runner", listed)

    def _compare(self, setup: Setup, steps: list[Step], problem: str | None) -> CheckResult:
        records: list[dict[str, Any]] = [
            {"setup": setup.name, "kind": step.kind.name, "step": step.name}
            | self._compare_step(setup, step, problem)
            for step in steps
        ]
        self.report["steps"] += records
        check = "resume" if setup.stops else "steps"
        if failed := [record for record in records if record["problems"]]:
            first = f"{failed[0]['step']}: {failed[0]['problems'][0].splitlines()[-1]}"
            text = f"{setup.name}: {len(failed)} of {len(records)} steps fail. {first}"
            return CheckResult("FAILED", check, text)
        if setup.stops:
            text = (
                f"{len(records)} runs, stopped after each update, equal unbroken ones bit for bit"
            )
            return CheckResult("ok", check, text)
        worst = max(record["differences"].get("losses", 0) for record in records)
        text = f"{setup.name}: {len(records)} steps agree with the CPU, losses within {worst:.0e}"
        return CheckResult("ok", check, text)

    def _compare_step(self, setup: Setup, step: Step, problem: str | None) -> dict[str, Any]:
        assert setup.against
        stores, output = (
            [store_of(self.folder, n) for n in (setup.name, setup.against)],
            step.output(),
        )
        for store in stores:
            if not store.manifest(output):
                failure = store.folder(output) / FAILURE
                reason = failure.read_text(encoding="utf-8").strip() if failure.exists() else None
                return {"problems": [reason or problem or "it did not run"]}
        ours, theirs = (store.manifest(output) for store in stores)
        assert ours and theirs
        # The store began as a copy of the reference's.
        if ours.resources != setup.resources.model_dump(exclude_none=True):
            return {"problems": [problem or "it did not run"]}
        if ours.outputs.keys() != theirs.outputs.keys():
            return {"problems": [ours.result.get("reason", "it wrote other files")]}
        found = differences(stores[0].folder(output), stores[1].folder(output), theirs)
        precision = ours.measurements["precision"]
        self.report["packages"] = self.report.get("packages", {}) | ours.packages
        problems = beyond_tolerance(found, precision)
        if setup.stops and any(found.values()):
            problems.append("the resumed run differs from the unbroken one")
        return {"precision": precision, "differences": found, "problems": problems}

    def _all_reduce(self) -> CheckResult:
        if len(self.gpus) == 1:
            return CheckResult("skipped", "all-reduce", "it takes two GPUs")
        options = [str(len(self.gpus)), "--gpus"] if self.gpus else ["2"]
        if problem := self._run("makelm.launch.ranks.check", *options):
            return CheckResult("FAILED", "all-reduce", problem)
        found = self.report["all_reduce"] = read_json(self.folder / BANDWIDTH_FILE)
        bandwidth = format_bytes(found["bus_bandwidth_bytes_per_second"])
        return CheckResult(
            "ok", "all-reduce", f"{found['ranks']} ranks, {found['backend']}: {bandwidth}/s"
        )

    def _speeds(self) -> Iterator[CheckResult]:
        (path := self.folder / SPEEDS).touch()
        problem = self._run("makelm.selftest.speed", str(len(self.gpus)))
        runs = self.report["speed"] = list(read_lines(path))
        eager_losses: dict[str, float] = {}
        for run in runs:
            name = f"{run['model']}{', compiled' * run['compiled']}"
            eager = eager_losses.setdefault(run["model"], run["loss"])
            if not abs(run["loss"] - eager) <= _COMPILED_LOSS_TOLERANCE * eager:
                text = f"{name}: the loss is {run['loss']:.3f}, and without compiling {eager:.3f}"
                yield CheckResult("FAILED", "speed", text)
                continue
            text = (
                f"{name}: {run['tokens_per_second']:,.0f} tokens/s, MFU {run['mfu']:.1%} of "
                f"{run['peak_is']} peak, {format_bytes(run['peak_memory_bytes'])} of memory"
            )
            yield CheckResult("ok", "speed", text)
        if problem and runs and time.monotonic() >= self._deadline:
            yield CheckResult("skipped", "speed", f"the rest: {problem}")
        elif problem:
            yield CheckResult("FAILED", "speed", problem)

    def _run(self, module: str, *arguments: str) -> str | None:
        """Returns what went wrong, if the process did not end well."""
        command = [sys.executable, "-P", "-m", module, str(self.folder), *arguments]
        try:
            done = subprocess.run(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
                errors="replace", timeout=max(0.0, self._deadline - time.monotonic()),
            )  # fmt: skip
        except subprocess.TimeoutExpired:
            return f"it had not ended when the {self.limit_seconds:.0f} s for all checks were up"
        if done.returncode == 0:
            return None
        self.report.setdefault("output_of_failures", []).append(done.stdout)
        last = done.stdout.strip().splitlines()[-1:]
        return " ".join([f"its process ended with code {done.returncode}.", *last])
