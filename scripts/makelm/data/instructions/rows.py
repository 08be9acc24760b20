"""Reads a user's prompts with their answers, or conversations, and names each bad row."""

import hashlib
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, repeat, starmap
from pathlib import Path
from typing import Any

from makelm.config.instructions import DEFAULT_TEMPLATE, FIELD
from makelm.data.instructions.subsets import pick
from makelm.data.labelled.delimited import MAX_TITLE_LINES
from makelm.data.labelled.packed_list import PackedList
from makelm.data.labelled.records import read_ids, write_ids
from makelm.data.labelled.tables import DataTable, read_table
from makelm.errors import UserError
from makelm.files import read_lines, write_lines
from makelm.planning.label_names import plain_name
from makelm.spelling import quoted
from makelm.store.context import StepContext

_ROLES = ("system", "user", "assistant", "tool")
_FILE = "rows.jsonl"


def read_messages(written: Any) -> list[dict[str, Any]]:
    """The messages up to the last answer, since nothing is learnt from later ones."""
    listed = _as_list(written, "messages")
    messages = [_message(number, message) for number, message in enumerate(listed, 1)]
    while messages and messages[-1]["role"] != "assistant":
        messages.pop()
    if len(messages) < 2:
        raise ValueError("no 'assistant' message answers another one. Add one, or remove the row.")
    return messages


def read_tools(written: Any) -> list[Any] | None:
    return _as_list(written, "tools") if written else None


def _as_list(written: Any, name: str) -> list[Any]:
    """In a spreadsheet's cell a list is JSON text."""
    try:
        value = json.loads(written) if isinstance(written, str) else written
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list):
        raise ValueError(f"'{name}' must be a list of objects. Write it as JSON.")
    return value


def _message(number: int, written: Any) -> dict[str, Any]:
    given = written if isinstance(written, dict) else {}
    # Parquet gives every message the fields of all others, as nulls.
    fields = {name.lower(): value for name, value in given.items() if value is not None}
    role, content = str(fields.get("role", "")).strip().lower(), fields.get("content", "")
    if role not in _ROLES:
        raise ValueError(f"message {number} needs a 'role', one of {', '.join(_ROLES)}.")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if type(content) not in (str, int):
        raise ValueError(f"message {number} needs a text as its 'content'.")
    if not (str(content).strip() or fields.get("tool_calls") or role == "system"):
        raise ValueError(f"message {number} has no 'content'. Fill it in, or remove the message.")
    return {**fields, "role": role, "content": str(content)}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


@dataclass(frozen=True)
class InstructionRow:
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


def read_rows(
    path: Path, template: str, encoding: str | None = None, ids: dict[str, Any] | None = None
) -> Sequence[InstructionRow]:
    """`ids` is filled with the user's own, by each row's place."""
    names = [plain_name(name) for name in FIELD.findall(template)]
    table = read_table(path, [*names, "messages"], encoding)

    def checked(number: int, fields: dict[str, Any]) -> InstructionRow:
        place = f"{path.name}, {table.unit} {number}"
        if ids is not None and "id" in fields:
            # Files of one name in two folders have the same places.
            ids[place] = None if place in ids else fields["id"]
        try:
            return _row(place, fields, template, names)
        except ValueError as error:
            raise UserError(f"{table.place(number)}: {error}") from None

    rows = PackedList(starmap(checked, _records(table, names)))
    if not rows:
        raise UserError(f"{path} has a header and no rows. Check that it was saved in full.")
    return rows


def prepare_rows(context: StepContext) -> dict[str, Any]:
    settings, seed = context.settings, context.settings["seed"]
    ids: dict[str, Any] = {}
    rows = PackedList(
        row
        for path in context.local_files["rows"]
        for row in read_rows(path, settings["template"], settings["encoding"], ids)
    )
    if holdout := settings["holdout"]:
        # Rows with one question stay together, or validation would reward learning by heart.
        questions = PackedList(dict.fromkeys(row.question for row in rows))
        count = min(math.ceil(round(holdout["fraction"] * len(questions), 6)), len(questions) - 1)
        if not count:
            hint = "Add rows, or name a 'validation' file."
            raise UserError(f"{context.paths['rows']} has one prompt, too few to divide. {hint}")
        is_train = holdout["split"] == "train"
        aside = {questions[place] for place in pick(questions, count, "holdout", seed)}
        rows = PackedList(row for row in rows if (row.question in aside) != is_train)
    places = pick(PackedList(row.question + row.answer for row in rows), settings["cap"], seed)
    rows = PackedList(map(rows.__getitem__, places))
    write_lines(context.folder / _FILE, map(vars, rows))
    write_ids(context.folder, {"rows": [ids.get(row.place) for row in rows] if ids else None})
    if settings["template"] != DEFAULT_TEMPLATE and all(row.messages for row in rows):
        context.warn("'prompt_template' has no effect: all rows are conversations.")
    return {"rows": len(rows), "fingerprint": _fingerprint(rows)}


def _fingerprint(rows: Iterable[InstructionRow]) -> str:
    """What `digest_of` gives for the list of them all, without building that list."""
    digest = hashlib.sha256(b"[")
    for index, row in enumerate(rows):
        tools = json.loads(json.dumps(row.tools), parse_float=_whole) if row.tools else row.tools
        text = json.dumps([row.question, row.answer, tools], sort_keys=True, separators=(",", ":"))
        digest.update(b"," * bool(index) + text.encode())
    digest.update(b"]")
    return digest.hexdigest()[:20]


def _whole(number: str) -> float:
    return int(float(number)) if float(number).is_integer() else float(number)


def load_rows(folder: Path) -> list[InstructionRow]:
    """What `prepare_rows` wrote."""
    return [InstructionRow(**line) for line in read_lines(folder / _FILE)]


def _records(table: DataTable, names: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    header, rows = table.header, table.rows
    if header is None:
        for place, (_, cells) in enumerate(rows[:MAX_TITLE_LINES]):
            found = set(map(plain_name, cells))
            if found >= set(names) or "messages" in found:
                header = list(cells)
                # Where the header has a space after its separator, that is not part of a text.
                gaps = [" " * name.startswith(" ") for name in header]
                rows = PackedList(
                    (n, list(map(str.removeprefix, row, chain(gaps, repeat("")))))
                    for n, row in islice(rows, place + 1, None)
                )
                break
        else:
            hint = "Add one, or name your columns in 'prompt_template'."
            raise UserError(f"{table.place(rows[0][0])}: no header has {', '.join(names)}. {hint}")
    columns = [plain_name(name) for name in header]
    if {"role", "content"} <= set(columns) and not set(names) <= set(columns):
        # A file of one conversation reads as a table of its messages.
        yield 1, {"messages": [dict(zip(columns, cells, strict=True)) for _, cells in rows]}
        return
    for number, cells in rows:
        if len(cells) > len(columns) and any(cells[len(columns) :]):
            hint = "Put quotes around a text that holds the separator."
            message = f"it has {len(cells)} cells, and the header {len(columns)}. {hint}"
            raise UserError(f"{table.place(number)}: {message}")
        if table.header is None and list(cells) == header:
            continue  # Files were joined, each with its header.
        fields: dict[str, Any] = {}
        for column, cell in zip(columns, cells, strict=False):
            if cell is not None and fields.setdefault(column, cell) != cell and column in names:
                raise UserError(f"{table.place(number)}: it has '{column}' twice. Keep one.")
        yield number, fields


def _row(place: str, fields: dict[str, Any], template: str, names: list[str]) -> InstructionRow:
    if fields.get("messages") not in (None, ""):
        messages = read_messages(fields["messages"])
        last = messages[-1]
        answer = last["content"] or json.dumps(last["tool_calls"], ensure_ascii=False)
        row = InstructionRow(
            place, answer, messages=messages, tools=read_tools(fields.get("tools"))
        )
    else:
        texts = {name: _text(name, fields) for name in names}
        if not texts[names[-1]].strip():
            raise ValueError(f"'{names[-1]}' is empty. Fill it in, or remove the row.")
        if not any(texts[name].strip() for name in names[:-1]):
            raise ValueError(f"'{names[0]}' is empty. Fill it in, or remove the row.")
        row = InstructionRow(place, texts[names[-1]], prompt=fill_template(template, texts))
    try:
        json.dumps(vars(row), ensure_ascii=False, allow_nan=False).encode()
    except (UnicodeEncodeError, TypeError):
        raise ValueError("it holds half a character, or bytes that are not text. Fix it.") from None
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
        raise ValueError(
            f"'{name}' is {quoted(value, 40)}, which is not text. Write one, in quotes."
        )
    return str(value)


def texts_of(folder: Path, _: str) -> list[list[str]]:
    """Each row's texts, but for a system prompt, which rows share."""
    return [
        [row.prompt or "", row.answer]
        + [turn.get("content") or "" for turn in row.messages or () if turn["role"] != "system"]
        for row in load_rows(folder)
    ]


def describe(rows: Any, _: str, run: Path, prepared: Path) -> Any:
    if "exact_match" not in rows:  # The validation loss, of other rows.
        return rows
    lines = list(read_lines(run / "predictions.jsonl"))
    names = dict.fromkeys(name for line in lines for name in line if name != "id")
    own = {"id": ids} if (ids := read_ids(prepared, "rows")) else {}
    return rows.assign(
        index=range(len(lines)), **own, **{n: [one.get(n) for one in lines] for n in names}
    )
