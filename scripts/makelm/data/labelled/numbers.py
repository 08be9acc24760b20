"""Numbers as spreadsheets write them."""

import math
import re
from typing import Any

_SIGNS = str.maketrans("\N{MINUS SIGN}\N{FULLWIDTH FULL STOP}", "-.")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


def as_number(cell: Any) -> float | None:
    """The finite number that a cell spells, with a decimal point or comma."""
    text = str(cell).strip().translate(_SIGNS)
    if not _NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return number if math.isfinite(number) else None
