"""The base of every section of a study or profile, and which of its fields enter keys."""

import re
from collections.abc import Mapping
from enum import Enum
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, field_validator, model_validator

from makelm.spelling import quoted

T = TypeVar("T")

LARGEST = 1e40
"""Above every 128-bit seed, and small enough that products of settings stay finite."""


class Keying(Enum):
    """Marks a field, through `Annotated`, that doesn't always enter keys."""

    NEVER = "never"
    """It can't change the output, or it names something that enters as an input."""
    UNLESS_DEFAULT = "unless default"
    """Newer than stored results, with a default that keeps their behaviour."""


class InvalidSetting(ValueError):
    """Raised by a check across fields, to point at the one that should change."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    shorthand: ClassVar[str | None] = None
    """The field that a bare value stands for, as in `optimizer: lamb`."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if cls.shorthand and isinstance(value, str):
            return {cls.shorthand: value}
        return value

    @field_validator("*", mode="wrap")
    @classmethod
    def _refuse_odd_numbers(cls, value: Any, validate: Any) -> Any:
        result = validate(value)
        if isinstance(value, bool) and type(result) in (int, float):
            raise ValueError(f"a number is expected here, not {str(value).lower()}")
        if any(type(one) is int and abs(one) >= LARGEST for one in as_list(result)):
            raise ValueError(f"the number is too large. Use one below {LARGEST:g}")
        return result

    @classmethod
    def pick(cls, values: "Settings | Mapping[str, Any]") -> Self:
        """These settings, out of a larger set."""
        given = values.model_dump() if isinstance(values, Settings) else values
        return cls.model_validate({name: given[name] for name in cls.model_fields if name in given})

    def keyed(self) -> dict[str, Any]:
        """The settings that decide the output. Unset (None) ones are always left out."""
        return {
            name: _plain(value)
            for name, left_out in _keyed_fields(type(self)).items()
            if (value := getattr(self, name)) is not None and value != left_out
        }


@cache
def _keyed_fields(settings: type[Settings]) -> dict[str, Any]:
    """Each with the value at which it is left out."""
    return {
        name: field.get_default() if Keying.UNLESS_DEFAULT in field.metadata else None
        for name, field in settings.model_fields.items()
        if Keying.NEVER not in field.metadata
    }


def _plain(value: Any) -> Any:
    if type(value) in (str, int, float, bool):  # Asking whether it is a Settings is slow.
        return value
    if isinstance(value, Settings):
        return value.keyed()
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


OneOrMore = Annotated[list[T], BeforeValidator(as_list)]

_MEGABYTES = {"m": 1, "g": 1024, "t": 1024**2}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_megabytes(value: Any) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([mgt])(?:i?b)?", str(value).strip().lower())
    if not match or float(match[1]) * _MEGABYTES[match[2]] < 1:
        raise ValueError(f"{quoted(value)} is no amount of memory. Write it as 500MB or 16GB")
    return int(float(match[1]) * _MEGABYTES[match[2]])


def parse_seconds(value: Any) -> int:
    text = str(value).strip().lower().replace(" ", "").replace("min", "m")
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        text = "{}h{}m{}s".format(*clock.groups())
    amount = r"(\d+(?:\.\d+)?)([smhd])"
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(amount, text))
    if not re.fullmatch(f"(?:{amount})+", text) or seconds < 1:
        raise ValueError(f"{quoted(value)} is no duration. Write it as 90s, 30m, 1h30m or 2d")
    return round(seconds)
