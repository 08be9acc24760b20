"""Reads a task's files into rows with the hub's columns, each with its place for errors."""

import csv
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from makelm.data.labelled.records import read_named_rows
from makelm.errors import UserError
from makelm.text_encoding import check_text

_MMLU_CELLS = 6


class Row(NamedTuple):
    place: str
    fields: dict[str, Any]
    member: str = ""


def read_rows(
    path: Path, task: str | None, member: str, labels: Path | None, encoding: str | None,
    columns: Sequence[str] = (),
) -> list[Row]:  # fmt: skip
    """`task` is the built-in task or group whose publisher wrote the file. `columns` are known to
    be there, which tells the header from a title above it."""
    if task == "mmlu" and member and path.suffix.lower() == ".csv":
        named = dict(_mmlu_rows(path, encoding))
    else:
        named = read_named_rows(path, columns, encoding)
    if labels:
        _add_labels(named, labels, "answer" if task == "winogrande" else "label")
    rows = []
    for place, fields in named.items():
        if task in ("arc_easy", "arc_challenge", "openbookqa"):
            fields = _with_flat_question(place, fields)
        elif task == "boolq" and "label" not in fields:  # As released before SuperGLUE.
            fields["label"] = fields.get("answer")
        elif task == "mmlu":
            fields["subject"] = fields.get("subject") or member
        rows.append(Row(place, fields, str(fields["subject"]) if task == "mmlu" else member))
    return rows


def _add_labels(rows: dict[str, dict[str, Any]], path: Path, column: str) -> None:
    with check_text(path, None).open() as file:
        labels = [line.strip() for line in file.read().rstrip().splitlines()]
    if len(labels) != len(rows):
        hint = "Cut both files alike, or download them again."
        raise UserError(f"{path} has {len(labels)} labels for {len(rows)} rows. {hint}")
    for number, (place, label) in enumerate(zip(list(rows), labels, strict=True), 1):
        fields = rows.pop(place)
        if fields.get(column) not in (None, "") and str(fields[column]) != label:
            raise UserError(
                f"{path}, line {number}: the label is '{label}', but {place} says "
                f"'{fields[column]}'. Check that the two files belong together."
            )
        rows[f"{place} (with line {number} of {path.name})"] = fields | {column: label}


def _with_flat_question(place: str, fields: dict[str, Any]) -> dict[str, Any]:
    """AI2's files nest the stem and the choices under `question`."""
    if not isinstance(question := fields.get("question"), dict):
        return fields
    try:
        choices = {name: [one[name] for one in question["choices"]] for name in ("text", "label")}
        stem = question["stem"]
    except (KeyError, TypeError):
        hint = "It needs a 'stem', and 'choices' that each have a 'text' and a 'label'."
        raise UserError(f"{place}: 'question' is incomplete. {hint}") from None
    return fields | {"question": stem, "question_stem": stem, "choices": choices}


def _mmlu_rows(path: Path, encoding: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """The files have no header, and their questions may span lines."""
    with check_text(path, encoding).open() as file:
        reader, line = csv.reader(io.StringIO(file.read(), newline=""), strict=True), 1
    try:
        for cells in reader:
            if cells and len(cells) != _MMLU_CELLS:
                raise csv.Error(f"it has {len(cells)} cells")
            if cells:
                fields = {"question": cells[0], "choices": cells[1:-1], "answer": cells[-1]}
                yield f"{path}, line {line}", fields
            line = reader.line_num + 1
    except csv.Error as error:
        hint = "A row has the question, four choices and the answer's letter."
        raise UserError(f"{path}, line {line}: {error}. {hint}") from None
    if line == 1:
        raise UserError(f"{path} has no rows. Check that it was saved or downloaded in full.")
