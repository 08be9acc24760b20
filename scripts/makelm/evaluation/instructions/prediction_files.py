"""The two official files of predictions for Super-NaturalInstructions, written and read."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from makelm.data.instructions.json_lines import write_lines
from makelm.data.instructions.ni_instances import Item
from makelm.data.labelled.columns import with_header
from makelm.data.labelled.tables import read_table
from makelm.errors import UserError, name_some

log = logging.getLogger(__name__)

_COLUMNS = ("id", "prediction")


def write_predictions(folder: Path, items: Sequence[Item], predictions: Sequence[str]) -> None:
    pairs = list(zip(items, predictions, strict=True))
    write_lines(
        folder / "predictions.jsonl",
        ({"id": instance["id"], "prediction": text} for (_, instance), text in pairs),
    )
    write_lines(
        folder / "predicted_examples.jsonl",
        (
            {**task.about, "Task": task.name, "id": one["id"], "Instance": one, "prediction": text}
            for (task, one), text in pairs
        ),
    )


def read_predictions(path: Path, items: Sequence[Item]) -> list[str]:
    """One for each of `items`. Predictions for other instances are left out, with a warning."""
    wanted = dict.fromkeys(instance["id"] for _, instance in items)
    found: dict[str, str] = {}
    repeated = []
    for place, name, prediction in _lines(path, items):
        if name in found:
            repeated.append(f"{name} ({place})")
        found[name] = prediction
    if repeated:
        raise UserError(f"{path} repeats the id {name_some(repeated)}. Keep one line for each.")
    others = [name for name in found if name not in wanted]
    if missing := [name for name in wanted if name not in found]:
        raise UserError(
            f"{path} has no prediction for {len(missing):,} of {len(wanted):,} instances: "
            f"{name_some(missing)}. Add them, or score a split of only the tasks that it has."
            + (f" These ids are not in the split: {name_some(others)}." if others else "")
        )
    if others:
        message = "Warning: %s has %d predictions for instances that are not scored: %s."
        log.warning(message, path, len(others), name_some(others))
    return [found[name] for name in wanted]


def _lines(path: Path, items: Sequence[Item]) -> Iterator[tuple[str, str, str]]:
    """Each line's place, id and prediction."""
    table = read_table(path, _COLUMNS)
    is_delimited, table = table.header is None, with_header(table, _COLUMNS)
    if (header := table.header) is None:
        raise UserError(f"{path} has no header. Add one that names 'id' and 'prediction'.")
    # Files from before instances had ids: a score depends only on the task and the references.
    alike: dict[Any, list[str]] = defaultdict(list)
    for task, instance in items:
        alike[_content(task.name, instance)].append(instance["id"])
    for number, cells in table.rows:
        if any(cells[len(header) :]):
            cure = "Put quotes around a text that holds the separator."
            raise UserError(f"{table.place(number)}: it has more cells than the header. {cure}")
        named = zip(header, map(str.strip, cells) if is_delimited else cells, strict=False)
        fields: dict[str, Any] = {}
        for written, cell in named:
            column = written.strip().lower()
            if cell is not None and fields.setdefault(column, cell) != cell and column in _COLUMNS:
                raise UserError(f"{table.place(number)}: it has '{column}' twice. Keep one.")
        instance = fields["instance"] if isinstance(fields.get("instance"), dict) else {}
        name, prediction = instance.get("id", fields.get("id")), fields.get("prediction")
        if name is None and "task" in fields and "output" in instance:
            waiting = alike[_content(fields["task"], instance)]
            name = waiting.pop(0) if waiting else f"{table.unit} {number}"
        if name in (None, "") or type(prediction) not in (str, int):
            message = "it needs an 'id' and a text 'prediction', which may be empty. Complete it."
            raise UserError(f"{table.place(number)}: {message}")
        yield f"{table.unit} {number}", str(name).strip(), str(prediction)


def _content(task: object, instance: dict[str, Any]) -> tuple[str, str]:
    """Some tasks were renamed, and kept only their number."""
    head = str(task).partition("_")[0]
    return head if head.removeprefix("task").isdigit() else str(task), repr(instance["output"])
