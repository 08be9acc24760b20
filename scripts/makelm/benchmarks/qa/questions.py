"""Reads questions from SQuAD's nested JSON, or from the hub's rows in JSON, JSONL or Parquet."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from makelm.data.labelled.prepared import SPLITS, Example, load_split, save_splits
from makelm.data.labelled.tables import DataTable, read_table
from makelm.errors import UserError
from makelm.spelling import quoted
from makelm.store.context import StepContext
from makelm.text_encoding import read_text

_FIELDS = ("question", "context", "answers")
_ANSWERS = '{"text": ["Rome"], "answer_start": [17]}'


def read_questions(path: Path, encoding: str | None = None) -> list[Example]:
    """Each one's `id`, `question`, `context`, `answers` and their `answer_starts`."""
    table = read_table(path, _FIELDS, encoding)
    header = set(table.header or ())
    if not ("paragraphs" in header or header >= set(_FIELDS)):
        raise UserError(
            f"{path} is not in SQuAD's format. Give its JSON, or rows in JSONL or Parquet with "
            f"'question', 'context' and 'answers', the last as {_ANSWERS}."
        )
    examples = []
    for place, row in _nested(table) if "paragraphs" in header else _rows(table):
        try:
            examples.append(_example(row))
        except UserError as error:
            line = _line_of(path, encoding, row.get("id")) if table.unit == "record" else ""
            raise UserError(f"{path}, {line}{place}: {error}") from None
    if not any(example["answers"] for example in examples):
        raise UserError(f"{path} has no question with an answer. Use a file that has its answers.")
    return examples


def _rows(table: DataTable) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, cells in table.rows:
        yield f"{table.unit} {number}", dict(zip(table.header or (), cells, strict=True))


def _nested(table: DataTable) -> Iterator[tuple[str, dict[str, Any]]]:
    """Articles hold paragraphs, which hold questions."""

    def parts(whole: dict[str, Any], name: str, place: str) -> Iterator[tuple[int, Any]]:
        found = whole.get(name)
        if not isinstance(found, list) or not all(isinstance(one, dict) for one in found):
            raise UserError(f"{table.path}, {place}: '{name}' must be a list of objects. Fix it.")
        return enumerate(found, 1)

    for place, article in _rows(table):
        title = place.replace("record", "article")
        for number, paragraph in parts(article, "paragraphs", title):
            within = f"{title}, paragraph {number}"
            for count, question in parts(paragraph, "qas", within):
                name = f" (id {question['id']})" if "id" in question else ""
                row = question | {"context": paragraph.get("context")}
                yield f"{within}, question {count}{name}", row


def _line_of(path: Path, encoding: str | None, id_: Any) -> str:
    """Where a question's id stands in a JSON document, if it stands in one place."""
    text = read_text(path, encoding)
    spelt = re.escape(json.dumps(id_, ensure_ascii=False))
    found = [match.start() for match in re.finditer(rf'"id"\s*:\s*{spelt}\s*[,}}]', text)]
    line = text.count("\n", 0, found[0]) + 1 if len(found) == 1 else None
    return f"line {line}, " if line else ""


def _example(row: dict[str, Any]) -> Example:
    for name in ("question", "context"):
        if not isinstance(row.get(name), str) or not row[name].strip():
            raise UserError(f"'{name}' has no text. Fill it in, or remove the question.")
    answers, is_impossible = _answers(row), row.get("is_impossible")
    if is_impossible is not None and is_impossible != (not answers):
        has = "has answers" if answers else "has no answer"
        raise UserError(f"'is_impossible' is {json.dumps(is_impossible)}, and it {has}. Fix one.")
    for text, start in answers:
        _check_span(row["context"], text, start)
    return {
        "id": row.get("id"),
        # Some of SQuAD's questions have thousands of spaces before them.
        "question": row["question"].strip(),
        "context": row["context"],
        "answers": [text for text, _ in answers],
        "answer_starts": [start for _, start in answers],
    }


def _answers(row: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Each one's text and start. An unanswerable question has an empty list, not a missing one."""
    given = row.get("answers")
    if given is None and row.get("is_impossible") is True:
        return []
    if isinstance(given, list) and all(isinstance(one, dict) for one in given):
        return [(one.get("text"), one.get("answer_start")) for one in given]
    if isinstance(given, dict):
        texts, starts = given.get("text"), given.get("answer_start")
        if isinstance(texts, list) and isinstance(starts, list) and len(texts) == len(starts):
            return list(zip(texts, starts, strict=True))
    raise UserError(f"'answers' must give a start for each text, as in {_ANSWERS}.")


def _check_span(context: str, text: Any, start: Any) -> None:
    if not isinstance(text, str) or not text.strip():
        raise UserError("an answer has no text. For an unanswerable question, list no answers.")
    if type(start) is not int:
        hint = "Give the number of characters before it in the context."
        raise UserError(f"the answer {quoted(text)} has no whole number as 'answer_start'. {hint}")
    found = context[start : start + len(text)] if start >= 0 else ""
    if found != text:
        places = [match.start() for match in re.finditer(re.escape(text), context)]
        hint = "It is nowhere in the context: copy it from there."
        if places:
            hint = f"Set 'answer_start' to {min(places, key=lambda at: abs(at - start))}."
        raise UserError(
            f"the answer is {quoted(text)}, but at character {start} the context has "
            f"{quoted(found)}. {hint}"
        )


def prepare(context: StepContext) -> dict[str, Any]:
    paths, encoding = context.paths, context.settings.get("encoding")
    splits = {split: read_questions(paths[split], encoding) for split in SPLITS if split in paths}
    unanswerable = {name: sum(not one["answers"] for one in each) for name, each in splits.items()}
    return save_splits(context.folder, splits, texts) | {"unanswerable": unanswerable}


def texts(example: Example) -> list[str]:
    return [example["question"], example["context"]]


def texts_of(folder: Path, split: str) -> list[list[str]]:
    return list(map(texts, load_split(folder, split)))
