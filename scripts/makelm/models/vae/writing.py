"""Turns sentences into latents, and latents into sentences."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from makelm.data.tokenizers.sentences import TokenizerPair
from makelm.errors import UserError
from makelm.models.vae.inputs import PRIOR_RNG, TOKEN_RNG, draw_noise, pad
from makelm.models.vae.model import Past, SentenceVae
from makelm.spelling import quoted

_BATCH_SIZE = 32


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int = 64
    temperature: float = 0.0
    """0 takes the likeliest token."""
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 0


def interpolate(first: Tensor, last: Tensor, between: int) -> Tensor:
    """Both ends, and `between` evenly spaced latents between them."""
    return first + (last - first) * (torch.arange(between + 2) / (between + 1))[:, None]


def analogy(source: Tensor, target: Tensor, inputs: Tensor, degree: float) -> Tensor:
    return inputs + degree * (target - source)


def from_prior(count: int, size: int, seed: int) -> Tensor:
    return draw_noise((PRIOR_RNG, seed), range(count), (size,))


def require_room(texts: Sequence[str], rows: Sequence[Sequence[int]], limit: int) -> None:
    """`limit` includes the markers."""
    for text, row in zip(texts, rows, strict=True):
        if len(row) + 2 > limit:
            raise UserError(
                f"the text {quoted(text, 40)} has {len(row):,} tokens, and the model takes "
                f"{limit - 2}. Use single sentences: a dataset has 'documents' and 'max_words'."
            )


class Writer:
    def __init__(self, vae: SentenceVae, tokenizers: TokenizerPair) -> None:
        self._vae, self._tokenizers = vae.eval(), tokenizers
        self._device = next(vae.parameters()).device
        decoder = tokenizers.decoder
        # The vocabulary may be padded beyond the tokenizer's.
        self._barred = torch.arange(vae.decoder.config.vocab_size) >= decoder.files.vocab_size
        markers = decoder.files.special_ids - {decoder.last_id}
        self._barred[list(markers)] = True

    @torch.no_grad()
    def encode(self, texts: Sequence[str]) -> Tensor:
        """The means of the posteriors."""
        rows = self._tokenizers.encoder.encode([text.strip() for text in texts])
        require_room(texts, rows, self._vae.max_lengths[0])
        means = []
        for start in range(0, len(rows), _BATCH_SIZE):
            ids, mask = pad(rows[start : start + _BATCH_SIZE], self._tokenizers.encoder)
            means.append(self._vae.encode(ids.to(self._device), mask.to(self._device))[0])
        return torch.cat(means).cpu()

    @torch.no_grad()
    def decode(self, latents: Tensor, decoding: Decoding) -> list[str]:
        texts = []
        for start in range(0, len(latents), _BATCH_SIZE):
            rows = self._decode_batch(latents[start : start + _BATCH_SIZE], start, decoding)
            texts += [self._tokenizers.decoder.decode(row) for row in rows]
        return texts

    def _decode_batch(self, latents: Tensor, first: int, decoding: Decoding) -> list[list[int]]:
        tokenizer, latents = self._tokenizers.decoder, latents.to(self._device)
        rows: list[list[int]] = [[] for _ in latents]
        randoms = [
            np.random.default_rng([TOKEN_RNG, decoding.seed, first + row])
            for row in range(len(rows))
        ]
        ids, ended = torch.full((len(rows),), tokenizer.first_id), torch.zeros(len(rows)).bool()
        cache: list[Past] = []
        for _ in range(min(decoding.max_new_tokens, self._vae.max_lengths[1] - 1)):
            states = self._vae.decode(latents, ids[:, None].to(self._device), cache)[:, 0]
            logits = self._vae.decoder.lm_head(states).cpu().masked_fill(self._barred, -torch.inf)
            ids = _choose(logits, decoding, randoms)
            ended |= ids == tokenizer.last_id
            if ended.all():
                break
            for row in (~ended).nonzero()[:, 0].tolist():
                rows[row].append(int(ids[row]))
        return rows


def _choose(logits: Tensor, decoding: Decoding, randoms: Sequence[np.random.Generator]) -> Tensor:
    if not decoding.temperature:
        return logits.argmax(1)
    logits = logits.double() / decoding.temperature
    if decoding.top_k:
        logits = TopKLogitsWarper(decoding.top_k)(None, logits)
    if decoding.top_p:
        logits = TopPLogitsWarper(decoding.top_p)(None, logits)
    chances = logits.softmax(1).numpy()
    return torch.tensor([r.choice(len(p), p=p) for r, p in zip(randoms, chances, strict=True)])
