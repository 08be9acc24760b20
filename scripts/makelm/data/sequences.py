"""The sequences of several Megatron shards as one list."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from makelm.data.megatron import MegatronReader

# An open shard holds four file descriptors, and a process often has only 1,024.
_MAX_OPEN_SHARDS = 32


class Sequences:
    def __init__(self, prefixes: Sequence[Path]) -> None:
        self._prefixes = list(prefixes)
        self._open = lru_cache(_MAX_OPEN_SHARDS)(MegatronReader)
        self._starts = np.cumsum([0, *(self._open(prefix).num_sequences for prefix in prefixes)])
        self.num_tokens = sum(self._open(prefix).num_tokens for prefix in prefixes)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> NDArray[Any]:
        shard = int(self._starts.searchsorted(index, "right")) - 1
        return self._open(self._prefixes[shard]).sequence(index - int(self._starts[shard]))

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        shards = self._starts.searchsorted(indices, "right") - 1
        lengths = np.empty(len(indices), np.int64)
        for shard in np.unique(shards).tolist():
            within = indices[shards == shard] - self._starts[shard]
            lengths[shards == shard] = self._open(self._prefixes[shard]).lengths[within]
        return lengths
