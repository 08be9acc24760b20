"""Turns documents into token ids, a bounded amount of text at a time."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from makelm.data.megatron import token_dtype
from makelm.data.tokenizer_files import TokenizerFiles
from makelm.errors import UserError

# What `tokenizers` holds for each character while it works, with a margin.
_BYTES_PER_CHARACTER = 256
_MAX_BATCH_CHARACTERS = 1 << 18
_PASSAGE_CHARACTERS = 1 << 14
_AFTER_WORD = re.compile(r"\S(?=[ \n])")
_LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD"}

Encoded = tuple[NDArray[Any], NDArray[np.int64]]
"""Token ids end to end, and how many belong to each text."""


class Encoder:
    def __init__(self, tokenizer: TokenizerFiles, memory_mb: int) -> None:
        self.dtype = token_dtype(tokenizer.vocab_size)
        self._max_characters = (memory_mb << 20) // _BYTES_PER_CHARACTER
        self.batch_characters = min(_MAX_BATCH_CHARACTERS, self._max_characters // 4)
        self._backend = tokenizer.backend
        self._can_cut = _splits_after_words(tokenizer.backend)

    def encode(self, texts: Sequence[str]) -> Encoded:
        """Exactly the ids that `tokenizers` gives each text, with no special tokens added."""
        passages = (
            (index, passage)
            for index, text in enumerate(texts)
            for passage in (cut_passages(text) if self._can_cut else [text])
        )
        parts, lengths = [np.empty(0, self.dtype)], np.zeros(len(texts), np.int64)
        for batch in batched(passages, self.batch_characters, lambda item: len(item[1])):
            owners, batch_texts = zip(*batch, strict=True)
            ids = self._encode_batch(batch_texts)
            counts = [len(row) for row in ids]
            parts.append(np.fromiter(chain.from_iterable(ids), self.dtype, sum(counts)))
            np.add.at(lengths, list(owners), counts)
        return np.concatenate(parts), lengths

    def _encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        if len(longest := max(texts, key=len)) > self._max_characters:
            raise UserError(
                f"The text that starts {longest[:40]!r} can't be cut up for this tokenizer, and "
                f"needs {(len(longest) * _BYTES_PER_CHARACTER >> 20) + 1:,} MB. Raise 'memory' "
                "for preprocessing, or cut the corpus into shorter documents."
            )
        return [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]


def batched(
    items: Iterable[Any], limit: int, size: Callable[[Any], int] = len
) -> Iterator[list[Any]]:
    """Lists that end as soon as their items' sizes, with some overhead for each, reach `limit`."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        total += size(item) + 16
        if total >= limit:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def cut_passages(text: str, characters: int = _PASSAGE_CHARACTERS) -> Iterator[str]:
    """Parts of about `characters`, each cut between a word and the white space after it."""
    start = 0
    while len(text) - start > characters and (cut := _AFTER_WORD.search(text, start + characters)):
        yield text[start : cut.end()]
        start = cut.end()
    yield text[start:]


def _splits_after_words(backend: Tokenizer) -> bool:
    """Whether the ids of a text are sure to be those of its passages, joined."""
    steps = _steps(backend.pre_tokenizer, "pretokenizers")
    kinds = [step["type"] for step in steps if step["type"] != "Digits"]
    return (
        kinds in (["BertPreTokenizer"], ["ByteLevel"])
        and all(step.get("use_regex", True) and not step.get("add_prefix_space") for step in steps)
        and {step["type"] for step in _steps(backend.normalizer, "normalizers")}
        <= (_LOCAL_NORMALIZERS - {"BertNormalizer"} if "ByteLevel" in kinds else _LOCAL_NORMALIZERS)
        and not any(
            token.rstrip or re.search(r"\s", token.content)
            for token in backend.get_added_tokens_decoder().values()
        )
    )


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    return list(state.get(key, [state]))
