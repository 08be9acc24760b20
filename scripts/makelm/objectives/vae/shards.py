"""Tokenizes each sentence for a VAE's encoder and decoder, into two aligned sets of shards.

Until the shards are written a sentence is one record, `[count, encoder ids..., decoder ids...]`,
so whatever drops it or holds it out does so for both.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from makelm.data.corpus.encoding import Encoded, Encoder
from makelm.data.corpus.merging import ShardWriter
from makelm.data.corpus.reader import Corpus
from makelm.data.corpus.shards import Tokenization
from makelm.data.megatron import token_dtype
from makelm.data.tokenizers.lost_text import count_lost_text, report_lost_text
from makelm.data.tokenizers.sentences import TokenizerPair
from makelm.errors import UserError
from makelm.store.context import StepContext

log = logging.getLogger(__name__)

_RECORD = np.dtype("<i4")
_MARKERS = 2
_SUSPICIOUS_LOSS = 0.1


class _PairEncoder(Encoder):
    def __init__(self, tokenizers: TokenizerPair, memory_mb: int) -> None:
        super().__init__(tokenizers.encoder.files, max(1, memory_mb // 2))
        self._for_decoder = Encoder(tokenizers.decoder.files, max(1, memory_mb // 2))
        self._prefix = tokenizers.decoder.prefix

    def encode(self, texts: Sequence[str]) -> Encoded:
        texts = [text.strip() for text in texts]
        first, first_lengths = super().encode(texts)
        second, second_lengths = self._for_decoder.encode([self._prefix + text for text in texts])
        part = _parts(first_lengths, second_lengths)
        records = np.empty(len(part), _RECORD)
        for number, values in enumerate((first_lengths, first, second)):
            records[part == number] = values
        lengths, usable = 1 + first_lengths + second_lengths, first_lengths * second_lengths > 0
        return records[np.repeat(usable, lengths)], lengths * usable


def _parts(first_lengths: NDArray[Any], second_lengths: NDArray[Any]) -> NDArray[Any]:
    """For each number in the records: 0 for a count, 1 for an encoder id, 2 for a decoder id."""
    sizes = np.stack([np.ones_like(first_lengths), first_lengths, second_lengths], 1)
    return np.repeat(np.tile(np.arange(3, dtype=np.int8), len(sizes)), sizes.ravel())


class _PairTokenization(Tokenization):
    def __init__(self, context: StepContext) -> None:
        folders = context.paths["encoder_tokenizer"], context.paths["decoder_tokenizer"]
        self.tokenizers = TokenizerPair.load(*folders)
        super().__init__(
            Corpus.of_step(context), folders[0], context.settings, context.scratch,
            context.resources.memory_mb,
        )  # fmt: skip

    @cached_property
    def _encoder(self) -> Encoder:
        return _PairEncoder(self.tokenizers, self._memory_mb)


def tokenize_pieces(context: StepContext) -> dict[str, Any]:
    work = _PairTokenization(context)
    return {"pieces": work.tokenize(range(context.part, len(work.paths), context.num_parts))}


def merge_shards(context: StepContext) -> dict[str, Any]:
    """Writes `train.encoder-00000`, `train.decoder-00000` and so on, without markers."""
    work, name = _PairTokenization(context), f"The corpus of '{context.name}'"
    merge = replace(work.merge(name), dtype=_RECORD)
    limit = context.settings["sequence_length"]
    halves = {"encoder": work.tokenizers.encoder, "decoder": work.tokenizers.decoder}
    for half, tokenizer in halves.items():
        what = f"the corpus '{context.name}' for the {half}"
        lost = count_lost_text(tokenizer.files.backend, work.corpus.sample())
        report_lost_text(context, lost, what)
    kept = {split: Counter(documents=0, tokens=0) for split in ("train", "validation")}

    def add(
        split: str, writers: list[ShardWriter], records: NDArray[Any], lengths: NDArray[Any]
    ) -> None:
        first = records[np.cumsum(lengths) - lengths].astype(np.int64)
        second = lengths - 1 - first
        fits = np.maximum(first, second) + _MARKERS <= limit
        part = _parts(first, second) * np.repeat(fits, lengths)
        writers[0].add(records[part == 1], first[fits])
        writers[1].add(records[part == 2], second[fits])
        kept[split].update(documents=int(fits.sum()), tokens=int(second[fits].sum()))

    with ExitStack() as stack:

        def writer(split: str, half: str) -> ShardWriter:
            dtype = token_dtype(halves[half].files.vocab_size)
            return stack.enter_context(ShardWriter(context.folder, f"{split}.{half}", dtype))

        sinks = {
            split: partial(add, split, [writer(split, half) for half in halves]) for split in kept
        }
        counts = merge.write(sinks, context.scratch, context.resources.memory_mb)
    read = sum(counts[split]["documents"] for split in kept)
    too_long = read - sum(split["documents"] for split in kept.values())
    _check_remainder(name, kept, f"{too_long:,} of {read:,} documents", too_long / read, limit)
    dropped = counts["dropped"] | {"too_many_tokens": too_long}
    return {**{split: dict(values) for split, values in kept.items()}, "dropped": dropped}


def _check_remainder(
    name: str, kept: dict[str, Counter[str]], lost: str, share: float, limit: int
) -> None:
    fault = f"{name}: {lost} have over {limit} tokens, and are dropped"
    hint = "Set 'documents' to sentences or lines, or raise 'sequence_length'"
    if not kept["train"]["documents"]:
        raise UserError(f"{fault}, so none is left to train on. {hint}.")
    if not kept["validation"]["documents"]:
        raise UserError(f"{fault}, so none is left to hold out. {hint} or 'holdout_fraction'.")
    if share > _SUSPICIOUS_LOSS:
        log.warning("Warning: %s. %s.", fault, hint)
