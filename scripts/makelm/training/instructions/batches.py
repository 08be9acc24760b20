"""Makes batches of examples, padded or packed. An update has the same examples either way."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from makelm.data.instructions.codec import Example
from makelm.training.objective import Batch, Feed
from makelm.training.sampling import spread

Row = Sequence[Example]
"""The examples that share one row of a batch."""

_SAMPLE_FOR_LENGTH = 128


def pack(examples: Sequence[Example], size: int | None) -> list[list[Example]]:
    """Longest first, each into the first row that has room. Without `size`, a row for each."""
    rows: list[list[Example]] = []
    room: list[int] = []
    for example in sorted(examples, key=len, reverse=True):
        fitting = (place for place, left in enumerate(room) if left >= len(example))
        place = next(fitting, len(rows)) if size else len(rows)
        if place == len(rows):
            rows.append([])
            room.append(size or 0)
        rows[place].append(example)
        room[place] -= len(example)
    return rows


def collate(rows: Sequence[Row], *, packed: bool) -> Batch:
    """Segments number a row's examples from 1, and its padding 0."""
    columns: dict[str, Callable[[Example, int], np.ndarray]] = {
        "input_ids": lambda example, _: example.tokens[:-1],
        "labels": lambda example, _: example.tokens[1:],
        "scored": lambda example, _: example.scored[1:],
    }
    if packed:
        columns["segments"] = lambda example, number: np.full(len(example.tokens) - 1, number)
        columns["positions"] = lambda example, _: np.arange(len(example.tokens) - 1)
    if len(rows[0][0].source):
        columns["source"] = lambda example, _: example.source
        columns["source_segments"] = lambda example, number: np.full(len(example.source), number)
    tensors = {}
    for name, column in columns.items():
        joined = [
            np.concatenate([column(example, number) for number, example in enumerate(row, 1)])
            for row in rows
        ]
        padded = np.zeros(
            (len(rows), max(map(len, joined))), bool if name == "scored" else np.int64
        )
        for place, values in enumerate(joined):
            padded[place, : len(values)] = values
        tensors[name] = torch.from_numpy(padded)
    # Indexing by the mask itself would make the host wait for a GPU.
    tensors["slots"] = tensors["scored"].flatten().nonzero()[:, 0]
    num_tokens = sum(len(example) for row in rows for example in row)
    return Batch(tensors, len(tensors["slots"]), num_tokens)


class AnswerFeed(Feed):
    """Each epoch has every example once, in a new order. A sample is one row of one update.

    Updates are not grouped by length, since that would also group them by task.
    """

    def __init__(
        self,
        example: Callable[[int, int], Example],
        count: int,
        batch_size: int,
        seed: int,
        pack_size: int | None,
    ) -> None:
        """`example` takes an example's number and the epoch."""
        self._example, self._batch_size, self._pack_size = example, batch_size, pack_size
        self._order = functools.lru_cache(1)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(count)
        )
        self.rows = functools.lru_cache(1)(self._make_rows)
        self.steps_per_epoch = self._steps = math.ceil(count / batch_size)
        lengths = [len(example(number, 0)) for number in spread(count, _SAMPLE_FOR_LENGTH)]
        self.mean_length = sum(lengths) / len(lengths)
        self.tokens_per_step = self.mean_length * count / self._steps

    def samples(self, step: int) -> Sequence[int]:
        first = step * self._batch_size
        return list(range(first, first + len(self.rows(step))))

    def collate(self, samples: Sequence[int]) -> Batch:
        places = (divmod(sample, self._batch_size) for sample in samples)
        return collate([self.rows(step)[row] for step, row in places], packed=bool(self._pack_size))

    def _make_rows(self, step: int) -> list[list[Example]]:
        epoch, place = divmod(step, self._steps)
        numbers = self._order(epoch)[place * self._batch_size : (place + 1) * self._batch_size]
        return pack([self._example(int(number), epoch) for number in numbers], self._pack_size)
