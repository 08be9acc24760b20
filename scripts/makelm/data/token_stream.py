"""Several Megatron shards as one stream, read by token or by sequence, and its splits."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from makelm.data.megatron import MegatronReader

# An open shard holds four file descriptors, and a process often has only 1,024.
_MAX_OPEN_SHARDS = 64
SPLITS = ("train", "validation", "test")


def shard_prefixes(folder: Path, split: str) -> list[Path]:
    """The shards of `train` or `validation` in a tokenized corpus, in order."""
    return sorted(path.with_suffix("") for path in folder.glob(f"{split}-*.idx"))


class TokenStream:
    def __init__(self, prefixes: Sequence[Path], max_open: int = _MAX_OPEN_SHARDS) -> None:
        self._prefixes = list(prefixes)
        self._open = lru_cache(max_open)(MegatronReader)
        self._starts = [0, *accumulate(self._open(prefix).num_tokens for prefix in prefixes)]
        self.num_tokens = self._starts[-1]
        self._firsts = [0, *accumulate(self._open(prefix).num_sequences for prefix in prefixes)]
        self.num_sequences = self._firsts[-1]

    def __reduce__(self) -> tuple[type, tuple[list[Path]]]:
        return type(self), (self._prefixes,)

    def token_start(self, sequence: int) -> int:
        """Where a sequence starts. One past the last sequence gives the end."""
        if sequence == self.num_sequences:
            return self.num_tokens
        shard = bisect_right(self._firsts, sequence) - 1
        reader = self._open(self._prefixes[shard])
        return self._starts[shard] + reader.token_start(sequence - self._firsts[shard])

    def document_ends(self) -> NDArray[np.int64]:
        """Where each document ends. Unlike all else here, this grows with the corpus."""
        ends = [np.empty(0, np.int64)]
        for start, reader in zip(self._starts, map(self._open, self._prefixes), strict=False):
            bounds = np.concatenate([[0], np.cumsum(reader.lengths, dtype=np.int64)])
            ends.append(start + bounds[reader.document_starts[1:]])
        return np.concatenate(ends)

    def read(self, start: int, length: int) -> NDArray[np.int64]:
        if start < 0 or length < 0 or start + length > self.num_tokens:
            raise IndexError(f"tokens {start} to {start + length} of {self.num_tokens}")
        tokens = np.empty(length, np.int64)
        done = 0
        while done < length:
            shard = bisect_right(self._starts, start + done) - 1
            first = start + done - self._starts[shard]
            part = self._open(self._prefixes[shard]).tokens[first : first + length - done]
            tokens[done : done + len(part)] = part
            done += len(part)
        return tokens


class Sequences(TokenStream):
    """The stream as a list of its sequences."""

    def __init__(self, prefixes: Sequence[Path]) -> None:
        super().__init__(prefixes, _MAX_OPEN_SHARDS // 2)  # A VAE reads two at a time.

    def __len__(self) -> int:
        return self.num_sequences

    def __getitem__(self, index: int) -> NDArray[Any]:
        shard = bisect_right(self._firsts, index) - 1
        return self._open(self._prefixes[shard]).sequence(index - self._firsts[shard])

    def lengths(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        shards = np.searchsorted(self._firsts, indices, "right") - 1
        lengths = np.empty(len(indices), np.int64)
        for shard in np.unique(shards).tolist():
            within = indices[shards == shard] - self._firsts[shard]
            lengths[shards == shard] = self._open(self._prefixes[shard]).lengths[within]
        return lengths


def split_bounds(weights: Sequence[float], count: int) -> list[int]:
    """As in Megatron: each split's first sequence, then `count`. The first absorbs the rounding."""
    totals = list(accumulate(round(weight / sum(weights) * count) for weight in weights))
    return [0, *(max(0, total - (totals[-1] - count)) for total in totals)]


@dataclass(frozen=True)
class TokenSpan:
    """A run of a stream's tokens."""

    stream: TokenStream
    start: int
    num_tokens: int

    @classmethod
    def of_sequences(cls, stream: TokenStream, first: int, end: int) -> "TokenSpan":
        start = stream.token_start(first)
        return cls(stream, start, stream.token_start(end) - start)

    def read(self, start: int, length: int) -> NDArray[np.int64]:
        """Past its end, the span begins again."""
        start %= self.num_tokens
        before_end = min(length, self.num_tokens - start)
        tokens = self.stream.read(self.start + start, before_end)
        if before_end == length:
            return tokens
        return np.concatenate([tokens, self.read(0, length - before_end)])
