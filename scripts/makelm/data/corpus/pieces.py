"""Divides a corpus into pieces of whole documents, the same for any number of workers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from makelm.data.corpus.documents import Reading, read_documents
from makelm.data.corpus.rows import row_group_sizes
from makelm.data.corpus.sources import MAX_DOCUMENT_CHARACTERS, Segment, Source, inspect_file
from makelm.store.context import StepContext
from makelm.study.corpus_files import list_corpus_files

_MIN_PIECE_BYTES = 1 << 20
_MAX_PIECE_BYTES = 256 << 20
_AIMED_PIECES = 256
_SEARCH_BYTES = 1 << 14
# In these a line feed's byte is always a line feed, so reading can start after any.
_SEEKABLE_CODECS = re.compile(r"utf-8|ascii|cp125\d|iso8859-\d+")
_LINE_END = rb"(?:\n|\r\n|\r(?=[^\n]))"
_AFTER_LINE = re.compile(_LINE_END)
_AFTER_BLANK_LINE = re.compile(_LINE_END + rb"[ \t]*" + _LINE_END)


@dataclass(frozen=True)
class Piece:
    segments: tuple[Segment, ...]
    max_documents: int | None = None

    def documents(self, reading: Reading) -> Iterator[str]:
        texts = chain.from_iterable(read_documents(part, reading) for part in self.segments)
        return islice(texts, self.max_documents)


def corpus_files(context: StepContext, role: str) -> list[Path]:
    return context.local_files.get(role) or list_corpus_files(context.paths[role])


def plan_pieces(
    files: Sequence[Path], reading: Reading, piece_bytes: int | None = None
) -> list[Piece]:
    """Pieces in corpus order: large files are cut up, and small ones are gathered."""
    if piece_bytes is None:
        even_share = sum(path.stat().st_size for path in files) // _AIMED_PIECES
        cap = _MIN_PIECE_BYTES if reading.max_documents else _MAX_PIECE_BYTES
        piece_bytes = max(_MIN_PIECE_BYTES, min(even_share, cap))
    pieces, left = [], reading.max_documents
    for segments in _gather(files, reading, piece_bytes):
        pieces.append(Piece(segments, left))
        if left is not None:
            # Reading is far cheaper than tokenizing, so each worker finds the end for itself.
            left -= sum(1 for _ in pieces[-1].documents(reading))
            if not left:
                break
    return pieces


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
    if source.compressed or not _SEEKABLE_CODECS.fullmatch(source.codec):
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
