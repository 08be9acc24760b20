"""Exact match and F1 of an answer, as SQuAD defines them (Rajpurkar et al., 2016 and 2018)."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(a|an|the)\b")


def answer_scores(prediction: str, answers: Sequence[str], *, is_v2: bool) -> tuple[float, float]:
    """From 0 to 100, each against the answer that suits it best.

    The two scripts differ on an answer without words, such as "the". That of 2.0 drops it, and
    takes a question with no other for unanswerable. That of 1.1 keeps it, and gives it no F1.
    """
    predicted, golds = _words(prediction), list(map(_words, answers))
    if is_v2:
        golds = [gold for gold in golds if gold]
        if not golds:
            return (0.0, 0.0) if predicted else (100.0, 100.0)
    return 100.0 * (predicted in golds), 100 * max(_f1(predicted, gold) for gold in golds)


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _f1(predicted: list[str], gold: list[str]) -> float:
    shared = (Counter(predicted) & Counter(gold)).total()
    return 2 * shared / (len(predicted) + len(gold)) if shared else 0.0
