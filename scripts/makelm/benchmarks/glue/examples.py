"""One split's examples, and the normalised file that holds them."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

from makelm.data.labelled.records import read_ids
from makelm.files import read_json
from makelm.store.manifest import read_manifest
from makelm.store.store import MANIFEST


@dataclass(frozen=True)
class Examples:
    first: Sequence[str]
    second: Sequence[str] | None
    labels: Sequence[Any] | None
    """Class ids, scores, or for each example a truth value for each class."""
    ids: list[Any] | None = field(default=None, compare=False)
    """The user's own. They are kept apart, since no result depends on them."""

    def __len__(self) -> int:
        return len(self.first)


def save_examples(folder: Path, split: str, examples: Examples) -> str:
    """Write the split, and return a fingerprint of its texts and labels."""
    path = folder / f"{split}.json"
    with path.open("w", encoding="ascii") as file:
        for opening, (name, column) in zip("{,,", vars(examples).items(), strict=False):
            file.write(f'{opening}"{name}":')
            file.writelines(["null"] if column is None else _json_list(column))
        file.write("}")
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:20]


def _json_list(values: Iterable[object]) -> Iterator[str]:
    """In parts, so that the whole text is never held."""
    encode = json.JSONEncoder(allow_nan=False).encode
    yield "["
    yield from ("," * bool(index) + encode(value) for index, value in enumerate(values))
    yield "]"


def load_examples(folder: Path, split: str) -> Examples:
    return Examples(**read_json(folder / f"{split}.json"))


def texts_of(folder: Path, split: str) -> list[list[str]]:
    examples = load_examples(folder, split)
    columns = filter(None, (examples.first, examples.second))
    return [list(texts) for texts in zip(*columns, strict=True)]


def describe(rows: Any, split: str, _: Path, task: Path) -> Any:
    source = "train" if split == "holdout" else split
    known: dict[str, Sequence[Any] | None] = {"id": read_ids(task, source)}
    if (task / f"{source}.json").exists():  # `makelm gc` may have freed it.
        examples = load_examples(task, source)
        known |= {"text": examples.first, "second_text": examples.second}
    rows = rows.assign(**{n: [each[i] for i in rows["index"]] for n, each in known.items() if each})
    manifest = read_manifest(task / MANIFEST)
    for number, name in enumerate(names := (manifest and manifest.result["labels"]) or ()):
        if "probabilities" in rows:
            rows[f"p({name})"] = [each[number] for each in rows["probabilities"]]
    for column in ("label", "prediction") if names else ():
        rows[column] = [
            list(compress(names, one)) if isinstance(one, list) else names[one]
            for one in rows[column]
        ]
    return rows.drop(columns="probabilities", errors="ignore")
