"""Turns documents into token ids, through a cache of words where the tokenizer allows it.

All ids come from `tokenizers`. Text is cut only where its pre-tokenizer is sure to cut too.
"""

import json
import string
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray
from pyarrow import compute
from tokenizers import Tokenizer, pre_tokenizers

from makelm.data.corpus.documents import batched, cut_passages
from makelm.data.megatron import token_dtype
from makelm.data.tokenizers.loading import TokenizerFiles
from makelm.errors import UserError
from makelm.spelling import quoted

_BACKEND_CHARACTERS = 1 << 16
_MAX_WORDS = 400_000
_MAX_TEXT_BYTES = 8 << 20
_LOCAL_NORMALIZERS = {"Lowercase", "NFC", "NFD"}
# The last bytes of the white space characters beyond ASCII.
_MAY_END_SPACE = {*range(0x80, 0x8B), 0x9F, 0xA0, 0xA8, 0xA9, 0xAF}

Words = Any
"""An Arrow array of bytes."""
Encoded = tuple[NDArray[Any], NDArray[np.int64]]
"""Token ids end to end, and how many belong to each text."""
# What `tokenizers` holds for each character while it works, with a margin.
_BYTES_PER_CHARACTER = 256
_MAX_BATCH_CHARACTERS = 1 << 20
_PASSAGE_CHARACTERS = 1 << 14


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
        added = [token.content for token in backend.get_added_tokens_decoder().values()]
        self._starts_word = _word_starts(added)
        self._simple_word = _simple_word(backend, added)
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
        coded = _array(
            pyarrow.large_binary(), len(offsets) - 1, offsets, content
        ).dictionary_encode()
        codes, slots = _numbers(coded.indices), self._look_up(coded.dictionary)
        firsts = self._bounds[slots]
        counts = (self._bounds[slots + 1] - firsts).take(codes)
        bounds = np.concatenate([[0], np.cumsum(counts)])
        places = np.repeat(firsts.take(codes) - bounds[:-1], counts) + np.arange(bounds[-1])
        return self._ids.take(places), np.diff(bounds[offsets.searchsorted(text_starts)])

    def _forget(self) -> None:
        self._known = pyarrow.nulls(0, pyarrow.large_binary())
        self._ids = np.empty(0, self._dtype)
        self._bounds = np.zeros(1, np.int64)

    def _look_up(self, words: Words) -> NDArray[np.int64]:
        """Each distinct word's slot: its ids are `_ids[_bounds[slot] : _bounds[slot + 1]]`."""
        if len(self._known) > self._max_words or self._known.nbytes > _MAX_TEXT_BYTES:
            self._forget()
        # This way round the hash table is the small one, which stays in the CPU's cache.
        places = compute.index_in(self._known, words)
        slots = np.full(len(words), -1)
        slots[_numbers(places.drop_null())] = _numbers(compute.indices_nonzero(places.is_valid()))
        missing = np.flatnonzero(slots < 0)
        new = words.take(_array(pyarrow.int64(), len(missing), missing))
        simple = compute.match_substring_regex(new, self._simple_word)
        for chosen, tokenize in (
            (simple, self._by_model),
            (compute.invert(simple), self._by_pipeline),
        ):
            if len(group := new.filter(chosen)):
                ids, lengths = tokenize(group.to_pylist())
                numbers = len(self._known) + np.arange(len(group))
                slots[missing[_numbers(compute.indices_nonzero(chosen))]] = numbers
                self._known = pyarrow.concat_arrays([self._known, group])
                self._bounds = np.concatenate([self._bounds, len(self._ids) + np.cumsum(lengths)])
                self._ids = np.concatenate([self._ids, ids])
        return slots

    def _by_pipeline(self, words: list[bytes]) -> Encoded:
        return encode_plainly(self._backend, map(bytes.decode, words), self._dtype)

    def _by_model(self, words: list[bytes]) -> Encoded:
        """Simple words skip the costly steps before the model, whose effect on them is known."""
        joined = b"|".join(words).decode().replace("\n", "")
        spellings = (joined.lower() if self._lowers else joined).replace(" ", self._space)
        tokens = map(self._backend.model.tokenize, spellings.split("|"))
        return _flatten(tokens, self._dtype, attrgetter("id"))


def encode_plainly(backend: Tokenizer, texts: Iterable[str], dtype: np.dtype[Any]) -> Encoded:
    batches = batched(texts, _BACKEND_CHARACTERS)
    encodings = (backend.encode_batch_fast(batch, add_special_tokens=False) for batch in batches)
    return _flatten(map(attrgetter("ids"), chain.from_iterable(encodings)), dtype, int)


def _flatten(rows: Iterable[Any], dtype: np.dtype[Any], id_of: Callable[[Any], int]) -> Encoded:
    ids: list[int] = []
    ends = [0]
    for row in rows:
        ids += map(id_of, row)
        ends.append(len(ids))
    return np.array(ids, dtype), np.diff(ends)


# These two go by buffers, since pyarrow's own conversions import pandas.
def _array(kind: Any, length: int, *buffers: NDArray[Any]) -> Any:
    return pyarrow.Array.from_buffers(kind, length, [None, *map(pyarrow.py_buffer, buffers)])


def _numbers(array: Any) -> NDArray[Any]:
    return np.from_dlpack(array)


def _simple_word(backend: Tokenizer, added_tokens: list[str]) -> str:
    """Words that reach the model whole: ASCII letters or digits, perhaps after white space."""
    if any(token.isalnum() for token in added_tokens):
        return "^$"
    if isinstance(backend.pre_tokenizer, pre_tokenizers.BertPreTokenizer):
        return r"^[ \n]*[A-Za-z0-9]+$"
    if isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel):
        return "^ ?([A-Za-z]+|[0-9]+)$"
    return "^ ?[A-Za-z]+$"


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
                f"The text {quoted(longest, 40)} can't be cut up for this tokenizer, "
                f"and needs {(len(longest) * _BYTES_PER_CHARACTER >> 20) + 1:,} MB. Raise 'memory' "
                "for preprocessing, or cut the corpus into shorter documents."
            )
        if self._words:
            return self._words.encode(texts)
        return encode_plainly(self._backend, texts, self.dtype)
