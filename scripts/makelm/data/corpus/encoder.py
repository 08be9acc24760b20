"""Turns documents into token ids, a bounded amount of text at a time."""

from collections.abc import Sequence

import numpy as np

from makelm.data.corpus.batching import batched, cut_passages
from makelm.data.corpus.word_cache import (
    Encoded,
    WordCache,
    encode_plainly,
    tokenizes_word_by_word,
)
from makelm.data.megatron import token_dtype
from makelm.data.tokenizer_files import TokenizerFiles
from makelm.errors import UserError

# What `tokenizers` holds for each character while it works, with a margin.
_BYTES_PER_CHARACTER = 256
_MAX_BATCH_CHARACTERS = 1 << 20
_PASSAGE_CHARACTERS = 1 << 14


class Encoder:
    def __init__(self, tokenizer: TokenizerFiles, memory_mb: int) -> None:
        self.dtype = token_dtype(tokenizer.vocab_size)
        self._max_characters = (memory_mb << 20) // _BYTES_PER_CHARACTER
        self.batch_characters = min(_MAX_BATCH_CHARACTERS, self._max_characters // 4)
        self._backend = tokenizer.backend
        self._words = None
        if tokenizes_word_by_word(self._backend):
            self._words = WordCache(self._backend, self.dtype, memory_mb)

    def encode(self, texts: Sequence[str]) -> Encoded:
        """Exactly the ids that `tokenizers` gives each text, with no special tokens added."""
        passages = (
            (index, passage)
            for index, text in enumerate(texts)
            for passage in (cut_passages(text, _PASSAGE_CHARACTERS) if self._words else [text])
            if passage
        )
        parts, lengths = [np.empty(0, self.dtype)], np.zeros(len(texts), np.int64)
        for batch in batched(passages, 2 * self.batch_characters, lambda item: len(item[1])):
            owners, batch_texts = zip(*batch, strict=True)
            tokens, counts = self._encode_batch(batch_texts)
            parts.append(tokens)
            np.add.at(lengths, list(owners), counts)
        return np.concatenate(parts), lengths

    def _encode_batch(self, texts: Sequence[str]) -> Encoded:
        if len(longest := max(texts, key=len)) > self._max_characters:
            raise UserError(
                f"The text that starts {longest[:40]!r} can't be cut up for this tokenizer, and "
                f"needs {(len(longest) * _BYTES_PER_CHARACTER >> 20) + 1:,} MB. Raise 'memory' "
                "for preprocessing, or cut the corpus into shorter documents."
            )
        if self._words:
            return self._words.encode(texts)
        return encode_plainly(self._backend, texts, self.dtype)
