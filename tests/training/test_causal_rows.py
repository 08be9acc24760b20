"""Megatron's schedule and split, and how corpora become rows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from makelm.config.training import Schedule
from makelm.data.megatron import write_megatron
from makelm.data.token_stream import TokenSpan, TokenStream, split_bounds
from makelm.training.causal_rows import Blend, CausalDataLoader, HeldOutRows
from makelm.training.optimizers import make_schedule


def counting(folder, first, count):
    """A part whose ids count up from `first`, between tokens that are not its own."""
    with write_megatron(folder / str(first), "<u2") as writer:
        writer.add(np.array([9999, *range(first, first + count), 9999]), np.array([1, count, 1]))
    return TokenSpan.of_sequences(TokenStream([folder / str(first)]), 1, 2)


@pytest.mark.parametrize(
    ("updates", "rate"),
    [(0, 0), (100, 4.6875e-6), (3200, 1.5e-4), (161600, 8e-5), (320000, 1e-5), (400000, 1e-5)],
)
def test_the_schedule_has_megatrons_values(updates, rate):
    schedule = Schedule(
        kind="cosine", warmup_fraction=0.01, decay_steps=320000, min_learning_rate=1e-5
    )
    assert make_schedule(schedule, 1.5e-4, 100)(updates) == pytest.approx(rate, rel=1e-12)


@pytest.mark.parametrize(
    ("count", "bounds"),
    [
        (1000, [0, 949, 999, 1000]),
        (12345, [0, 11716, 12333, 12345]),
        (100, [0, 95, 100, 100]),
        (500, [0, 475, 500, 500]),
    ],
)
def test_the_split_has_megatrons_bounds(count, bounds):
    assert split_bounds([949, 50, 1], count) == bounds


@settings(deadline=None, derandomize=True, max_examples=25)
@given(st.lists(st.floats(0.001, 100), min_size=1, max_size=4))
def test_a_blend_keeps_to_its_shares_and_skips_no_sample(weights):
    blend, seen = Blend(weights), [0] * len(weights)
    for sample in range(100):
        corpus, before = blend.locate(sample)
        assert before == seen[corpus]
        seen[corpus] += 1
        assert blend.counts(sample + 1) == seen
        due = np.array(weights) / sum(weights) * (sample + 1)
        assert np.abs(due - seen).max() <= len(weights) / 2


def test_a_pass_predicts_each_token_once_and_the_next_is_cut_elsewhere(tmp_path):
    part = counting(tmp_path, 0, 161)
    feed = CausalDataLoader([part], None, 8, 4, seed=0)
    first, second = (feed.collate(range(start, start + 20)).tensors for start in (0, 20))
    assert feed.steps_per_epoch == 5
    assert sorted(first["labels"].flatten().tolist()) == list(range(1, 161))
    assert first["input_ids"][:, 0].tolist() != list(range(0, 160, 8))
    assert len(set(second["labels"].flatten().tolist())) == 160
    assert set(second["input_ids"][:, 0].tolist()) != set(first["input_ids"][:, 0].tolist())
    for batch in (first, second):
        assert ((batch["input_ids"] + 1) % 161 == batch["labels"]).all()
    assert feed.collate([27]).tensors["labels"][0].tolist() == second["labels"][7].tolist()
    other = CausalDataLoader([part], None, 8, 4, seed=1).collate(range(20)).tensors
    assert other["labels"].tolist() != first["labels"].tolist()


@pytest.mark.parametrize(("weights", "share"), [(None, 0.2), ([3, 1], 0.75)])
def test_corpora_are_drawn_by_weight_or_else_by_size(tmp_path, weights, share):
    feed = CausalDataLoader(
        [counting(tmp_path, 0, 41), counting(tmp_path, 1000, 161)], weights, 4, 4, 0
    )
    assert (feed.collate(range(100)).tensors["labels"] < 1000).sum() == 400 * share
    assert feed.passes(25) == pytest.approx([100 * share / 10, 100 * (1 - share) / 40])


def test_held_out_rows_score_every_token_but_each_parts_first(tmp_path):
    rows = HeldOutRows([counting(tmp_path, 0, 11), counting(tmp_path, 100, 9)], 4)
    batch = rows.collate(range(rows.num_rows))
    labels = batch.tensors["labels"][batch.tensors["scored"]]
    assert labels.tolist() == [*range(1, 11), *range(101, 109)]
    assert batch.num_targets == 18
