import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from makelm.training.sampling import LengthGrouped, shuffled


@given(st.integers(1, 3000), st.integers(0, 2**32 - 1), st.integers(0, 5))
def test_each_epoch_is_a_permutation(size, seed, epoch):
    order = shuffled(np.arange(size) + epoch * size, size, seed)
    assert sorted(order) == list(range(size))


def test_seeds_and_epochs_give_unrelated_orders():
    places = np.arange(5000)
    orders = [
        places,
        shuffled(places, 5000, 0),
        shuffled(places, 5000, 1),
        shuffled(places + 5000, 5000, 0),
    ]
    assert np.abs(np.corrcoef(orders) - np.eye(4)).max() < 0.05


def test_length_grouping_pads_little_and_keeps_shuffling():
    lengths = np.random.default_rng(0).integers(5, 128, 3001)
    sampler = LengthGrouped(lengths, 32, seed=0)
    steps = sampler.steps_per_epoch
    first, second = (
        [sampler.batch(epoch * steps + step) for step in range(steps)] for epoch in (0, 1)
    )
    assert sorted(index for batch in first for index in batch) == list(range(3001))
    assert sum(len(batch) * lengths[batch].max() for batch in first) < 1.1 * lengths.sum()
    assert not {frozenset(batch) for batch in first} & {frozenset(batch) for batch in second}
    trend = np.corrcoef(range(steps), [lengths[batch].mean() for batch in first])[0, 1]
    assert trend == pytest.approx(0, abs=0.25)
    assert LengthGrouped(lengths, 32, seed=0).batch(steps + 3) == second[3]
