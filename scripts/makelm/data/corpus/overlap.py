"""Finds runs of words that a document shares with a benchmark's examples."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress, count
from typing import Any

from makelm.data.corpus.reader import Corpus
from makelm.planning.specs import BenchmarkSpec
from makelm.plugins import load_function
from makelm.store.context import StepContext

# Thai, kana and Han are written without spaces, so each character counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# To `re` a mark is no letter, which would cut a Hindi or Tamil word at each vowel.
_MARKS = "".join(c for c in map(chr, range(0x300, 0xE00)) if unicodedata.category(c)[0] == "M")
_WORD = re.compile(rf"(?:[^\W_{_UNSPACED}]|[{_MARKS}])+|(?=\w)[{_UNSPACED}]")
_ASCII_SEPARATORS = {code: " " for code in range(128) if not chr(code).isalnum()}
_SPACE = re.compile(r"\s")
_CHUNK_CHARACTERS = 1 << 20

Gram = tuple[str, ...]


def words_of(text: str) -> list[str]:
    """Runs of letters and digits, after NFKC and case folding."""
    if text.isascii():
        return text.lower().translate(_ASCII_SEPARATORS).split()
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


class NgramIndex:
    """Each text's n-grams. A text of under `n` words enters whole, if it has `min_words`."""

    def __init__(self, examples: Sequence[Sequence[str]], n: int, min_words: int) -> None:
        self._n, self._min_words = n, min_words
        self._examples: dict[Gram, list[int]] = defaultdict(list)
        self._lengths: dict[Gram, tuple[int, ...]] = {}
        """By its first `min_words` words, so that one pass over a document serves all lengths."""
        self.too_short: list[int] = []
        for number, texts in enumerate(examples):
            grams = {gram for text in texts for gram in self._grams(words_of(text))}
            if not grams:
                self.too_short.append(number)
            for gram in grams:
                self._examples[gram].append(number)
                known = self._lengths.get(gram[:min_words], ())
                if len(gram) not in known:
                    self._lengths[gram[:min_words]] = (*known, len(gram))

    def matches(self, document: str) -> Iterator[tuple[int, str]]:
        """Each example with a run of words that it shares, in the document's order."""
        for gram in self._candidates(document):
            # Each is reported once: a common phrase then costs nothing further.
            for number in self._examples.pop(gram, ()):
                yield number, " ".join(gram)

    def overlaps(self, document: str) -> bool:
        """Unlike `matches`, it doesn't depend on the documents before."""
        return any(map(self._examples.__contains__, self._candidates(document)))

    def _candidates(self, document: str) -> Iterator[Gram]:
        words: list[str] = []
        for chunk in _chunks(document):
            words = words[-self._n :] + words_of(chunk)
            starts = _runs(words, self._min_words)
            for position in compress(count(), map(self._lengths.__contains__, starts)):
                for length in self._lengths[tuple(words[position : position + self._min_words])]:
                    yield tuple(words[position : position + length])

    def _grams(self, words: list[str]) -> Iterator[Gram]:
        if len(words) >= self._min_words:
            yield from _runs(words, min(self._n, len(words)))


def _runs(words: list[str], length: int) -> Iterator[Gram]:
    return zip(*(words[offset:] for offset in range(length)), strict=False)


def _chunks(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        space = _SPACE.search(text, start + _CHUNK_CHARACTERS)
        end = space.end() if space else len(text)
        yield text[start:end]
        start = end


def read_example_set(context: StepContext, label: str, where: dict[str, Any]) -> list[list[str]]:
    """Each example's texts. See `planning.example_sets`."""
    if reading := where.get("reading"):
        documents = Corpus.of_step(context, f"set.{label}", reading).documents()
        return [
            [text] for text in (dict.fromkeys(documents) if reading["deduplicate"] else documents)
        ]
    spec = BenchmarkSpec.built_in(where["family"])
    assert spec and spec.example_texts and spec.example_texts.function
    read = load_function(spec.example_texts.function)
    return list(read(context.paths[f"set.{label}"], where["split"]))
