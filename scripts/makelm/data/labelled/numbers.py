"""Numbers as spreadsheets write them."""

import math
import re
from typing import Any

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)


def as_number(cell: Any) -> float | None:
    """The finite number that a cell spells, with a decimal point or comma."""
    text = str(cell).strip().replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return number if math.isfinite(number) else None
