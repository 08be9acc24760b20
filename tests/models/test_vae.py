"""The VAE's forward passes against transformers' own."""

import pytest
import torch
from support.vaes import bare_batch, bare_vae, transformers_logits

INJECTIONS = ["both", "memory", "embedding"]


def test_the_posterior_is_two_halves_of_a_map_of_the_pooled_output_whatever_the_padding():
    vae, rows = bare_vae(), [[5], [6, 7, 8, 9]]
    batch = bare_batch(rows, (3,))
    found = torch.cat(vae.encode(batch["encoder_ids"], batch["encoder_mask"]), 1)
    alone = torch.cat([vae.encoder(torch.tensor([[1, *row, 2]])).pooler_output for row in rows])
    torch.testing.assert_close(found, alone @ vae.latent["posterior"].weight.T)


@pytest.mark.parametrize("injection", INJECTIONS)
def test_the_latent_enters_by_the_chosen_routes(injection):
    vae, latent, ids = bare_vae(injection), torch.randn(2, 3), torch.randint(20, (2, 5))
    routes = ["memory", "embedding"] if injection == "both" else [injection]
    assert list(vae.latent.state_dict()) == [f"{name}.weight" for name in ("posterior", *routes)]
    logits = vae.decoder.lm_head(vae.decode(latent, ids))
    torch.testing.assert_close(logits, transformers_logits(vae, latent, ids))


@pytest.mark.parametrize("injection", INJECTIONS)
def test_decoding_a_token_at_a_time_equals_decoding_all_at_once(injection):
    vae, latent, ids, cache = bare_vae(injection), torch.randn(2, 3), torch.randint(20, (2, 4)), []
    steps = [vae.decode(latent, column, cache) for column in ids.split(1, 1)]
    torch.testing.assert_close(torch.cat(steps, 1), vae.decode(latent, ids))
