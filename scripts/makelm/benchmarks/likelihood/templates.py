"""Fills a task's templates with its rows, and refuses a row that gives no sound question."""

import ast
import functools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

import jinja2
from jinja2 import meta
from jinja2.sandbox import SandboxedEnvironment

from makelm.benchmarks.likelihood.examples import Example
from makelm.benchmarks.likelihood.rows import Row
from makelm.benchmarks.likelihood.settings import Prompt
from makelm.data.labelled.records import ID_NAME
from makelm.errors import UserError, name_some, suggest
from makelm.spelling import quoted

_PUBLISHERS_IDS = ("ind", "qID", "pairID")
_AFFIRMS = re.compile(r"\s*(true|yes)\b", re.IGNORECASE)
_ONE_EXPRESSION = re.compile(r"\{\{((?:(?!\}\}|\{\{).)*)\}\}", re.DOTALL)


def _without_tags(text: str) -> str:
    """HellaSwag's texts from WikiHow have marks such as `[step]`."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _around_blank(sentence: str) -> list[str]:
    if "_" not in sentence:
        raise ValueError("the sentence has no blank, '_'")
    return sentence.split("_", 1)


def _position_in(value: Any, allowed: Sequence[Any]) -> int:
    names = list(map(str, allowed))
    if str(value) not in names:
        raise ValueError(f"'{value}' is not among {', '.join(names)}")
    return names.index(str(value))


def _whole_number(value: Any) -> int:
    """Jinja's own filter makes 0 of what is no number, which would pass for the first choice."""
    return int(value)


def _refuse_none(value: Any) -> Any:
    if value is None:
        raise ValueError("a value is null")
    return value


_JINJA = SandboxedEnvironment(
    undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=_refuse_none
)
_JINJA.filters |= {
    "regex_replace": lambda text, pattern, new, count=0: re.sub(pattern, new, text, count=count),
    "int": _whole_number,
    "position_in": _position_in,
    "without_tags": _without_tags,
    "around_blank": _around_blank,
}


@functools.cache
def compiled(template: str) -> Callable[[dict[str, Any]], Any]:
    """A template that is one expression keeps its value's type, so "1" is never taken for 1."""
    try:
        if match := _ONE_EXPRESSION.fullmatch(template):
            with suppress(jinja2.TemplateSyntaxError):  # Such as for `{{- x -}}`.
                return _JINJA.compile_expression(match[1], undefined_to_none=False)
        return _JINJA.from_string(template).render
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"this is no Jinja template: {error.message}. Fix it.") from None


@functools.cache
def _variables(template: str) -> set[str]:
    return meta.find_undeclared_variables(_JINJA.parse(template))


def make_examples(rows: Sequence[Row], prompt: Prompt, *, trusted: bool) -> list[Example]:
    """`trusted` rows are a built-in task's on the hub, whose empty texts nobody can mend."""
    if not trusted:  # A CSV file has no other way to lack a value.
        rows = [row._replace(fields=_filled(row.fields)) for row in rows]
    columns = {name for row in rows for name in row.fields}
    fillers = [_Filler(row, prompt, columns) for row in rows]
    choices = [filler.choices(trusted) for filler in fillers]
    if prompt.doc_to_choice is None:
        answers = [0] * len(rows)
    else:
        answers = _positions(rows, [filler.value("doc_to_target") for filler in fillers], choices)
    examples = []
    for filler, own, answer in zip(fillers, choices, answers, strict=True):
        row, text = filler.row, filler.text("doc_to_text")
        if prompt.doc_to_text and not text.strip() and not trusted:
            raise UserError(f"{row.place}: the question is empty. Fill it in, or remove the row.")
        query = filler.bare_question() or text or own[answer]
        if prompt.doc_to_decontamination_query:
            query = filler.text("doc_to_decontamination_query")
        opening = filler.text("description")
        examples.append(Example(_id_of(row), row.member, opening, text, own, answer, query))
    return examples


class _Filler:
    def __init__(self, row: Row, prompt: Prompt, columns: set[str]) -> None:
        self.row, self._prompt, self._columns = row, prompt, columns

    def value(self, field: str, written: Any = None) -> Any:
        """`written` is one item of the field's list."""
        is_item, written = written is not None, written or getattr(self._prompt, field)
        if not isinstance(written, str):
            return written
        try:
            # A bare word that is no column is a slip, since a constant gives all rows one text.
            is_word = re.fullmatch(r"\w+", written) and field != "description"
            if not is_item and (written in self._columns or is_word):
                value = self.row.fields.get(written)
                if value is None:
                    raise jinja2.UndefinedError(f"'{written}' is undefined")
                return value
            value = compiled(written)(self.row.fields)
            for one in value if isinstance(value, list | tuple) else [value]:
                str(_refuse_none(one))  # Raises for what is undefined.
            return value
        except Exception as error:  # A template can fail in any way.
            raise self._error(field, error) from None

    def text(self, field: str) -> str:
        return self._as_text(field, self.value(field))

    def bare_question(self) -> str | None:
        """The one column that the question is made of. No corpus has the prompt's words by it."""
        values = (self.row.fields.get(name) for name in _variables(self._prompt.doc_to_text))
        given = [value for value in values if value is not None]
        return given[0] if len(given) == 1 and isinstance(given[0], str) else None

    def choices(self, may_be_empty: bool) -> list[str]:
        field, written = "doc_to_choice", self._prompt.doc_to_choice
        if written is None:
            found = [self.text("doc_to_target")]
        else:
            listed = isinstance(written, list)
            values = [one and self.value(field, one) for one in written] if listed else None
            values = values or self.value(field)
            if isinstance(values, str):  # A CSV cell that holds a list.
                with suppress(ValueError, SyntaxError):
                    values = ast.literal_eval(values.strip())
            if not isinstance(values, list | tuple) or len(values) < 2:
                raise self._error(
                    field, f"expected a list of two choices or more, not {quoted(values)}"
                )
            found = [self._as_text(field, one) for one in values]
        if not may_be_empty and not all(one.strip() for one in found):
            what = "a choice" if written else "the answer"
            raise UserError(f"{self.row.place}: {what} is empty. Fill it in, or remove the row.")
        return found

    def _as_text(self, field: str, value: Any) -> str:
        if not isinstance(value, str | int | float) or value != value:
            raise self._error(field, f"expected a text, not {quoted(value)}")
        return str(value)

    def _error(self, field: str, reason: object) -> UserError:
        hint = "Fix the row, or remove it."
        if match := re.fullmatch(r"'(\w+)' is undefined", str(reason)):
            reason = f"'{match[1]}' is empty"
            if match[1] not in self._columns:
                reason, hint = f"no row has '{match[1]}'", suggest(match[1], self._columns)
        return UserError(f"{self.row.place}: {field}: {reason}. {hint}")


def _positions(rows: Sequence[Row], answers: list[Any], choices: list[list[str]]) -> list[int]:
    """All answers are read in one way. Row by row, "1" would be now a text and now a position."""
    pairs = list(zip(answers, choices, strict=True))
    for row, (answer, own) in zip(rows, pairs, strict=True):
        if isinstance(answer, bool) and _AFFIRMS.match(own[0]):
            raise UserError(
                f"{row.place}: true would mean the second choice, and false {quoted(own[0])}. "
                "List the choice for false first."
            )
    readings = [[read(*pair) for pair in pairs] for read in (_by_position, _by_text, _by_letter)]
    whole = [one for one in readings if None not in one]
    if not whole:
        index = min(readings, key=lambda one: one.count(None)).index(None)
        shown = name_some([quoted(one, 30) for one in choices[index]])
        raise UserError(
            f"{rows[index].place}: the answer {quoted(answers[index])} is not among the choices "
            f"({shown}). Give all answers as the choice's text, its letter or its position from 0."
        )
    if isinstance(answers[0], str) and whole[0] != whole[-1]:
        raise UserError(
            f"{rows[0].place}: the answers could be the choices' texts or their positions. In "
            "doc_to_target, write {{answer|int}} for positions, or {{answer|position_in([a, b])}}."
        )
    return [position or 0 for position in whole[0]]


def _by_position(answer: Any, choices: list[str]) -> int | None:
    if isinstance(answer, str) and answer.strip().isdecimal():
        answer = int(answer)
    return int(answer) if answer in range(len(choices)) else None


def _by_text(answer: Any, choices: list[str]) -> int | None:
    # A number could as well be a position that counts from 1, or lies beyond the choices.
    return _find(answer, [one.strip() for one in choices]) if isinstance(answer, str) else None


def _by_letter(answer: Any, choices: list[str]) -> int | None:
    return _find(answer, list(ascii_uppercase[: len(choices)]))


def _find(answer: Any, texts: list[str]) -> int | None:
    return texts.index(text) if (text := str(answer).strip()) in texts else None


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, "")}


def _id_of(row: Row) -> Any:
    names = [name for name in row.fields if name in _PUBLISHERS_IDS or ID_NAME.fullmatch(name)]
    # `source_id` and the like may be shared by many rows.
    value = row.fields[min(names, key=lambda name: "_" in name)] if names else None
    return value if isinstance(value, str | int | None) else str(value)
