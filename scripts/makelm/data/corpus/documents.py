"""Cuts a file's text into documents or sentences, and those into batches of bounded size."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any, Self

from makelm.data.corpus import rows
from makelm.data.corpus.sources import MAX_DOCUMENT_CHARACTERS, Segment, read_lines, too_long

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
_ROW_READERS = {"jsonl": rows.jsonl_texts, "json": rows.json_texts, "parquet": rows.parquet_texts}
# Within a row, a line that starts in lower case continues the one before.
_WRAPPED_LINE = re.compile(r"(?<=\S)[ \t]*\r?\n[ \t]*(?=[a-z])")
_AFTER_WORD = re.compile(r"\S(?=[ \n])")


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


@dataclass(frozen=True)
class Reading:
    """The settings that decide which documents the files yield, as in `Dataset.reading`."""

    documents: str = "blank_lines"
    text_column: str = "text"
    encoding: str | None = None
    max_documents: int | None = None
    max_words: int | None = None

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(**{f.name: settings[f.name] for f in fields(cls) if f.name in settings})


def read_documents(segment: Segment, reading: Reading) -> Iterator[str]:
    """All of a segment's documents, the empty rows of JSONL and Parquet included."""
    layout = segment.source.layout
    if layout in _ROW_READERS:
        texts = _ROW_READERS[layout](segment, reading.text_column)
    elif reading.documents == "lines" and layout == "text":
        texts = filter(None, map(str.strip, read_lines(segment)))
    elif layout == "wikiextractor":
        texts = _articles(segment)
    elif reading.documents == "files":
        texts = _whole_file(segment)
    else:
        texts = _paragraphs(segment)
    return _sentences(texts) if reading.documents == "sentences" else texts


def keep_usable(texts: Iterable[str], reading: Reading, dropped: Counter[str]) -> Iterator[str]:
    """The documents to train on. The others are counted in `dropped`, by reason."""
    limit = reading.max_words
    for text in texts:
        if not text or text.isspace():
            dropped["empty"] += 1
        elif limit and len(text.split(maxsplit=limit)) > limit:
            dropped["too_many_words"] += 1
        elif not _is_unicode(text):
            dropped["invalid_unicode"] += 1
        else:
            yield text


def _is_unicode(text: str) -> bool:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _paragraphs(segment: Segment) -> Iterator[str]:
    lines: list[str] = []
    size = 0
    for number, line in enumerate(map(str.strip, read_lines(segment)), 1):
        if line:
            lines.append(line)
            size += len(line) + 1
            if size > MAX_DOCUMENT_CHARACTERS:
                hint = "If each line is a document, set 'documents: lines'"
                raise too_long(segment.place(number - len(lines) + 1), hint)
        elif lines:
            yield _join(" ", lines)
            size = 0
    if lines:
        yield _join(" ", lines)


def _whole_file(segment: Segment) -> Iterator[str]:
    lines, size = [], 0
    for line in read_lines(segment):
        lines.append(line)
        size += len(line)
        if size > MAX_DOCUMENT_CHARACTERS:
            raise too_long(segment.place(1), "Set 'documents' to blank_lines or lines")
    yield _join("", lines)


def _articles(segment: Segment) -> Iterator[str]:
    """What WikiExtractor puts between `<doc id=...>` and `</doc>`."""
    lines: list[str] = []
    for line in read_lines(segment):
        if line.strip() == "</doc>":
            yield _join("", lines).strip()
        elif not line.startswith("<doc id="):
            lines.append(line)
    if rest := _join("", lines).strip():
        yield rest


def _join(separator: str, lines: list[str]) -> str:
    """Empties `lines`, so that a large document is held only once."""
    text = separator.join(lines)
    lines.clear()
    return text


def _sentences(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        for paragraph in _WRAPPED_LINE.sub(" ", text).split("\n") if "\n" in text else [text]:
            yield from split_sentences(paragraph.strip())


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


def cut_passages(text: str, characters: int) -> Iterator[str]:
    """Parts of about `characters`, each cut between a word and the white space after it."""
    start = 0
    while len(text) - start > characters and (cut := _AFTER_WORD.search(text, start + characters)):
        yield text[start : cut.end()]
        start = cut.end()
    yield text[start:]
