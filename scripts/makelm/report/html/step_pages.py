"""What the report shows of each step: its scores, curves, settings, inputs, versions and log."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from makelm.locks import is_locked
from makelm.planning.runs import StepSummary
from makelm.planning.specs import EntrySpec
from makelm.planning.steps import Stored
from makelm.report.html.sketches import Sketch, sketch_curves
from makelm.results.api import Results
from makelm.results.lineage import seconds_of
from makelm.results.runs import StoredSteps
from makelm.results.wording import format_number
from makelm.store.manifest import Manifest
from makelm.store.store import FAILURE, LOG
from makelm.units import counted, format_duration

_LOG_BYTES = 6000
_MAX_FILES = 8
_MAX_VALUE_LENGTH = 400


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
    tuning: str = ""
    """For a score, the key of the step that tuned its model."""


def step_pages(results: Results, *, with_curves: bool) -> dict[str, StepPage]:
    specs = {entry.name: entry.built.spec for entry in results.entries}
    pages = {
        key: _page(key, step, results.stored, specs.get(step.entry, EntrySpec()), with_curves)
        for key, step in results.outline.steps.items()
    }
    for outcome in results.outcomes:
        key, tuning = outcome.run.step.key, outcome.training
        if tuning and tuning.key != key and tuning.key in pages:
            pages[key] = replace(pages[key], tuning=tuning.key)
    return pages


def _page(
    key: str, step: StepSummary, stored: StoredSteps, spec: EntrySpec, with_curves: bool
) -> StepPage:
    output = Stored(step.stage, key)
    folder, manifest = stored.store.folder(output), stored.manifest(output)
    state = _state(output, manifest, stored)
    where = f"../store/{step.stage}/{key}" if folder.exists() else ""
    sketches = list(sketch_curves(stored.history(output))) if with_curves else []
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
        "reused from": manifest.reused_from,
    }
    return StepPage(
        key, step, state, where, manifest.result.get("reason", ""),
        f"started {manifest.started[:19].replace('T', ' ')} UTC, "
        f"took {format_duration(seconds_of(manifest))}",
        list(_scores(manifest, spec)), sketches, _listing(manifest.settings),
        [(role, source["key"]) for role, source in manifest.inputs.items() if "key" in source],
        "\n".join(_files(manifest)), _listing(versions), _tail(folder / LOG),
    )  # fmt: skip


def _state(step: Stored, manifest: Manifest | None, stored: StoredSteps) -> str:
    if manifest:
        status = "stale" if stored.is_stale(manifest) else manifest.status
        return "done" if status == "ok" else status
    folder = stored.store.folder(step)
    if folder.exists() and is_locked(stored.store.lock_path(step)):
        return "running"
    return "failed" if (folder / FAILURE).exists() else "missing"


def _scores(manifest: Manifest, spec: EntrySpec) -> Iterator[tuple[str, str, str]]:
    for score in manifest.result.get("scores", ()):
        if score.get("task", "all") == "all":
            metric = spec.metric(score["metric"])
            value = format_number(score["value"], metric.digits)
            yield f"{score['split']} {metric.label}", value, counted(score["examples"], "example")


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
