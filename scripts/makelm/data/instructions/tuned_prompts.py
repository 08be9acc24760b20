"""Remembers, in a model's folder, the prompts that it was tuned on: as hashes, not as text."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from makelm.data.instructions.rows import InstructionRow
from makelm.data.instructions.subsets import draw

_FILE = "tuned_prompts.npy"


def record_prompts(model: Path, rows: Sequence[InstructionRow], start: Path) -> None:
    """Those of the model `start`, from which the tuning began, stay on record."""
    if len(hashes := np.union1d(_recorded(start), _hashes(rows))):
        np.save(model / _FILE, hashes)


def count_tuned_on(model: Path, rows: Sequence[InstructionRow]) -> int:
    return int(np.isin(_hashes(rows), _recorded(model)).sum())


def _hashes(rows: Sequence[InstructionRow]) -> NDArray[np.uint64]:
    return np.array([draw(row.question) for row in rows], np.uint64)


def _recorded(model: Path) -> NDArray[np.uint64]:
    return np.load(model / _FILE) if (model / _FILE).is_file() else np.empty(0, np.uint64)
