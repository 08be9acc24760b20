"""Megatron's split of a corpus into training, validation and test parts, by sequences in order."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from makelm.data.token_stream import TokenStream

PARTS = ("train", "validation", "test")


def split_bounds(weights: Sequence[float], count: int) -> list[int]:
    """The first sequence of each part, closed by `count`. The first part absorbs the rounding."""
    totals = list(accumulate(round(weight / sum(weights) * count) for weight in weights))
    return [0, *(max(0, total - (totals[-1] - count)) for total in totals)]


@dataclass(frozen=True)
class Part:
    """A run of a stream's tokens."""

    stream: TokenStream
    start: int
    num_tokens: int

    @classmethod
    def of_sequences(cls, stream: TokenStream, first: int, end: int) -> "Part":
        start = stream.token_start(first)
        return cls(stream, start, stream.token_start(end) - start)

    def read(self, start: int, length: int) -> NDArray[np.int64]:
        """Past its end, the part begins again."""
        start %= self.num_tokens
        before_end = min(length, self.num_tokens - start)
        tokens = self.stream.read(self.start + start, before_end)
        if before_end == length:
            return tokens
        return np.concatenate([tokens, self.read(0, length - before_end)])
