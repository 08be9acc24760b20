"""A sliding window that predicts each token of a text exactly once."""

import math
from collections.abc import Sequence

import numpy as np

from makelm.data.splits import Part
from makelm.training.causal_rows import next_token_batch
from makelm.training.objective import Batch


class Windows:
    """The first window scores all its tokens, and each later one those that are new in it.

    The token `first` stands before the text. With `repeat_first` it begins every window, in place
    of the oldest token, and so the stride is at most one less than the window.
    """

    def __init__(
        self, text: Part, window: int, stride: int, first: int, repeat_first: bool
    ) -> None:
        self._text, self._first, self._repeat_first = text, first, repeat_first
        self._length = min(window, text.num_tokens)
        self.stride = min(stride, window - repeat_first)
        self.count = 1 + math.ceil((text.num_tokens - self._length) / self.stride)

    def scored_before(self, index: int) -> int:
        """How many tokens the windows before this one score."""
        if index == 0:
            return 0
        return min(self._text.num_tokens, self._length + (index - 1) * self.stride)

    def collate(self, indices: Sequence[int]) -> Batch:
        rows = np.full((len(indices), self._length + 1), self._first, np.int64)
        scored = np.zeros((len(indices), self._length), bool)
        for place, index in enumerate(indices):
            end = self.scored_before(index + 1)
            size = self._length + (index > 0 and not self._repeat_first)
            rows[place, -size:] = self._text.read(end - size, size)
            scored[place, self.scored_before(index) - end :] = True
        return next_token_batch(rows, scored)
