"""The JSONL files that steps hand to each other and to users."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


def write_lines(path: Path, values: Iterable[Any]) -> None:
    with path.open("w", encoding="utf-8") as handle:
        for value in values:
            handle.write(json.dumps(value, allow_nan=False) + "\n")


def read_lines(path: Path) -> Iterator[Any]:
    with path.open("rb") as handle:
        yield from map(json.loads, handle)
