"""A task's checked examples as a step stores them: a JSON list of objects for each split."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from makelm.data.labelled.records import read_ids, write_ids
from makelm.files import read_json

Example = dict[str, Any]
SPLITS = ("train", "validation", "test")


def save_splits(
    folder: Path, splits: Mapping[str, list[Example]], texts: Callable[[Example], list[str]]
) -> dict[str, Any]:
    """Returns the step's result. Each example's `id` is kept apart: no result depends on it."""
    ids = {split: [one.pop("id", None) for one in examples] for split, examples in splits.items()}
    write_ids(
        folder, {s: each if set(map(str, each)) != {"None"} else None for s, each in ids.items()}
    )
    result: dict[str, Any] = {"rows": {}, "characters": {}, "fingerprints": {}}
    for split, examples in splits.items():
        content = json.dumps(examples).encode()
        (folder / f"{split}.json").write_bytes(content)
        result["rows"][split] = len(examples)
        result["characters"][split] = sum(len(text) for one in examples for text in texts(one))
        result["fingerprints"][split] = hashlib.sha256(content).hexdigest()[:20]
    return result


def load_split(folder: Path, split: str) -> list[Example]:
    return list(read_json(folder / f"{split}.json"))


def describe(rows: Any, split: str, _: Path, task: Path) -> Any:
    """A run's per-example rows with the ids and the fields of their examples."""
    source = "train" if split == "holdout" else split
    if ids := read_ids(task, source):
        rows = rows.assign(id=[ids[index] for index in rows["index"]])
    if not (task / f"{source}.json").exists():  # `makelm gc` may have freed it.
        return rows
    examples = load_split(task, source)
    return rows.assign(**{name: [examples[i][name] for i in rows["index"]] for name in examples[0]})
