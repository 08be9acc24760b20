"""What the report shows of each step: its scores, curves, settings, inputs, versions and log."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from makelm.files import is_locked
from makelm.reporting.compute import seconds_of
from makelm.reporting.findings import Findings
from makelm.reporting.plots.charts import curve
from makelm.reporting.plots.curves import CURVES
from makelm.reporting.runs import Results
from makelm.reporting.wording import counted, format_number, metric_title
from makelm.store.manifest import Manifest
from makelm.store.store import FAILURE, LOG
from makelm.study.runs import StepSummary
from makelm.study.steps import Stored
from makelm.units import format_duration

_LOG_BYTES = 6000
_MAX_FILES = 8
_MAX_VALUE_LENGTH = 400
_SKETCH_POINTS, _SKETCH_WIDTH, _SKETCH_HEIGHT = 50, 200, 60


@dataclass(frozen=True)
class Sketch:
    """A small curve, cheap enough to give every one of a thousand runs its own."""

    title: str
    points: str
    low: float
    high: float


@dataclass(frozen=True)
class StepPage:
    key: str
    step: StepSummary
    state: str
    folder: str
    """From the results folder. Empty if the step has none yet."""
    reason: str
    """Why it diverged or failed."""
    facts: str
    scores: list[tuple[str, str, str]]
    sketches: list[Sketch]
    settings: str
    parents: list[tuple[str, str]]
    """Each one's role and key."""
    files: str
    versions: str
    log: str


def step_pages(findings: Findings, *, with_curves: bool) -> dict[str, StepPage]:
    return {
        key: _page(key, step, findings.results, with_curves)
        for key, step in findings.outline.steps.items()
    }


def _page(key: str, step: StepSummary, results: Results, with_curves: bool) -> StepPage:
    stored = Stored(step.stage, key)
    folder, manifest = results.store.folder(stored), results.manifest(stored)
    state = _state(stored, manifest, results)
    where = f"../store/{step.stage}/{key}" if folder.exists() else ""
    sketches = list(_sketches(results.history(stored))) if with_curves else []
    if manifest is None:
        failure = _tail(folder / FAILURE) if state == "failed" else ""
        parents = [("", parent) for parent in dict.fromkeys(step.parents)]
        return StepPage(
            key, step, state, where, failure, "", [], sketches, "", parents, "", "",
            _tail(folder / LOG),
        )  # fmt: skip
    versions = {
        "makelm": manifest.code,
        **manifest.packages,
        "image": manifest.image_digest,
        "hardware": manifest.hardware,
        "resources": manifest.resources,
        "measured": manifest.measurements,
    }
    return StepPage(
        key, step, state, where, manifest.result.get("reason", ""),
        f"started {manifest.started[:19].replace('T', ' ')} UTC, "
        f"took {format_duration(seconds_of(manifest))}",
        list(_scores(manifest)), sketches, _listing(manifest.settings),
        [(role, source["key"]) for role, source in manifest.inputs.items() if "key" in source],
        "\n".join(_files(manifest)), _listing(versions), _tail(folder / LOG),
    )  # fmt: skip


def _state(step: Stored, manifest: Manifest | None, results: Results) -> str:
    if manifest:
        status = "stale" if results.is_stale(manifest) else manifest.status
        return "done" if status == "ok" else status
    folder = results.store.folder(step)
    if folder.exists() and is_locked(results.store.lock_path(step)):
        return "running"
    return "failed" if (folder / FAILURE).exists() else "missing"


def _scores(manifest: Manifest) -> Iterator[tuple[str, str, str]]:
    for score in manifest.result.get("scores", ()):
        if score.get("task", "all") == "all":
            value = format_number(score["value"], score["metric"])
            name = f"{score['split']} {metric_title(score['metric'])}"
            yield name, value, counted(score["examples"], "example")


def _files(manifest: Manifest) -> Iterator[str]:
    """What was read in place, or downloaded."""
    for role, source in manifest.inputs.items():
        if "path" in source:
            files = list(source["files"].items())
            yield f"{role}: {source['path']} ({counted(len(files), 'file')}, {source['digest']})"
            yield from (f"  {name}: {checksum}" for name, checksum in files[:_MAX_FILES])
            if len(files) > _MAX_FILES:
                yield "  and more, listed in manifest.json"
    if manifest.stage == "download":
        yield _listing(manifest.result)


def _sketches(history: list[dict[str, Any]]) -> Iterator[Sketch]:
    recorded = {name for point in history for name in point}
    for quantity, (title, _) in CURVES.items():
        line = curve(history, "step", quantity, _SKETCH_POINTS) if quantity in recorded else None
        if line is None or len(line.x) < 2:
            continue
        low, high, last = min(line.y), max(line.y), history[-1]["step"]
        points = " ".join(
            f"{x / (last or 1) * _SKETCH_WIDTH:.0f},"
            f"{((high - y) / (high - low) if high > low else 0.5) * _SKETCH_HEIGHT:.0f}"
            for x, y in zip(line.x, line.y, strict=True)
        )
        yield Sketch(title, points, low, high)


def _listing(values: Mapping[str, Any]) -> str:
    return "\n".join(_dotted(values, ""))


def _dotted(values: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{name}.")
        elif value is not None:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            cut = text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}…"
            yield f"{prefix}{name}: {cut}"


def _tail(path: Path) -> str:
    try:
        with path.open("rb") as handle:
            start = max(0, handle.seek(0, os.SEEK_END) - _LOG_BYTES)
            handle.seek(start)
            text = handle.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
    return "…\n" + (text.partition("\n")[2] or text) if start else text
