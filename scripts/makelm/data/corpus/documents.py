"""Cuts a segment of a corpus file into documents, and drops those that the settings rule out."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any, Self

from makelm.data.corpus import rows
from makelm.data.corpus.sentences import split_sentences
from makelm.data.corpus.sources import MAX_DOCUMENT_CHARACTERS, Segment, read_lines, too_long

_ROW_READERS = {"jsonl": rows.jsonl_texts, "json": rows.json_texts, "parquet": rows.parquet_texts}
# Within a row, a line that starts in lower case continues the one before.
_WRAPPED_LINE = re.compile(r"(?<=\S)[ \t]*\r?\n[ \t]*(?=[a-z])")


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
                cure = "If each line is a document, set 'documents: lines'"
                raise too_long(segment.place(number - len(lines) + 1), cure)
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
