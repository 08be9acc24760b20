"""Tokenizes each distinct word once, and assembles texts from the remembered ids.

All ids come from `tokenizers`. Text is cut only where its pre-tokenizer is sure to cut too.
"""

import json
import string
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise, repeat
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray
from tokenizers import Tokenizer

from makelm.data.corpus.batching import batched

_BACKEND_CHARACTERS = 1 << 16
_MAX_WORDS = 400_000
_MAX_TEXT_BYTES = 8 << 20
_LOCAL_NORMALIZERS = {"Lowercase", "NFC", "NFD"}
# The last bytes of the white space characters beyond ASCII.
_MAY_END_SPACE = {*range(0x80, 0x8B), 0x9F, 0xA0, 0xA8, 0xA9, 0xAF}

Encoded = tuple[NDArray[Any], NDArray[np.int64]]
"""Token ids end to end, and how many belong to each text."""


def tokenizes_word_by_word(backend: Tokenizer) -> bool:
    """Whether the ids of a text are sure to be those of its words, joined."""
    steps = _steps(backend.pre_tokenizer, "pretokenizers")
    kinds = [step["type"] for step in steps]
    normalizers = {step["type"] for step in _steps(backend.normalizer, "normalizers")}
    if kinds == ["BertPreTokenizer"]:
        normalizers.discard("BertNormalizer")
    elif kinds not in (["ByteLevel"], ["Digits", "ByteLevel"]):
        return False
    if not steps[-1].get("use_regex", True) or steps[-1].get("add_prefix_space"):
        return False
    return (
        normalizers <= _LOCAL_NORMALIZERS
        and not getattr(backend.model, "dropout", None)
        and not any(
            token.rstrip
            or token.single_word
            or (token.normalized and backend.normalizer is not None)
            or token.content.split() != [token.content]
            for token in backend.get_added_tokens_decoder().values()
        )
    )


class WordCache:
    def __init__(self, backend: Tokenizer, dtype: np.dtype[Any], memory_mb: int) -> None:
        self._backend, self._dtype = backend, dtype
        self._max_words = min(_MAX_WORDS, memory_mb * 1000)
        added = backend.get_added_tokens_decoder().values()
        self._starts_word = _word_starts([token.content for token in added])
        self._skips_steps = not any(token.content.isalpha() for token in added)
        self._lowers = bool(backend.normalizer) and backend.normalizer.normalize_str("A") == "a"
        self._space = backend.pre_tokenizer.pre_tokenize_str(" a")[0][0].removesuffix("a")
        self._forget()

    def encode(self, texts: Sequence[str]) -> Encoded:
        """Texts must not be empty."""
        contents = [text.encode() for text in texts]
        content = np.frombuffer(b"".join(contents), np.uint8)
        text_starts = np.cumsum([0, *map(len, contents)])
        starts = np.empty(len(content) + 1, bool)
        pairs = np.ndarray(len(content) - 1, "<u2", content, strides=(1,))
        self._starts_word.take(pairs, out=starts[1:-1], mode="wrap")
        starts[text_starts] = True
        offsets = np.flatnonzero(starts)
        buffers = [None, pyarrow.py_buffer(offsets), pyarrow.py_buffer(content)]
        words = pyarrow.Array.from_buffers(pyarrow.large_binary(), len(offsets) - 1, buffers)
        coded = words.dictionary_encode()
        # By its buffer, since to_numpy imports pandas.
        codes = np.frombuffer(coded.indices.buffers()[1], np.int32, len(words))
        slots = self._look_up(coded.dictionary.to_pylist())
        firsts = self._bounds[slots]
        counts = (self._bounds[slots + 1] - firsts).take(codes)
        bounds = np.concatenate([[0], np.cumsum(counts)])
        places = np.repeat(firsts.take(codes) - bounds[:-1], counts) + np.arange(bounds[-1])
        return self._ids.take(places), np.diff(bounds[offsets.searchsorted(text_starts)])

    def _forget(self) -> None:
        self._slots: dict[bytes, int] = {}
        self._text_bytes = 0
        self._ids = np.empty(0, self._dtype)
        self._bounds = np.zeros(1, np.int64)

    def _look_up(self, words: list[bytes]) -> NDArray[np.int64]:
        """Each word's slot: its ids are `_ids[_bounds[slot] : _bounds[slot + 1]]`."""
        if len(self._slots) > self._max_words or self._text_bytes > _MAX_TEXT_BYTES:
            self._forget()
        slots = np.fromiter(map(self._slots.get, words, repeat(-1)), np.int64, len(words))
        missing = np.flatnonzero(slots < 0)
        if len(missing):
            new = [words[index] for index in missing.tolist()]
            ids, lengths = join_rows(self._tokenize(new), self._dtype)
            slots[missing] = np.arange(len(new)) + len(self._slots)
            self._slots.update(zip(new, slots[missing].tolist(), strict=True))
            self._text_bytes += sum(map(len, new))
            self._bounds = np.concatenate([self._bounds, len(self._ids) + np.cumsum(lengths)])
            self._ids = np.concatenate([self._ids, ids])
        return slots

    def _tokenize(self, words: list[bytes]) -> list[list[int]]:
        """Words of ASCII letters skip the costly steps before the model, whose effect is known."""
        model, space = self._backend.model.tokenize, self._space
        rows: list[list[int]] = []
        others = []
        for word in words:
            if self._skips_steps and word.removeprefix(b" ").isalpha():
                spelling = (word.lower() if self._lowers else word).decode().replace(" ", space)
                rows.append([token.id for token in model(spelling)])
            else:
                others.append(len(rows))
                rows.append([])
        texts = (words[index].decode() for index in others)
        for index, row in zip(others, encode_rows(self._backend, texts), strict=True):
            rows[index] = row
        return rows


def encode_rows(backend: Tokenizer, texts: Iterable[str]) -> Iterator[list[int]]:
    for batch in batched(texts, _BACKEND_CHARACTERS):
        yield from (row.ids for row in backend.encode_batch_fast(batch, add_special_tokens=False))


def join_rows(rows: list[list[int]], dtype: np.dtype[Any]) -> Encoded:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return np.fromiter(chain.from_iterable(rows), dtype, int(lengths.sum())), lengths


def _word_starts(added_tokens: list[str]) -> NDArray[np.bool_]:
    """For each pair of bytes, read as a little-endian number, whether the second starts a word."""
    alphanumeric = list((string.ascii_letters + string.digits).encode())
    punctuation = list(string.punctuation.encode())
    visible = alphanumeric + punctuation + sorted({*range(0x80, 0xC0)} - _MAY_END_SPACE)
    table = np.zeros((256, 256), bool)
    table[np.ix_(list(b" \n"), visible)] = True
    table[np.ix_(punctuation, alphanumeric)] = True
    # GPT-2 keeps an apostrophe with the letters after it.
    table[np.ix_(alphanumeric, [byte for byte in punctuation if byte != ord("'")])] = True
    for token in added_tokens:
        for first, second in pairwise(token.encode()):
            table[second, first] = False
    return table.ravel()


def _steps(component: Any, key: str) -> list[dict[str, Any]]:
    if component is None:
        return []
    state = json.loads(component.__getstate__())
    return list(state.get(key, [state]))
