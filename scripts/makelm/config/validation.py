"""Checks part of a document against its settings class, and words the errors for people."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from makelm.config.document import Address, Document
from makelm.config.settings import InvalidSetting
from makelm.errors import UserError, suggest
from makelm.spelling import quoted

Model = TypeVar("Model", bound=BaseModel)


def validate(
    model: type[Model],
    data: Any,
    document: Document,
    locate: Address | Callable[[Address], Address],
    also_valid: tuple[str, ...] = (),
) -> Model:
    """`locate` is the address of `data` in the document, or maps a field's address to one."""

    def where(address: Address) -> Address:
        return locate(address) if callable(locate) else (*locate, *address)

    try:
        checked = model.model_validate(data)
        respelt = _as_written(data, checked, document, where)
        return checked if respelt is data else model.model_validate(respelt)
    except ValidationError as failure:
        problems = _most_telling(failure.errors())
    messages = []
    for problem in problems:
        address, message = _explain(model, problem, also_valid)
        messages.append(f"{document.place(where(address))}: {message}")
    raise UserError("\n".join(dict.fromkeys(messages)))


def _as_written(
    data: Any, checked: BaseModel, document: Document, where: Callable[[Address], Address]
) -> Any:
    """`data`, with 1.10 back as "1.10" where text is expected. The document is corrected too,
    since the pinned study is written from it."""
    respelt = data
    for address, number in _read_as_text(data, checked, ()) if document.spellings else ():
        text = document.spellings.get(where(address))
        # A key's own value may have replaced one that '<<' brought to the same address.
        if text and float(text) == float(number):
            respelt = deepcopy(data) if respelt is data else respelt
            _put(respelt, address, text)
            _put(document.data, where(address), text)
    return respelt


def _read_as_text(given: Any, checked: Any, address: Address) -> Iterator[tuple[Address, float]]:
    if isinstance(given, dict) and isinstance(checked, dict | BaseModel):
        values = checked if isinstance(checked, dict) else vars(checked)
        for name, item in given.items():
            yield from _read_as_text(item, values.get(name), (*address, name))
    elif isinstance(given, list) and isinstance(checked, list | tuple):
        for index, (item, value) in enumerate(zip(given, checked, strict=False)):
            yield from _read_as_text(item, value, (*address, index))
    elif isinstance(given, int | float) and checked in (str(given), [str(given)]):
        yield address, given


def _put(data: Any, address: Address, value: str) -> None:
    for part in address[:-1]:
        data = data[part]
    data[address[-1]] = value


def _most_telling(problems: list[ErrorDetails]) -> list[ErrorDetails]:
    # A misspelt key also leaves the right one missing: the misspelling is the news.
    unknown = [problem for problem in problems if problem["type"] == "extra_forbidden"]
    return unknown or problems


def _explain(
    model: type[BaseModel], problem: ErrorDetails, also_valid: tuple[str, ...]
) -> tuple[Address, str]:
    address, given, context = problem["loc"], problem["input"], problem.get("ctx", {})
    match problem["type"]:
        case "extra_forbidden":
            valid = [*_fields_at(model, address[:-1]), *(also_valid if len(address) == 1 else ())]
            return address, f"unknown key '{address[-1]}'. {suggest(address[-1], valid)}"
        case "missing":
            return address, f"'{address[-1]}' is missing. Add it."
        case "literal_error":
            listed = context["expected"].replace(" or ", ", ").split(", ")
            choices = [choice.strip("'") for choice in listed]
            return address, f"{quoted(given)} is not valid here. {suggest(given, choices)}"
        case "value_error":
            error = context["error"]
            if isinstance(error, InvalidSetting):
                address = (*address, *error.field.split("."))
            return address, str(error) if str(error).endswith((".", "?")) else f"{error}."
        case "model_type" | "dict_type":
            return address, f"expected a group of 'key: value' settings, not {quoted(given)}."
    if isinstance(given, list) and problem["type"].endswith("_type"):
        return address, "expected one value. To try several, list them under 'grid' or 'matrix'."
    wanted = problem["msg"].replace("Input should be", "should be").split(", unable")[0]
    return (
        address,
        f"{wanted[0].lower()}{wanted[1:]}, but is {'empty' if given is None else quoted(given)}.",
    )


def _fields_at(model: type[BaseModel], address: Address) -> list[str]:
    models = [model]
    for part in address:
        fields = [inner.model_fields[part] for inner in models if part in inner.model_fields]
        # Otherwise the part is a list index or a name in a mapping, and the class stays.
        models = [inner for field in fields for inner in models_in(field.annotation)] or models
    return [name for inner in models for name in inner.model_fields]


def models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """The settings classes that a type mentions."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from models_in(argument)
