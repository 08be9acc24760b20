"""Counts the characters of a text that its tokens no longer tell."""

import heapq
import random
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer

from makelm.store.context import StepContext

_PASSAGE_CHARACTERS = 256
_SAMPLE_PASSAGES = 512
# English loses less than this to an uncased BERT, and a language that needs its marks more.
_NOTABLE_SHARE = 0.005
_FATES = {
    "stripped": "are stripped of an accent or vowel mark",
    "unknown": "become the unknown token",
    "dropped": "get no token",
}


@dataclass
class LostText:
    characters: int = 0
    """Those that were looked at. White space and control characters don't count."""
    by_fate: dict[str, Counter[str]] = field(default_factory=dict)

    @property
    def counts(self) -> dict[str, int]:
        lost = {fate: found.total() for fate, found in self.by_fate.items()}
        return {"characters": self.characters, **lost}

    def warning(self, what: str) -> str | None:
        """`what` names the text."""
        lost = sum(found.total() for found in self.by_fate.values())
        if lost <= _NOTABLE_SHARE * self.characters:
            return None
        fates = " and ".join(
            f"{found.total():,} {_FATES[fate]} ({' '.join(c for c, _ in found.most_common(4))})"
            for fate, found in self.by_fate.items()
            if found
        )
        setting = "'strip_accents: false'" if self.by_fate["stripped"] else "'train: bpe'"
        return (
            f"The tokenizer destroys {lost / self.characters:.1%} of {what}: of "
            f"{self.characters:,} sampled characters, {fates}. Use one that fits the text; "
            f"if it is trained here, set {setting}."
        )


def report_lost_text(context: StepContext, lost: LostText, what: str) -> None:
    context.measurements.setdefault("lost_text", {})[what] = lost.counts
    if message := lost.warning(what):
        context.warn(message)


def count_lost_text(backend: Tokenizer, texts: Iterable[str]) -> LostText:
    """In a random sample of `texts`. Case, and variants such as ligatures, don't count as lost."""
    draw = random.Random(0).random
    sample = heapq.nsmallest(_SAMPLE_PASSAGES, _passages(texts), key=lambda _: draw())
    seen = Counter(filter(_is_visible, "".join(sample)))
    lost = LostText(seen.total(), {fate: Counter() for fate in _FATES})
    if backend.truncation or backend.padding:  # `transformers` leaves its last call's in place.
        backend = Tokenizer.from_str(backend.to_str())
        backend.no_truncation()
        backend.no_padding()
    for character, count in seen.items():
        if fate := _fate(backend, character):
            lost.by_fate[fate][character] = count
    counted = {character for found in lost.by_fate.values() for character in found}
    unknown = (c for c in _as_unknown(backend, sample) if c in seen and c not in counted)
    lost.by_fate["unknown"].update(unknown)
    return lost


def count_lost_text_of(tokenizer: Any, texts: Iterable[str]) -> LostText:
    """For a `transformers` tokenizer. One in plain Python, such as ByT5's, is not looked into."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return count_lost_text(backend, texts) if backend else LostText()


def _passages(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        for start in range(0, len(text), _PASSAGE_CHARACTERS):
            yield text[start : start + _PASSAGE_CHARACTERS]


def _is_visible(character: str) -> bool:
    return unicodedata.category(character)[0] not in "ZC"


def _fate(backend: Tokenizer, character: str) -> str | None:
    kept = backend.normalizer.normalize_str(character) if backend.normalizer else character
    if _count_marks(kept) < _count_marks(character):
        return "stripped"
    return None if backend.encode(character, add_special_tokens=False).ids else "dropped"


def _count_marks(text: str) -> int:
    return sum(unicodedata.category(c)[0] == "M" for c in unicodedata.normalize("NFD", text))


def _as_unknown(backend: Tokenizer, texts: list[str]) -> Iterator[str]:
    """A model may not name its unknown token, but gives it for a character that none has."""
    try:
        probe = backend.model.tokenize("\U0010ffff")
    except Exception:  # The Rust side raises plain Exception, for a model without such a token.
        return
    if len(probe) != 1:  # It spells anything in bytes, or leaves out what it lacks.
        return
    unknown = probe[0].id
    name = backend.id_to_token(unknown)
    for text in texts:
        encoding = backend.encode(text, add_special_tokens=False)
        for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if id_ == unknown and text[start:end].strip() != name:
                yield from text[start:end]
