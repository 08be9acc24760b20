"""What a planned study tells the report: its runs, their place in tables, and its models."""

from dataclasses import dataclass, field
from typing import Any

from makelm.study.steps import Input, Stage, Stored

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
    """The split and metric of each score that the entry's table shows."""
    arm: Labels
    grid: Labels
    seeds: dict[str, int]
    selection: Stored | None = None
    """The step that chooses among this run's grid, if that has several cells."""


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
    """Whatever else the family's part of the report needs."""
    notices: tuple[str, ...] = ()
    """Sentences for whoever runs the study, which a paper's table leaves out."""


@dataclass(frozen=True)
class StepSummary:
    stage: Stage
    rule: str
    name: str
    entry: str
    parents: list[str]
