"""Optimus's loss and its cyclical beta, against the formulas."""

import numpy as np
import pytest
import torch
from support.vaes import bare_batch, bare_vae, tiny_vae, transformers_nats
from torch.distributions import Normal, kl_divergence

from makelm.data.megatron import write_megatron
from makelm.data.token_stream import Sequences
from makelm.objectives.vae.spec import Kl, Vae
from makelm.objectives.vae.steps import VaeLoss, beta_at, beyond_free_bits
from makelm.training.sentences import SentenceDataLoader

ROWS = [[5], [6, 7, 8, 9], [10, 11]]
CONSTANT = {"ratio_zero": 0, "ratio_increase": 0}


def gradients(loss, vae):
    return torch.autograd.grad(loss, list(vae.parameters()))


@pytest.mark.parametrize(
    ("kl", "betas"),
    [
        ({"cycles": 1}, [0] * 9 + [0.25, 0.5, 0.75] + [1] * 4),
        ({"cycles": 2, "beta": 0.5}, ([0] * 5 + [0.25, 0.5, 0.5]) * 2),
        # Cycles of 16/3 updates start at 0, 5 and 10.
        ({"cycles": 3}, [0, 0, 0, 0, 0.75] * 3 + [1]),
        ({"beta": 0.3, **CONSTANT}, [0.3] * 16),
        ({"beta": 0}, [0] * 16),
    ],
)
def test_beta_has_optimuss_values(kl, betas):
    assert [beta_at(Kl(**kl), step, 16) for step in range(16)] == pytest.approx(betas)


def test_beta_follows_the_clock_under_a_budget_in_hours():
    betas = [beta_at(Kl(cycles=2), hours, 0.2, timed=True) for hours in (0.04, 0.06, 0.09, 0.16)]
    assert betas == pytest.approx([0, 0.4, 1, 0.4])


def test_free_bits_have_the_gradient_of_a_floor_and_not_its_value():
    kl = torch.tensor([[0.2, 0.7], [0.9, 1.1]], requires_grad=True)
    assert beyond_free_bits(kl, 0.5).tolist() == pytest.approx([0.7, 2.0])
    ours, floor = beyond_free_bits(kl, 0.5).sum(), kl.clamp(min=0.5).sum()
    assert torch.autograd.grad(ours, kl)[0].equal(torch.autograd.grad(floor, kl)[0])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("beta", "free_bits"), [(0, 0), (0.7, 0), (0.7, 0.1)])
def test_loss_and_gradients_are_those_of_each_sentence_alone(beta, free_bits, weighted):
    vae, batch = bare_vae(), bare_batch(ROWS, (3,))
    kl = {"beta": beta, "free_bits": free_bits, **CONSTANT}
    objective = VaeLoss(vae, Vae(**tiny_vae(kl=kl, length_weighting=weighted)))
    objective.begin_update(0, 8)
    found = objective(batch)
    loss, elbos, charged = 0, [], []
    for row, noise in zip(ROWS, batch["noise"], strict=True):
        pooled = vae.encoder(torch.tensor([[1, *row, 2]])).pooler_output
        mean, log_variance = vae.latent["posterior"](pooled).chunk(2, 1)
        posterior = Normal(mean, log_variance.exp().sqrt())
        (nats,) = transformers_nats(vae, mean + posterior.scale * noise, row)
        each = kl_divergence(posterior, Normal(0.0, 1.0))[0]
        loss += nats / (len(row) + 2 if weighted else 1) + beta * each[each > free_bits].sum()
        elbos.append(nats + each.sum())
        charged += (each > free_bits).tolist()
    assert any(charged) and all(charged) == (not free_bits)
    torch.testing.assert_close(found["loss"], loss)
    torch.testing.assert_close(found["example_loss"], torch.stack(elbos))
    torch.testing.assert_close(found["reconstruction"] + found["kl"], sum(elbos))
    torch.testing.assert_close(
        gradients(found["loss"], vae), gradients(loss, vae), rtol=1e-4, atol=1e-4
    )


def test_recomputed_activations_give_the_same_gradients_under_dropout():
    vae, batch, found, calls = bare_vae(), bare_batch(ROWS, (3,)), [], []
    objective = VaeLoss(vae, Vae(**tiny_vae())).train()
    vae.decoder.transformer.h[0].ln_1.register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(2):
        torch.manual_seed(1)
        found.append(gradients(objective(batch)["loss"], vae))
        for half in (vae.encoder, vae.decoder):
            half.activation_checkpointing_enable()
    assert len(calls) == 1 + 2
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_each_epoch_has_every_sentence_of_every_shard_once(tmp_path):
    for name, count in (("a", 60), ("b", 43)):
        with write_megatron(tmp_path / name, "<u2") as writer:
            for index in range(count):
                writer.add(np.arange(1 + index % 7))
    feed = SentenceDataLoader(Sequences([tmp_path / "a", tmp_path / "b"]), None, 8, seed=0)
    assert feed.steps_per_epoch == 13
    first, second = (
        [sample % 103 for step in range(start, start + 13) for sample in feed.samples(step)]
        for start in (0, 13)
    )
    assert sorted(first) == sorted(second) == list(range(103))
    assert first != second
