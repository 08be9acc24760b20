"""Splits running text into sentences by rule, so that no model has to be downloaded."""

import re
from collections.abc import Iterator

_OPENING = "\"'([_*\u2018\u201c\u00ab\u00bf\u00a1"
_CLOSING = "\"')\\]_*\u2019\u201d\u00bb\u300d\u300f\uff09"
_END = re.compile(
    rf"(?P<stop>[.!?\u2026\u0964\u061f])[{_CLOSING}]*\s+"
    rf"(?=[{re.escape(_OPENING)}]*\s?(?P<next>\w))"
    rf"|[\u3002\uff01\uff1f]+[{_CLOSING}]*"
)
_ABBREVIATION = re.compile(
    r"""(?<![\w'\u2019])(?:
        [A-HJ-Z] | (?:[A-Za-z]{1,2}\.)+[A-Za-z]
        | Mrs? | Ms | Messrs | Mme | Mlle | Dr | Prof | Rev | Hon | St | Mt | Ft | Jr | Sr
        | Gen | Col | Capt | Lt | Sgt | Maj | Adm | Gov | Sen | Rep | Pres | vs? | cf | viz
    )\ ?$""",
    re.VERBOSE,
)
_LOWERED_ABBREVIATION = re.compile(_ABBREVIATION.pattern, re.VERBOSE | re.IGNORECASE)
_ABBREVIATION_BEFORE_NUMBER = re.compile(
    r"\b(?:nos?|vol|pp?|figs?|eq|ch|sec|art|op|ca?|b|d|al|approx"
    r"|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov|dec) ?$",
    re.IGNORECASE,
)


def split_sentences(paragraph: str) -> Iterator[str]:
    """The sentences of one paragraph. No character but white space is lost."""
    start, lowered = 0, paragraph.islower()
    for end in _END.finditer(paragraph):
        if _ends_sentence(end, cased=paragraph[start : start + 1].isupper(), lowered=lowered):
            yield paragraph[start : end.end()].strip()
            start = end.end()
    if rest := paragraph[start:].strip():
        yield rest


def _ends_sentence(end: re.Match[str], *, cased: bool, lowered: bool) -> bool:
    """`cased`: the sentence began with a capital. `lowered`: the paragraph has none."""
    if not end["stop"]:
        return True
    before = end.string[max(0, end.start() - 12) : end.start()]
    if end["next"].islower():
        if before.endswith(" "):  # Tokenized text marks its ends so.
            return not cased
        is_bare = end[0].strip() == end["stop"] and not before.endswith(".")
        return lowered and is_bare and not _LOWERED_ABBREVIATION.search(before)
    if end["stop"] != ".":
        return True
    if end["next"].isdigit() and _ABBREVIATION_BEFORE_NUMBER.search(before):
        return False
    return not _ABBREVIATION.search(before)
