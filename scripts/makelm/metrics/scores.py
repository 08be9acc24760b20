"""The form in which steps report scores, and the per-example files behind them."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


def make_scores(
    split: str, values: Mapping[str, float], examples: int, fingerprint: str, **more: Any
) -> list[dict[str, Any]]:
    """`fingerprint` identifies the examples: scores with different ones are never compared."""
    return [
        {
            "split": split,
            "metric": metric,
            "value": float(value),
            "examples": examples,
            "fingerprint": fingerprint,
            **more,
        }
        for metric, value in values.items()
    ]


def write_examples(folder: Path, split: str, columns: Mapping[str, Sequence[Any]]) -> None:
    """`examples-<split>.jsonl`: a line for each example, with its value in each column."""
    with (folder / f"examples-{split}.jsonl").open("w", encoding="utf-8") as handle:
        for row in zip(*columns.values(), strict=True):
            handle.write(json.dumps(dict(zip(columns, row, strict=True)), allow_nan=False) + "\n")


def read_examples(folder: Path, split: str) -> dict[str, list[Any]]:
    """By column. Empty where the step kept no such file."""
    try:
        lines = (folder / f"examples-{split}.jsonl").read_bytes().splitlines()
    except FileNotFoundError:
        return {}
    rows = json.loads(b"[" + b",".join(lines) + b"]")
    return {name: [row[name] for row in rows] for name in (rows[0] if rows else ())}
