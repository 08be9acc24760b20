"""Numbers that may be written as `2M`."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from makelm.spelling import quoted

_POWERS = {"k": 3, "K": 3, "M": 6, "B": 9, "G": 9, "T": 12, "P": 15}


def _read_suffix(value: Any) -> Any:
    match = isinstance(value, str) and re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?([A-Za-z])", value)
    if not match:
        return value
    if match[2] not in _POWERS:
        raise ValueError(
            f"{quoted(value)} is no number. Write it as 2000000, 2e6 or 2M (k, M, B, T, P)"
        )
    number = Decimal(match[1]).scaleb(_POWERS[match[2]])
    return int(number) if number == int(number) else float(number)


_Suffixed = Annotated[str, Field(pattern=rf"^\d+(\.\d+)? ?[{''.join(_POWERS)}]$")]
"""For the schema that editors check a study by."""
Count = Annotated[
    PositiveInt, BeforeValidator(_read_suffix, json_schema_input_type=PositiveInt | _Suffixed)
]
Amount = Annotated[
    PositiveFloat, BeforeValidator(_read_suffix, json_schema_input_type=PositiveFloat | _Suffixed)
]
