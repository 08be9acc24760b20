"""Padded sentences, and the noise for their latents."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from makelm.data.tokenizers.sentences import SentenceTokenizer

# The first number of a noise seed, so that no two uses draw the same.
TRAINING_RNG, HELD_OUT_RNG, SCORING_RNG, PRIOR_RNG, TOKEN_RNG = range(1, 6)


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
