"""datatrove's splitter of English words and sentences, with spaCy's cache put to use.

Splitting takes most of the published filters' time, since little is cached: nothing within the
memory zone that datatrove opens for each text, and otherwise nothing after a text's first special
case, such as a line break. So each new word is split alone first, which caches it, and memory is
bounded by starting afresh now and then. A word is split alike whether it is cached or not.
"""

from contextlib import nullcontext

from datatrove.utils.word_tokenizers import SpaCyTokenizer, strip_strings
from spacy.attrs import IS_PUNCT, ORTH

_MAX_KNOWN_CHARACTERS = 2_000_000


class CachingEnglish(SpaCyTokenizer):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("en")
        self._known: set[str] = set()
        self._known_characters = 0

    def word_tokenize(self, text: str) -> list[str]:
        self._cache_words(text)
        ids = self.tokenizer.tokenizer(text).to_array(ORTH).tolist()
        return list(strip_strings(list(map(self.tokenizer.vocab.strings.__getitem__, ids))))

    def span_tokenize(self, text: str) -> list[tuple[int, int]]:
        self._cache_words(text)
        return list(super().span_tokenize(text))

    def _cache_words(self, text: str) -> None:
        if self._known_characters > _MAX_KNOWN_CHARACTERS:
            self._tokenizer, self._known, self._known_characters = None, set(), 0
        pipeline = self.tokenizer
        if not self._known:
            pipeline.memory_zone = nullcontext
            pipeline.tokenizer.max_cache_size = _MAX_KNOWN_CHARACTERS
            # Of all that is worked out for a new word, splitting sentences needs only this.
            pipeline.vocab.lex_attr_getters = {IS_PUNCT: pipeline.vocab.lex_attr_getters[IS_PUNCT]}
        for word in set(text.split()) - self._known:
            self._known.add(word)
            self._known_characters += len(word)
            pipeline.tokenizer(word)
