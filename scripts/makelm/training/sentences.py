"""Batches of sentences with their latent noise, and the two terms of a VAE's loss on them."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from makelm.data.token_stream import Sequences
from makelm.data.tokenizers.sentences import TokenizerPair
from makelm.models.head_loss import HeadLoss
from makelm.models.vae.inputs import draw_noise, pad
from makelm.models.vae.model import SentenceVae
from makelm.training.engine import Collate
from makelm.training.objective import Batch, DataLoader, LossModule, Tensors
from makelm.training.sampling import Indices, Leg, Order

# Long enough to pad little, short enough to mix.
_BATCHES_PER_WINDOW = 50


class SentenceBatches:
    """Sample `n` is sentence `n % size`, with noise of its own."""

    def __init__(
        self,
        rows: Sequence[Sequences | list[list[int]]],
        tokenizers: TokenizerPair,
        noise_shape: tuple[int, ...],
        seed: tuple[int, int],
    ) -> None:
        """`rows` holds the encoder's ids and the decoder's."""
        self._for_encoder, self._for_decoder = rows
        assert len(self._for_encoder) == len(self._for_decoder)
        self._tokenizers, self._noise_shape, self._seed = tokenizers, noise_shape, seed

    def collate(self, samples: Sequence[int]) -> Batch:
        chosen = [sample % len(self._for_decoder) for sample in samples]
        ids, mask = pad([self._for_encoder[index] for index in chosen], self._tokenizers.encoder)
        text, used = pad([self._for_decoder[index] for index in chosen], self._tokenizers.decoder)
        tensors = {
            "encoder_ids": ids,
            "encoder_mask": mask,
            "decoder_ids": text,
            # Found here, so that the device is never asked for a shape.
            "slots": used[:, 1:].flatten().nonzero()[:, 0],
            "lengths": used.sum(1),
            "noise": draw_noise(self._seed, samples, self._noise_shape),
        }
        return Batch(tensors, len(samples), len(tensors["slots"]))


def _window_steps(steps_per_epoch: int) -> int:
    # At least four windows, or a small corpus would form the same batches in every epoch.
    return min(_BATCHES_PER_WINDOW, max(1, steps_per_epoch // 4))


def sentences_drawn(size: int, batch_size: int, steps: int) -> int:
    """By so many steps of a `SentenceDataLoader`. A window once begun counts as a whole."""
    steps_per_epoch = math.ceil(size / batch_size)
    epochs, within = divmod(steps, steps_per_epoch)
    window = _window_steps(steps_per_epoch)
    return epochs * size + min(size, math.ceil(within / window) * window * batch_size)


class SentenceDataLoader(DataLoader):
    """Each epoch has every sentence once, among others of its length, in constant memory."""

    def __init__(
        self,
        sentences: Sequences,
        collate: Collate,
        batch_size: int,
        seed: int,
        earlier: Sequence[Leg] = (),
    ) -> None:
        self._sentences, self._collate = sentences, collate
        self._batch_size, self._seed = batch_size, seed
        self._order = Order(len(sentences), seed, earlier)
        self.steps_per_epoch = self._steps = math.ceil(len(sentences) / batch_size)
        self.tokens_per_step = (sentences.num_tokens + len(sentences)) / self._steps
        self._window_steps = _window_steps(self._steps)
        self._window = functools.lru_cache(1)(self._make_window)

    def samples(self, step: int) -> Sequence[int]:
        epoch, within = divmod(step, self._steps)
        window, index = divmod(within, self._window_steps)
        batch: list[int] = self._window(epoch, window)[index].tolist()
        return batch

    def collate(self, samples: Sequence[int]) -> Batch:
        return self._collate(samples)

    def _make_window(self, epoch: int, window: int) -> list[Indices]:
        size, span = len(self._sentences), self._window_steps * self._batch_size
        places = np.arange(window * span, min(size, (window + 1) * span))
        members = self._order.items(epoch * size + places)
        members = epoch * size + members[self._sentences.lengths(members).argsort(kind="stable")]
        batches = np.split(members, range(self._batch_size, len(members), self._batch_size))
        order = np.random.default_rng([0, self._seed, epoch, window]).permutation(len(batches))
        return [batches[index] for index in order]


class Autoencoding(LossModule):
    """What training and scoring share: the decoder's loss, given latents."""

    def __init__(self, model: SentenceVae) -> None:
        super().__init__(model)
        self.head_loss = HeadLoss(model.decoder.get_output_embeddings())

    def reconstruct(
        self, batch: Tensors, latents: Tensor, shares: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """For latents of (draws, sentences, size): the summed loss, and (draws, sentences) losses.

        Only the sum has a gradient. `shares` weights the sentences in it.
        """
        ids, slots, draws = batch["decoder_ids"], batch["slots"], len(latents)
        states = self.model.decode(latents.flatten(0, 1), ids[:, :-1].repeat(draws, 1))
        scored = states.view(draws, -1, states.shape[-1]).index_select(1, slots).flatten(0, 1)
        targets = ids[:, 1:].flatten()[slots].repeat(draws)
        if shares is not None:
            shares = shares[slots // (ids.shape[1] - 1)].repeat(draws)
        total, each = self.head_loss(scored, targets, shares)
        table = each.new_zeros(draws, ids[:, 1:].numel()).index_copy(1, slots, each.view(draws, -1))
        return total, table.view(draws, len(ids), -1).sum(2)


def kl_by_dimension(mean: Tensor, log_variance: Tensor) -> Tensor:
    """From the standard normal prior, in nats."""
    return (mean.square() + torch.expm1(log_variance) - log_variance) / 2
