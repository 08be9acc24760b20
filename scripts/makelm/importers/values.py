"""Reads one value of a job file as a number, a switch or text. A misfit raises `ValueError`."""

import math
import re
from collections.abc import Callable
from typing import Any

from makelm.errors import suggest

_OPEN, _CLOSE = "\ue000", "\ue001"
_TRUTHS = dict.fromkeys(("true", "yes", "on", "t", "y", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "f", "n", "0"), False
)


class Words(list[str]):
    """What follows a flag on a command line."""

    def certain(self) -> list[str]:
        """Less unset variables, unless a value is expected there: first, or after a weight."""
        return [
            word
            for before, word in zip(["1", *self], self, strict=False)
            if not is_all_unknown(word) or re.fullmatch(r"[\d.]+", before)
        ]


def unknown(spelling: str) -> str:
    """Stands, within text, for a part whose value only running a script would tell."""
    return f"{_OPEN}{spelling}{_CLOSE}"


def unknown_parts(written: str) -> list[str]:
    return re.findall(f"{_OPEN}([^{_CLOSE}]*){_CLOSE}", written)


def is_all_unknown(written: str) -> bool:
    return bool(re.fullmatch(f"({_OPEN}[^{_CLOSE}]*{_CLOSE})+", written))


def spelled(written: str) -> str:
    """With each unknown part as the script spells it."""
    return written.replace(_OPEN, "").replace(_CLOSE, "")


def words(raw: Any) -> list[str]:
    """A list of texts, or one. They may have unknown parts."""
    if isinstance(raw, Words):
        raw = raw.certain()
    return [path(item) for item in raw] if isinstance(raw, list) else [path(raw)]


def path(raw: Any) -> str:
    """Text that may have unknown parts."""
    if isinstance(raw, Words):
        known = [word for word in raw if not is_all_unknown(word)] or raw[:1]
        if len(known) != 1:
            raise ValueError(f"it takes one value, and has {len(known) or 'none'}")
        raw = known[0]
    if isinstance(raw, list | dict):
        raise ValueError("one value is expected here, not several")
    if raw is None or raw == "":
        raise ValueError("it is empty. Give it a value")
    return str(raw)


def text(raw: Any) -> str:
    written = path(raw)
    if parts := unknown_parts(written):
        raise ValueError(
            f"the value of {parts[0]} can't be told without running the script. Write it out"
        )
    return written


def number(raw: Any) -> float:
    written = text(raw)
    try:
        value = float(written)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"'{written}' is no number. Write it as 0.001 or 1e-3")
    return value


def integer(raw: Any) -> int:
    value = number(raw)
    if not value.is_integer() or abs(value) > 2**53:
        raise ValueError(f"'{text(raw)}' is no whole number, or far too large")
    return int(value)


def count(raw: Any) -> int:
    if (value := integer(raw)) < 1:
        raise ValueError(f"it should be 1 or more, but is {value}")
    return value


def switch(raw: Any) -> bool:
    """A flag with no value is on."""
    if isinstance(raw, Words) and all(map(is_all_unknown, raw)):
        return True
    if (written := text(raw)).lower() not in _TRUTHS:
        raise ValueError(f"'{written}' is neither true nor false")
    return _TRUTHS[written.lower()]


def one_of(*choices: str) -> Callable[[Any], str]:
    def choose(raw: Any) -> str:
        if (written := text(raw)).lower() not in choices:
            raise ValueError(f"'{written}' can't be imported. {suggest(written, choices)}")
        return written.lower()

    return choose


def as_duration(seconds: int) -> str:
    """As a profile spells it."""
    parts = {"h": seconds // 3600, "m": seconds // 60 % 60, "s": seconds % 60}
    return "".join(f"{amount}{unit}" for unit, amount in parts.items() if amount) or "0s"
