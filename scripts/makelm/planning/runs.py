"""What a planned study tells the report: its runs, their place in tables, and its models."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from makelm.config.document import Document
from makelm.config.schema import Report
from makelm.errors import UserError, suggest
from makelm.planning.steps import Input, Produces, Stage, Stored
from makelm.spelling import spelled

T = TypeVar("T")
Labels = dict[str, Any]
"""An axis's name with its value, or with its bundle's name, as tables show them."""

RESULT_COLUMNS = (
    "entry", "model", "task", "split", "metric", "value", "examples", "seed", "pretrain_seed",
    "key", "status", "selected",
)  # fmt: skip


def describe(labels: Labels) -> str:
    return ", ".join(f"{name}={value}" for name, value in labels.items())


def file_name(entry: str, labels: Labels) -> str:
    """A name for a file or folder in the results: the entry's, then its labels."""
    parts = [f"{name}={value}" for name, value in labels.items() if value is not None]
    text = "-".join([entry, *parts]).replace("hf://", "").replace("-start_model=", "-")
    safe = "".join(char if char.isalnum() or char in "=+.-" else "_" for char in text)
    return safe.encode()[:230].decode(errors="ignore")


@dataclass(frozen=True)
class Model:
    """A model that a step can start from or score."""

    name: str
    """The entry that made it, or the reference as the study writes it."""
    source: Input | None
    """None for a baseline that has no weights."""
    arm: Labels = field(default_factory=dict)
    """The matrix arms that led to it."""
    seeds: dict[str, int] = field(default_factory=dict)
    """The seeds that led to it: `pretrain_seed`, `seed`, and `start_seed` for earlier tuning."""
    task: str | None = None
    """What it was tuned on, where its entry has several tasks."""
    snapshot: int | None = None
    """The step of an intermediate checkpoint."""
    sort: Produces | None = None
    """None where only its files tell."""

    @property
    def label(self) -> str:
        return f"{self.name} ({describe(self.arm)})" if self.arm else self.name


@dataclass(frozen=True)
class Run:
    """One step whose result holds `scores`: a list of `split`, `metric`, `value`, `examples`,
    `fingerprint` (of the examples scored) and, where the step covers several, `task`."""

    step: Stored
    entry: str
    model: str
    task: str
    columns: tuple[tuple[str, str], ...]
    """The split and metric of each score that the entry's table shows. Empty where only the step
    can tell: the table then shows all of the task's scores."""
    arm: Labels
    grid: Labels
    seeds: dict[str, int]
    selection: Stored | None = None
    """The step that chooses among this run's grid, if that has several configurations."""


@dataclass(frozen=True)
class Table:
    """One entry's table. Its runs are those that name the entry."""

    entry: str
    section: str
    family: str
    """The entry's objective or benchmark."""
    notes: tuple[str, ...] = ()
    """Sentences on the protocol, printed beneath it."""
    files: dict[str, Stored] = field(default_factory=dict)
    """Files to show in the results folder, by name. A step that makes none gives a `reason`."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Whatever else the report needs to know of a plug-in, whose code it never runs."""
    notices: tuple[str, ...] = ()
    """Sentences for whoever runs the study, which a paper's table leaves out."""


@dataclass(frozen=True)
class StepSummary:
    stage: Stage
    rule: str
    name: str
    entry: str
    parents: list[str]


def row_labels(run: Run) -> Labels:
    """All that a baseline can name about a run."""
    return {"entry": run.entry, "model": run.model, **run.arm}


def is_baseline(labels: Labels, baseline: Labels) -> bool:
    """Whether a row has some of the baseline's axes, and all of those at the baseline's level."""
    shared = [axis for axis in baseline if axis in labels]
    return bool(shared) and all(same_level(labels[axis], baseline[axis]) for axis in shared)


def same_level(label: Any, written: Any) -> bool:
    if isinstance(written, list):
        return bool(label == "+".join(map(str, written)))
    # A bundle's name is text even where it reads as a number, and so are true, false and null.
    if written is None or isinstance(written, bool):
        return bool(label == json.dumps(written))
    return bool(label == written or label == str(written))


def split_arm(written: str) -> tuple[str, dict[str, str]]:
    """`gpt/optimizer=lamb/steps=400/snapshots` as `gpt/snapshots` and the levels that it names."""
    rest, snapshots = written.removesuffix("/snapshots"), written.endswith("/snapshots")
    name, *pairs = re.split(r"[/,]\s*(?=[\w.+-]+=)", rest)
    levels = {axis: level for axis, _, level in (pair.partition("=") for pair in pairs)}
    return name + "/snapshots" * snapshots, levels


def in_arm(candidates: Sequence[T], labels_of: Callable[[T], Labels], levels: Labels) -> list[T]:
    """Those with these levels. Raises `UserError`, without a place, if there are none."""
    found = list(candidates)
    for axis, written in levels.items():
        labels = [labels_of(one) for one in found]
        known = [each[axis] for each in labels if axis in each]
        if not known:
            axes = {name for each in labels for name in each}
            hint = suggest(axis, axes) if axes else "It has no 'matrix'."
            raise UserError(f"it has no axis '{axis}'. {hint}")
        found = [
            one
            for one, each in zip(found, labels, strict=True)
            if axis in each and _is_written_as(each[axis], written)
        ]
        if not found:
            raise UserError(f"it has no arm with {axis}={written}. {suggest(written, known)}")
    return found


def _is_written_as(label: Any, written: Any) -> bool:
    with suppress(ValueError, TypeError):
        return float(label) == float(written)
    return str(label) == str(written)


def check_baseline(document: Document, report: Report, runs: Iterable[Run]) -> None:
    """Refuse a baseline that no row of the study's tables has."""
    if not report.baseline:
        return
    rows, grid_axes = {}, set[str]()
    for run in runs:
        labels = row_labels(run)
        rows[repr(labels)] = labels
        grid_axes.update(run.grid)
    for axis, level in report.baseline.items():
        address = ("report", "baseline", axis)
        levels = [row[axis] for row in rows.values() if axis in row]
        if not levels and axis in grid_axes:
            hint = "Move it to 'matrix' to compare its values."
            raise document.error(address, f"'{axis}' is selected in a grid, not compared. {hint}")
        if not levels:
            axes = {name for row in rows.values() for name in row}
            raise document.error(address, f"no table has the axis '{axis}'. {suggest(axis, axes)}")
        if not any(same_level(label, level) for label in levels):
            shown = level if isinstance(level, str) else spelled(level)
            raise document.error(address, f"no arm has {axis}={shown}. {suggest(level, levels)}")
    if not any(is_baseline(row, report.baseline) for row in rows.values()):
        message = f"no row has {describe(report.baseline)} together. Name one arm."
        raise document.error(("report", "baseline"), message)
