"""Values that the user has yet to give, as `makelm import` leaves them: `FILL_IN what is due`."""

import re
from collections.abc import Iterator
from typing import Any

_PLACEHOLDER = re.compile(r"FILL_IN(?:[ :]+(.*))?", re.DOTALL)


def placeholder(wanted: str) -> str:
    return f"FILL_IN {wanted}"


def is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and bool(_PLACEHOLDER.fullmatch(value))


def find_placeholders(
    value: Any, address: tuple[str | int, ...] = ()
) -> Iterator[tuple[tuple[str | int, ...], str]]:
    """The address of each placeholder, and what is due there."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from find_placeholders(item, (*address, key))
    elif isinstance(value, str) and (match := _PLACEHOLDER.fullmatch(value)):
        yield address, match[1] or "a value"
