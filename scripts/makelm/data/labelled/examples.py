"""One split's examples, and the normalised file that holds them."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from makelm.files import read_json


@dataclass(frozen=True)
class Examples:
    first: list[str]
    second: list[str] | None
    labels: list[int] | list[float] | None

    def __len__(self) -> int:
        return len(self.first)


def save_examples(folder: Path, split: str, examples: Examples) -> str:
    """Write the split, and return a fingerprint of its texts and labels."""
    content = json.dumps(vars(examples), separators=(",", ":"), allow_nan=False).encode()
    (folder / f"{split}.json").write_bytes(content)
    return hashlib.sha256(content).hexdigest()[:20]


def load_examples(folder: Path, split: str) -> Examples:
    return Examples(**read_json(folder / f"{split}.json"))
