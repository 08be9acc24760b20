"""Exact match, ROUGE-1 and ROUGE-L, as Super-NaturalInstructions defines them."""

import functools
import string
import unicodedata
from collections.abc import Callable, Sequence
from itertools import groupby
from types import SimpleNamespace

from nltk.stem.porter import PorterStemmer
from rouge_score import rouge_scorer, tokenize

from makelm.config.instructions import TEXT_METRICS

Tokenize = Callable[[str], list[str]]
Values = dict[str, list[float]]
"""For each metric, every example's value from 0 to 100."""

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_STEMMER = SimpleNamespace(stem=functools.lru_cache(2**16)(PorterStemmer().stem))
_WITHOUT_SPACES = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR")


def english_tokens(text: str) -> list[str]:
    """Stems of the runs of a-z and 0-9. All else is lost."""
    return list(tokenize.tokenize(text, _STEMMER))


def any_script_tokens(text: str) -> list[str]:
    """As `english_tokens` on ASCII. Other words stay whole; without spaces, characters count."""
    tokens: list[str] = []
    for kind, run in groupby(unicodedata.normalize("NFC", text).lower(), _kind):
        word = "".join(run)
        if kind == "word":
            tokens += english_tokens(word) if word.isascii() else [word]
        elif kind == "character":
            tokens += word
    return tokens


def _without_punctuation(text: str) -> str:
    return " ".join(text.lower().translate(_NO_PUNCTUATION).split())


def score_answers(
    predictions: Sequence[str],
    references: Sequence[Sequence[str]],
    tokens: Tokenize,
    plain: Callable[[str], str] = _without_punctuation,
) -> Values:
    """Each metric takes its own best reference. Exact match compares what `plain` leaves."""
    rouge = rouge_scorer.RougeScorer(
        TEXT_METRICS[1:], tokenizer=SimpleNamespace(tokenize=functools.lru_cache(256)(tokens))
    )
    values: Values = {name: [] for name in TEXT_METRICS}
    for prediction, wanted in zip(predictions, references, strict=True):
        values["exact_match"].append(100.0 * (plain(prediction) in map(plain, wanted)))
        for name, best in rouge.score_multi(wanted, prediction).items():
            values[name].append(100.0 * best.fmeasure)
    return values


def means(values: Values, places: Sequence[int]) -> dict[str, float]:
    return {
        name: round(sum(each[place] for place in places) / len(places), 4)
        for name, each in values.items()
    }


@functools.cache
def _kind(character: str) -> str | None:
    if unicodedata.category(character)[0] not in "LMN":
        return None
    return "character" if unicodedata.name(character, "").startswith(_WITHOUT_SPACES) else "word"
