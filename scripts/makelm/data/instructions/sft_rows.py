"""Reads a user's prompts with their answers, or conversations, and names each bad row."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from makelm.data.instructions.json_lines import read_lines, write_lines
from makelm.data.instructions.messages import read_messages, read_tools
from makelm.data.instructions.subsets import pick
from makelm.data.labelled.delimited import MAX_TITLE_LINES
from makelm.data.labelled.tables import Table, read_table
from makelm.errors import UserError
from makelm.store.context import StepContext
from makelm.study.label_names import plain_name
from makelm.study.sft_settings import FIELD
from makelm.study.steps import digest_of

_FILE = "rows.jsonl"


@dataclass(frozen=True)
class Row:
    place: str
    answer: str
    """What a generated answer is compared with."""
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    """The whole conversation, ending on the answer."""
    tools: list[Any] | None = None

    @property
    def question(self) -> str:
        """All that comes before the answer, to tell rows apart by."""
        return self.prompt or json.dumps((self.messages or [])[:-1], sort_keys=True)


def fill_template(template: str, fields: dict[str, str]) -> str:
    """The text before the answer. `fields` are by their plain names."""
    head = template[: template.rindex("{")]
    return FIELD.sub(lambda field: fields[plain_name(field[1])], head)


def read_rows(path: Path, template: str, encoding: str | None = None) -> list[Row]:
    names = [plain_name(name) for name in FIELD.findall(template)]
    table = read_table(path, [*names, "messages"], encoding)
    rows = []
    for number, fields in _records(table, names):
        try:
            rows.append(_row(f"{path.name}, {table.unit} {number}", fields, template, names))
        except ValueError as error:
            raise UserError(f"{table.place(number)}: {error}") from None
    if not rows:
        raise UserError(f"{path} has a header and no rows. Check that it was saved in full.")
    return rows


def prepare_rows(context: StepContext) -> dict[str, Any]:
    settings, seed = context.settings, context.settings["seed"]
    rows = [
        row
        for path in context.local_files["rows"]
        for row in read_rows(path, settings["template"], settings["encoding"])
    ]
    if holdout := settings["holdout"]:
        # Rows with one question stay together, or validation would reward learning by heart.
        questions = list(dict.fromkeys(row.question for row in rows))
        count = min(math.ceil(round(holdout["fraction"] * len(questions), 6)), len(questions) - 1)
        if not count:
            cure = "Add rows, or name a 'validation' file."
            raise UserError(f"{context.paths['rows']} has one prompt, too few to divide. {cure}")
        aside = {questions[place] for place in pick(questions, count, "holdout", seed)}
        rows = [row for row in rows if (row.question in aside) != (holdout["split"] == "train")]
    places = pick([row.question + row.answer for row in rows], settings["cap"], seed)
    rows = [rows[place] for place in places]
    write_lines(context.folder / _FILE, map(vars, rows))
    fingerprint = digest_of([[row.question, row.answer, row.tools] for row in rows])
    return {"rows": len(rows), "fingerprint": fingerprint}


def load_rows(folder: Path) -> list[Row]:
    """What `prepare_rows` wrote."""
    return [Row(**line) for line in read_lines(folder / _FILE)]


def _records(table: Table, names: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    header, rows = table.header, table.rows
    if header is None:
        for place, (_, cells) in enumerate(rows[:MAX_TITLE_LINES]):
            found = set(map(plain_name, cells))
            if found >= set(names) or "messages" in found:
                header, rows = list(cells), rows[place + 1 :]
                # Where the header has a space after its separator, that is no part of a text.
                gaps = [" " * name.startswith(" ") for name in header]
                rows = [
                    (n, list(map(str.removeprefix, row, chain(gaps, repeat("")))))
                    for n, row in rows
                ]
                break
        else:
            cure = "Add one, or name your columns in 'prompt_template'."
            raise UserError(f"{table.place(rows[0][0])}: no header has {', '.join(names)}. {cure}")
    columns = [plain_name(name) for name in header]
    if {"role", "content"} <= set(columns) and not set(names) <= set(columns):
        # A file of one conversation reads as a table of its messages.
        yield 1, {"messages": [dict(zip(columns, cells, strict=True)) for _, cells in rows]}
        return
    for number, cells in rows:
        if len(cells) > len(columns) and any(cells[len(columns) :]):
            cure = "Put quotes around a text that holds the separator."
            message = f"it has {len(cells)} cells, and the header {len(columns)}. {cure}"
            raise UserError(f"{table.place(number)}: {message}")
        if table.header is None and list(cells) == header:
            continue  # Files were joined, each with its header.
        fields: dict[str, Any] = {}
        for column, cell in zip(columns, cells, strict=False):
            if cell is not None and fields.setdefault(column, cell) != cell and column in names:
                raise UserError(f"{table.place(number)}: it has '{column}' twice. Keep one.")
        yield number, fields


def _row(place: str, fields: dict[str, Any], template: str, names: list[str]) -> Row:
    if fields.get("messages") not in (None, ""):
        messages = read_messages(fields["messages"])
        last = messages[-1]
        answer = last["content"] or json.dumps(last["tool_calls"], ensure_ascii=False)
        row = Row(place, answer, messages=messages, tools=read_tools(fields.get("tools")))
    else:
        texts = {name: _text(name, fields) for name in names}
        if not texts[names[-1]].strip():
            raise ValueError(f"'{names[-1]}' is empty. Fill it in, or remove the row.")
        if not any(texts[name].strip() for name in names[:-1]):
            raise ValueError(f"'{names[0]}' is empty. Fill it in, or remove the row.")
        row = Row(place, texts[names[-1]], prompt=fill_template(template, texts))
    try:
        json.dumps(vars(row), ensure_ascii=False, allow_nan=False).encode()
    except (UnicodeEncodeError, TypeError):
        raise ValueError("it holds half a character, or bytes that are no text. Mend it.") from None
    return row


def _text(name: str, fields: dict[str, Any]) -> str:
    value = fields.get(name)
    if value is None:
        found = ", ".join(fields) or "nothing"
        raise ValueError(
            f"it has {found}, but neither '{name}' nor 'messages'. Add one, or name your fields "
            "in 'prompt_template', as in '{question} {answer}'."
        )
    if type(value) not in (str, int):
        raise ValueError(f"'{name}' is {str(value)[:40]}, which is no text. Write one, in quotes.")
    return str(value)
