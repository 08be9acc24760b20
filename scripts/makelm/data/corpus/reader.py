"""Reads a corpus for every step that needs its text.

It is divided into pieces of whole documents, the same for any number of workers.
"""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self

from makelm.data.corpus.documents import Reading, keep_usable, read_documents
from makelm.data.corpus.rows import row_group_sizes
from makelm.data.corpus.sources import MAX_DOCUMENT_CHARACTERS, Segment, Source, inspect_file
from makelm.planning.corpus_files import list_corpus_files
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext
from makelm.text_encoding import is_obeyed

log = logging.getLogger(__name__)

_MIN_PIECE_BYTES = 1 << 20
_MAX_PIECE_BYTES = 256 << 20
_AIMED_PIECES = 256
_SEARCH_BYTES = 1 << 14
_SAMPLED_PIECES = 32
_SAMPLED_CHARACTERS = 4_000_000
# In these a line feed's byte is always a line feed, so reading can start after any.
_SEEKABLE_CODECS = re.compile(r"utf-8(-sig)?|ascii|cp125\d|iso8859-\d+")
_LINE_END = rb"(?:\n|\r\n|\r(?=[^\n]))"
_AFTER_LINE = re.compile(_LINE_END)
_AFTER_BLANK_LINE = re.compile(_LINE_END + rb"[ \t]*" + _LINE_END)


@dataclass(frozen=True)
class Piece:
    segments: tuple[Segment, ...]
    reading: Reading
    max_documents: int | None = None

    def unfiltered(self) -> Iterator[str]:
        texts = chain.from_iterable(read_documents(part, self.reading) for part in self.segments)
        return islice(texts, self.max_documents)

    def documents(self, dropped: Counter[str] | None = None) -> Iterator[str]:
        """Those to use. The others are counted in `dropped`, by reason."""
        return keep_usable(
            self.unfiltered(), self.reading, Counter() if dropped is None else dropped
        )


class Corpus:
    def __init__(
        self, files: Sequence[Path], settings: dict[str, Any], piece_bytes: int | None = None
    ) -> None:
        self.pieces = _plan_pieces(files, Reading.from_settings(settings), piece_bytes)

    @classmethod
    def of_step(
        cls, context: StepContext, role: str = "corpus", settings: dict[str, Any] | None = None
    ) -> Self:
        files = context.local_files.get(role) or list_corpus_files(context.paths[role])
        return cls(files, context.settings if settings is None else settings)

    def documents(self, dropped: Counter[str] | None = None) -> Iterator[str]:
        return chain.from_iterable(piece.documents(dropped) for piece in self.pieces)

    def sample(self) -> Iterator[str]:
        """Text from the starts of pieces all over the corpus. A small corpus is given whole."""
        pieces = self.pieces[:: math.ceil(len(self.pieces) / _SAMPLED_PIECES)]
        for piece in pieces:
            left = _SAMPLED_CHARACTERS // len(pieces)
            for text in piece.documents():
                yield text[:left]
                if (left := left - len(text)) <= 0:
                    break

    @cached_property
    def cuts(self) -> str:
        """A digest of where the pieces start and end."""
        return digest_of([[(s.start, s.end) for s in piece.segments] for piece in self.pieces])

    def piece_paths(self, scratch: Path, suffix: str = "") -> list[Path]:
        """Where to keep what is made of each piece."""
        # Named by the cuts, so that pieces left by a release that cut elsewhere are never used.
        return [scratch / f"piece-{self.cuts}-{n}{suffix}" for n in range(len(self.pieces))]


def _plan_pieces(files: Sequence[Path], reading: Reading, piece_bytes: int | None) -> list[Piece]:
    """Pieces in corpus order: large files are cut up, and small ones are gathered."""
    if piece_bytes is None:
        even_share = sum(path.stat().st_size for path in files) // _AIMED_PIECES
        cap = _MIN_PIECE_BYTES if reading.max_documents else _MAX_PIECE_BYTES
        piece_bytes = max(_MIN_PIECE_BYTES, min(even_share, cap))
    pieces, left = [], reading.max_documents
    for segments in _gather(files, reading, piece_bytes):
        pieces.append(Piece(segments, reading, left))
        if left is not None:
            # Reading is far cheaper than tokenizing, so each worker finds the end for itself.
            left -= sum(1 for _ in pieces[-1].unfiltered())
            if not left:
                break
    sources = {segment.source for piece in pieces for segment in piece.segments}
    for setting, reason in _idle_settings(sources, reading) if sources else ():
        log.warning("Warning: %s: '%s' has no effect: %s.", files[0], setting, reason)
    return pieces


def _idle_settings(sources: set[Source], reading: Reading) -> Iterator[tuple[str, str]]:
    """Those that none of the files has a use for, each with the reason."""
    layouts = {source.layout for source in sources}
    if reading.documents in ("lines", "files") and "text" not in layouts:
        yield "documents", "each row or article is one document"
    if reading.text_column != Reading.text_column and layouts <= {"text", "wikiextractor"}:
        yield "text_column", "plain text has no fields"
    if reading.encoding and not any(
        source.codec and is_obeyed(reading.encoding, source.codec) for source in sources
    ):
        yield "encoding", "Parquet, and text with a byte order mark, name their own"


def _gather(
    files: Sequence[Path], reading: Reading, piece_bytes: int
) -> Iterator[tuple[Segment, ...]]:
    gathered: list[Segment] = []
    total = 0
    for path in files:
        for segment, size in _cut(inspect_file(path, reading.encoding), reading, piece_bytes):
            gathered.append(segment)
            total += size
            if total >= piece_bytes / 2:
                yield tuple(gathered)
                gathered, total = [], 0
    if gathered:
        yield tuple(gathered)


def _cut(source: Source, reading: Reading, piece_bytes: int) -> Iterator[tuple[Segment, int]]:
    if source.layout == "parquet":
        start = size = 0
        for end, group_size in enumerate(row_group_sizes(source.path), 1):
            size += group_size
            if size >= piece_bytes:
                yield Segment(source, start, end), size
                start, size = end, 0
        yield Segment(source, start), size
        return
    start, size = 0, source.path.stat().st_size
    if boundary := _boundary(source, reading):
        while (end := _search(source.path, boundary, start + piece_bytes, size)) < size:
            yield Segment(source, start, end), end - start
            start = end
    yield Segment(source, start), size - start


def _boundary(source: Source, reading: Reading) -> re.Pattern[bytes] | None:
    """Bytes after which a document is sure to start, if the file can be entered midway."""
    if source.compressed or not _SEEKABLE_CODECS.fullmatch(source.codec or "ascii"):
        return None
    if source.layout == "jsonl" or (source.layout, reading.documents) == ("text", "lines"):
        return _AFTER_LINE
    if source.layout == "text" and reading.documents != "files":
        return _AFTER_BLANK_LINE
    return None


def _search(path: Path, boundary: re.Pattern[bytes], offset: int, size: int) -> int:
    """The end of a boundary at or after `offset`, or else `size`. Any boundary will do."""
    with path.open("rb") as file:
        # Giving up lets the reader refuse an oversized document without a long wait.
        for start in range(offset, min(size, offset + MAX_DOCUMENT_CHARACTERS), _SEARCH_BYTES):
            file.seek(start)
            if found := boundary.search(file.read(_SEARCH_BYTES)):
                return start + found.end()
    return size
