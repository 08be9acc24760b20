"""Notices when a model is to be scored on text that this study trained it on."""

from collections.abc import Iterable, Iterator
from typing import Any

from makelm.study.builder import Builder
from makelm.study.datasets import SOURCES, Dataset
from makelm.study.fan_out import Cell
from makelm.study.runs import Model
from makelm.study.steps import Step, Stored
from makelm.study.sweep import SELECT

_SAME_TEXT = (*SOURCES, "subset", "split", "text_column")


def pretrainings_of(builder: Builder, model: Model) -> Iterator[Step]:
    """The study's pretraining steps on the way to this model, the last one first."""
    source = model.source
    while isinstance(source, Stored):
        step = builder.steps[source.key]
        if step.kind.stage == "pretrain":
            yield step
        source = step.parents[0] if step.kind == SELECT else step.inputs.get("model")


def leak_notes(
    builder: Builder, cell: Cell[Any], models: Iterable[Model], names: Iterable[str]
) -> list[str]:
    """Sentences for the table of a cell that scores `models` on these datasets. Also warns."""
    datasets = builder.study.datasets
    notes: dict[str, None] = {}
    steps = [(model, step) for model in models for step in pretrainings_of(builder, model)]
    for name in (name for name in names if name in datasets):
        for model, step in steps:
            trained_on = (datasets[corpus] for corpus in step.settings["corpus"])
            if any(_leaks(step, other, cell, datasets[name]) for other in trained_on):
                note = f"{model.name} was trained on a part of '{name}' that is scored here."
                notes[note] = None
                builder.warn(
                    f"{cell.place('holdout_fraction')}: {note} Score other text, or set this "
                    f"key to hold out the same part as '{step.entry}' does."
                )
    return list(notes)


def _leaks(step: Step, trained_on: Dataset, cell: Cell[Any], scored: Dataset) -> bool:
    if any(getattr(trained_on, name) != getattr(scored, name) for name in _SAME_TEXT):
        return False
    split = getattr(cell.settings, "split", None)
    if trained_on.documents != scored.documents or step.settings.get("split") != split:
        return True
    # A smaller held-out part lies within a larger one.
    return bool((cell.settings.holdout_fraction or 1) > step.settings["holdout_fraction"])
