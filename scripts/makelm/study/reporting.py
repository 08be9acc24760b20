"""The `report` section. It enters the key of no step but the report."""

import json
from collections.abc import Iterable
from typing import Any

from pydantic import Field, field_validator

from makelm.errors import suggest
from makelm.study.document import Document
from makelm.study.runs import Labels, Run, describe
from makelm.study.settings import Settings


class Report(Settings):
    title: str | None = None
    """A heading for the results."""
    baseline: dict[str, Any] = Field(default_factory=dict)
    """The arm that the others are compared with, as `{axis: value}`. An axis is one of a `matrix`,
    `model` or `entry`. The comparison is made within each level of the axes left out."""
    plots: bool = True
    """Whether to draw plots, in `report.html` and as PDF. Tables are written either way."""

    @field_validator("baseline", mode="before")
    @classmethod
    def _names_its_axis(cls, value: Any) -> Any:
        if value is not None and not isinstance(value, dict):
            raise ValueError("name the axis too, as in {optimizer: adamw} or {model: bert}")
        return value or {}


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
            cure = "Move it to 'matrix' to compare its values."
            raise document.error(address, f"'{axis}' is selected in a grid, not compared. {cure}")
        if not levels:
            axes = {name for row in rows.values() for name in row}
            raise document.error(address, f"no table has the axis '{axis}'. {suggest(axis, axes)}")
        if not any(same_level(label, level) for label in levels):
            raise document.error(address, f"no arm has {axis}={level}. {suggest(level, levels)}")
    if not any(is_baseline(row, report.baseline) for row in rows.values()):
        message = f"no row has {describe(report.baseline)} together. Name one arm."
        raise document.error(("report", "baseline"), message)
