"""Keeps an axis over `model.size` from labelling models that have another shape."""

from collections.abc import Iterable
from typing import Any

from makelm.errors import UserError
from makelm.study.architecture import SHAPE
from makelm.study.builder import Builder
from makelm.study.fan_out import Cell, Override


def check_size_axis(builder: Builder, cell: Cell[Any]) -> None:
    """An explicit shape wins over a preset. Set by an axis it shows in the label, else not."""
    base = cell.entry.base
    fixed, varied = _model_fields(base), _model_fields(cell.overrides[len(base) :])
    hidden = [name for name in SHAPE if fixed.get(name) is not None and name not in varied]
    if not (varied.get("size") and hidden):
        return
    # Not the cell's place, which may be the axis.
    place = cell.entry.document.place((*cell.entry.address, "model", hidden[0]))
    names = " and ".join(f"'{name}'" for name in hidden)
    if {"layers", "hidden_size"} <= set(hidden):
        message = f"the entry's {names} override every size of the axis. Remove them, or the axis."
        raise UserError(f"{place}: {message}")
    builder.warn(
        f"{place}: every size of the axis gets the entry's {names}, so "
        "its models are not the presets that their labels name."
    )


def _model_fields(overrides: Iterable[Override]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for override in overrides:
        match override.field, override.value:
            case ("model", name), value:
                fields[name] = value
            case ("model",), str(size):
                fields["size"] = size
            case ("model",), dict(group):
                fields |= group
    return fields
