"""Batches of sentences in both of a VAE's tokenizations, with their latent noise."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from makelm.data.sentence_tokenizers import SentenceTokenizer, TokenizerPair
from makelm.data.sequences import Sequences
from makelm.training.engine import Collate
from makelm.training.objective import Batch, Feed
from makelm.training.sampling import Indices, shuffled

# The first number of a noise seed, so that no two uses draw the same.
TRAINING_DRAWS, HELD_OUT_DRAWS, SCORING_DRAWS, PRIOR_DRAWS, TOKEN_DRAWS = range(1, 6)
# Long enough to pad little, short enough to mix.
_BATCHES_PER_WINDOW = 50


def draw_noise(seed: tuple[int, int], samples: Sequence[int], shape: tuple[int, ...]) -> Tensor:
    """Standard normal values for each sample, whatever batch or process it falls to."""
    generators = (np.random.default_rng([*seed, sample]) for sample in samples)
    return torch.from_numpy(np.stack([g.standard_normal(shape, np.float32) for g in generators]))


def pad(rows: Sequence[Any], tokenizer: SentenceTokenizer) -> tuple[Tensor, Tensor]:
    """The rows between their markers, and which places they fill."""
    lengths = np.array([len(row) + 2 for row in rows])
    ids = np.full((len(rows), lengths.max()), tokenizer.last_id, np.int64)
    ids[:, 0] = tokenizer.first_id
    for index, row in enumerate(rows):
        ids[index, 1 : len(row) + 1] = row
    return torch.from_numpy(ids), torch.from_numpy(np.arange(lengths.max()) < lengths[:, None])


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


class SentenceFeed(Feed):
    """Each epoch has every sentence once, among others of its length, in constant memory."""

    def __init__(self, sentences: Sequences, collate: Collate, batch_size: int, seed: int) -> None:
        self._sentences, self._collate = sentences, collate
        self._batch_size, self._seed = batch_size, seed
        self.steps_per_epoch = self._steps = math.ceil(len(sentences) / batch_size)
        self.tokens_per_step = (sentences.num_tokens + len(sentences)) / self._steps
        # At least four windows, or a small corpus would form the same batches in every epoch.
        self._window_steps = min(_BATCHES_PER_WINDOW, max(1, self._steps // 4))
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
        members = shuffled(epoch * size + places, size, self._seed)
        members = epoch * size + members[self._sentences.lengths(members).argsort(kind="stable")]
        batches = np.split(members, range(self._batch_size, len(members), self._batch_size))
        order = np.random.default_rng([0, self._seed, epoch, window]).permutation(len(batches))
        return [batches[index] for index in order]
