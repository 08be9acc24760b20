"""Checks part of a document against its settings class, and words the errors for people."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from makelm.errors import UserError, suggest
from makelm.study.document import Address, Document
from makelm.study.settings import InvalidSetting

Model = TypeVar("Model", bound=BaseModel)


def validate(
    model: type[Model],
    data: Any,
    document: Document,
    locate: Address | Callable[[Address], Address],
    also_valid: tuple[str, ...] = (),
) -> Model:
    """`locate` is the address of `data` in the document, or maps a field's address to one."""
    try:
        return model.model_validate(data)
    except ValidationError as failure:
        problems = _most_telling(failure.errors())
    messages = []
    for problem in problems:
        address, message = _explain(model, problem, also_valid)
        place = document.place(locate(address) if callable(locate) else (*locate, *address))
        messages.append(f"{place}: {message}")
    raise UserError("\n".join(dict.fromkeys(messages)))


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
            return address, f"'{given}' is not valid here. {suggest(given, choices)}"
        case "value_error":
            error = context["error"]
            if isinstance(error, InvalidSetting):
                address = (*address, *error.field.split("."))
            return address, str(error) if str(error).endswith((".", "?")) else f"{error}."
        case "model_type" | "dict_type":
            return address, f"expected a group of 'key: value' settings, not {given!r}."
    if isinstance(given, list) and problem["type"].endswith("_type"):
        return address, "expected one value. To try several, list them under 'grid' or 'matrix'."
    wanted = problem["msg"].replace("Input should be", "should be").split(", unable")[0]
    return (
        address,
        f"{wanted[0].lower()}{wanted[1:]}, but is {'empty' if given is None else repr(given)}.",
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
