"""Orders of examples, computed from the seed rather than stored or replayed."""

import functools
import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_FEISTEL_ROUNDS = 8
# As in transformers' length-grouped sampler: long enough to pad little, short enough to mix.
_BATCHES_PER_GROUP = 50


def shuffled(samples: Indices, size: int, seed: int) -> Indices:
    """Which of `size` items each sample is: each run of `size` samples is a new permutation.

    A Feistel network with cycle walking, so time and memory don't depend on `size`.
    """
    epochs, places = (part.astype(np.uint64) for part in np.divmod(samples, size))
    keys = _mix(_mix(np.full_like(epochs, seed)) + epochs)
    half = np.uint64(max(2, math.ceil(size.bit_length() / 2)))
    low = (np.uint64(1) << half) - np.uint64(1)
    pending = np.ones(len(places), bool)
    while pending.any():
        left, right = places[pending] >> half, places[pending] & low
        for round_ in range(_FEISTEL_ROUNDS):
            left, right = (
                right,
                left ^ (_mix(_mix(keys[pending] + np.uint64(round_)) ^ right) & low),
            )
        places[pending] = (left << half) | right
        pending = places >= size
    return places.astype(np.int64)


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finaliser (Steele et al., 2014)."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


class Leg(NamedTuple):
    """One run's part of the way through a corpus."""

    seed: int
    draws: int


class Order:
    """Which of `size` items each of a run's draws is, after the `earlier` runs' draws.

    What those left of their last pass comes first, shuffled anew by this run's seed.
    """

    def __init__(self, size: int, seed: int, earlier: Sequence[Leg] = ()) -> None:
        self._size = size
        self._seeds = [*(leg.seed for leg in earlier), seed]
        self._starts = [0, *accumulate(leg.draws for leg in earlier)]

    def items(self, draws: Indices) -> Indices:
        size, places = self._size, draws + self._starts[-1]
        items, pending = np.empty_like(places), np.ones(len(places), bool)
        for seed, start in zip(self._seeds[::-1], self._starts[::-1], strict=True):
            left = -start % size
            is_own = pending & (places >= start + left)
            items[is_own] = shuffled(places[is_own], size, seed)
            pending &= ~is_own
            if not pending.any():
                break
            # The rest become places of the run before, as if that had gone on.
            places[pending] = start + shuffled(places[pending] - start, left, seed)
        return items

    def pass_of(self, draw: int) -> tuple[int, int]:
        """The draw's pass over the items, and the seed of the run that began this pass."""
        epoch = (self._starts[-1] + draw) // self._size
        return epoch, self._seeds[bisect_right(self._starts, epoch * self._size) - 1]


class LengthGrouped:
    """Shuffled batches of examples of similar length. Each epoch has every example once."""

    def __init__(self, lengths: Indices, batch_size: int, seed: int) -> None:
        self._lengths, self._batch_size, self._seed = lengths, batch_size, seed
        self.steps_per_epoch = math.ceil(len(lengths) / batch_size)
        self._epoch = functools.lru_cache(1)(self._make_epoch)

    def batch(self, step: int) -> list[int]:
        epoch, index = divmod(step, self.steps_per_epoch)
        return self._epoch(epoch)[index].tolist()  # type: ignore[no-any-return]

    def _make_epoch(self, epoch: int) -> list[Indices]:
        random = np.random.default_rng([self._seed, epoch])
        order = random.permutation(len(self._lengths))
        # At least four groups, or a small set would form the same batches in every epoch.
        group = self._batch_size * min(_BATCHES_PER_GROUP, max(1, self.steps_per_epoch // 4))
        batches = []
        for start in range(0, len(order), group):
            members = order[start : start + group]
            members = members[np.argsort(self._lengths[members], kind="stable")]
            batches += np.split(members, range(self._batch_size, len(members), self._batch_size))
        return [batches[index] for index in random.permutation(len(batches))]


def spread(size: int, count: int) -> list[int]:
    """At most `count` of `size` indices, evenly spaced."""
    count = min(size, count)
    return [index * size // count for index in range(count)]
