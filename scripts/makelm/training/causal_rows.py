"""Rows of inputs and next-token labels, cut from documents that lie end to end."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, compress

import numpy as np
import torch
from numpy.typing import NDArray

from makelm.data.token_stream import TokenSpan
from makelm.training.objective import Batch, DataLoader
from makelm.training.sampling import Indices, Leg, Order


def next_token_batch(rows: Indices, scored: NDArray[np.bool_] | None = None) -> Batch:
    """From (rows, length + 1) tokens. `scored` marks the labels that count, by default all."""
    arrays = {"input_ids": rows[:, :-1], "labels": rows[:, 1:]}
    tensors = {name: torch.from_numpy(values.copy()) for name, values in arrays.items()}
    size = arrays["labels"].size
    if scored is None:
        return Batch(tensors, size, size)
    return Batch(tensors | {"scored": torch.from_numpy(scored)}, int(scored.sum()), size)


class Blend:
    """Deals samples to corpora so that, at every point, each has had its share."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = [Fraction(str(weight)) for weight in weights]
        # Each corpus takes its share of the samples that those before it left.
        self._shares = [weight and weight / sum(exact[n:]) for n, weight in enumerate(exact)]

    def locate(self, sample: int) -> tuple[int, int]:
        """The sample's corpus, and how many samples that corpus had before."""
        for corpus, share in enumerate(self._shares):
            before = _taken(share, sample)
            if _taken(share, sample + 1) > before:
                return corpus, before
            sample -= before
        raise AssertionError("the last corpus takes all that is left")

    def counts(self, samples: int) -> list[int]:
        """How many of the first `samples` each corpus has had."""
        counts: list[int] = []
        for share in self._shares:
            counts.append(_taken(share, samples - sum(counts)))
        return counts


def _taken(share: Fraction, samples: int) -> int:
    return (2 * samples * share.numerator + share.denominator) // (2 * share.denominator)


def corpus_seeds(seed: int, count: int) -> list[int]:
    return [int(each) for each in np.random.SeedSequence(seed).generate_state(count)]


class CausalDataLoader(DataLoader):
    """Each corpus goes through its rows in a new order, and cut at new places, in every pass."""

    def __init__(
        self,
        parts: Sequence[TokenSpan],
        weights: Sequence[float] | None,
        length: int,
        batch_size: int,
        seed: int,
        earlier: Sequence[Sequence[Leg]] = (),
    ) -> None:
        """`earlier` has, for each corpus, the runs that this one continues."""
        self._parts, self._length, self._batch_size = parts, length, batch_size
        self._num_rows = [(part.num_tokens - 1) // length for part in parts]
        self._blend = Blend(weights or self._num_rows)
        seeds = corpus_seeds(seed, len(parts))
        self._orders = list(map(Order, self._num_rows, seeds, earlier or [()] * len(parts)))
        self.steps_per_epoch = sum(compress(self._num_rows, weights or self._num_rows)) / batch_size
        self.tokens_per_step = batch_size * length

    def samples(self, step: int) -> Sequence[int]:
        return range(step * self._batch_size, (step + 1) * self._batch_size)

    def collate(self, samples: Sequence[int]) -> Batch:
        corpora, draws = np.array([self._blend.locate(sample) for sample in samples]).T
        rows = np.empty((len(samples), self._length + 1), np.int64)
        for corpus in set(corpora.tolist()):
            places = np.flatnonzero(corpora == corpus)
            chosen = self._orders[corpus].items(draws[places])
            for place, row in zip(places, chosen.tolist(), strict=True):
                start = self._shift(corpus, int(draws[place])) + row * self._length
                rows[place] = self._parts[corpus].read(start, self._length + 1)
        return next_token_batch(rows)

    def passes(self, steps: int) -> list[float]:
        """How often each corpus has been gone through."""
        counts = self._blend.counts(steps * self._batch_size)
        return [count / size for count, size in zip(counts, self._num_rows, strict=True)]

    def _shift(self, corpus: int, draw: int) -> int:
        epoch, seed = self._orders[corpus].pass_of(draw)
        if not epoch:
            return 0
        random = np.random.default_rng([seed, epoch])
        return int(random.integers(self._parts[corpus].num_tokens))


class HeldOutRows:
    """Each part's tokens but its first, once, in order. A part's last row may be short."""

    def __init__(self, parts: Sequence[TokenSpan], length: int) -> None:
        self._parts, self._length = parts, length
        sizes = (math.ceil(max(0, part.num_tokens - 1) / length) for part in parts)
        self._firsts = [0, *accumulate(sizes)]
        self.num_rows = self._firsts[-1]

    def collate(self, samples: Sequence[int]) -> Batch:
        rows = np.zeros((len(samples), self._length + 1), np.int64)
        scored = np.zeros((len(samples), self._length), bool)
        for place, sample in enumerate(samples):
            corpus = bisect_right(self._firsts, sample) - 1
            part, start = self._parts[corpus], (sample - self._firsts[corpus]) * self._length
            size = min(self._length, part.num_tokens - 1 - start)
            rows[place, : size + 1], scored[place, :size] = part.read(start, size + 1), True
        return next_token_batch(rows, scored)
