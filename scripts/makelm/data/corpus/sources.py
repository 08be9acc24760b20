"""One corpus file: what it holds, and its lines, whatever its compression and encoding."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, Literal

from makelm import text_encoding
from makelm.errors import UserError
from makelm.planning.corpus_files import corpus_format

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_DOCUMENT_CHARACTERS = 256_000_000
_BLOCK_BYTES = 1 << 16
_GZIP_MAGIC = re.compile(rb"\x1f\x8b")
_ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
# As `zstd --long=31` needs. Neither smart_open nor fsspec passes this on.
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}

Layout = Literal["text", "jsonl", "json", "parquet", "wikiextractor"]


@dataclass(frozen=True)
class Source:
    path: Path
    layout: Layout
    compressed: bool = False
    codec: str | None = None
    """None if the file starts as ASCII: only a reader that gets further need find out more."""


@dataclass(frozen=True)
class Segment:
    """Whole documents of a file, from `start` to `end`: bytes, or Parquet's row groups."""

    source: Source
    start: int = 0
    end: int | None = None

    def place(self, line: int) -> str:
        """The file and line for the segment's `line`. Slow, and so only for messages."""
        if self.start:
            with _open(replace(self, start=0, end=self.start)) as before:
                blocks = iter(partial(io.TextIOWrapper(before, "latin-1").read, _BLOCK_BYTES), "")
                line += sum(block.count("\n") for block in blocks)
        return f"{self.source.path}, line {line}"


def inspect_file(path: Path, encoding: str | None) -> Source:
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from None
    named, _, compression = corpus_format(path).partition("+")
    compressed = bool(_GZIP_MAGIC.match(magic) or _ZSTD_MAGIC.match(magic))
    if magic == b"PAR1" and named in ("parquet", "detect"):
        return Source(path, "parquet")
    whole = Segment(Source(path, "text", compressed))
    with _open(whole) as stream:
        head = stream.read(text_encoding.HEAD_BYTES)
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is only a pointer to a Git LFS file. Run git lfs pull.")
    if named == "parquet":
        raise UserError(f"{path} is not a Parquet file. If it is packed, unpack it first.")
    if compression and not magic:
        raise UserError(f"{path} is empty, which no {compression} file is. Copy it again.")
    codec = None  # A large file may well be all ASCII, so this waits for the first other byte.
    if encoding or not head.isascii() or 0 in head:
        with _open(whole) as stream:
            codec = text_encoding.choose_encoding(path, stream, encoding)
    layout = _layout(named, head.decode(codec or "ascii", "ignore").lstrip())
    return Source(path, layout, compressed, codec)


def _layout(named: str, head: str) -> Layout:
    if named == "text":
        return "text"
    if named == "json":
        return "json" if re.match(r"\[|\{\s*[\r\n]", head) else "jsonl"
    if head.startswith("<doc id="):
        return "wikiextractor"
    return "jsonl" if re.match(r'\{\s*"', head) else "text"


def read_lines(segment: Segment) -> Iterator[str]:
    """Each line, ending in a line feed whatever the file has, and without a byte order mark."""
    source, codec, count = segment.source, segment.source.codec or "ascii", 0
    try:
        with _open(segment) as stream:
            text = io.TextIOWrapper(stream, codec)
            for line in iter(partial(text.readline, MAX_DOCUMENT_CHARACTERS + 1), ""):
                count += 1
                if len(line) > MAX_DOCUMENT_CHARACTERS:
                    raise too_long(segment.place(count), "Break the line up")
                # Files that were joined with cat keep their marks.
                yield line.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        if source.codec is None:
            settled = _with_codec(source, source.path.stat().st_mtime_ns)
            yield from islice(read_lines(replace(segment, source=settled)), count, None)
            return
        with _open(segment) as stream:
            number = text_encoding.first_bad_line(stream, codec)
        raise text_encoding.undecodable(segment.place(number), codec, error) from None


def too_long(place: str, hint: str) -> UserError:
    return UserError(
        f"{place}: the document here is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters. "
        f"{hint}."
    )


@lru_cache(1024)
def _with_codec(source: Source, _version: int) -> Source:
    """From the file's start, so that all of its segments are decoded alike."""
    with _open(Segment(source)) as stream:
        return replace(source, codec=text_encoding.choose_encoding(source.path, stream))


@contextmanager
def _open(segment: Segment) -> Iterator[BinaryIO]:
    """The segment's bytes, unpacked."""
    path = segment.source.path
    with path.open("rb") as file:
        stream: Any = file
        if not segment.source.compressed:
            file.seek(segment.start)
            if segment.end is not None:
                stream = io.BufferedReader(_Prefix(file, segment.end - segment.start), _BLOCK_BYTES)
        elif _GZIP_MAGIC.match(file.peek(4)):
            stream = gzip.GzipFile(fileobj=file)
        else:
            stream = zstd.ZstdFile(file, options=_LONG_WINDOW)
        try:
            yield stream
        except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            raise UserError(f"{path} is cut off or damaged ({error}). Copy it again.") from None


class _Prefix(io.RawIOBase):
    """The next `size` bytes of a file."""

    def __init__(self, file: io.BufferedReader, size: int) -> None:
        self._file, self._left = file, size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = self._file.readinto(memoryview(buffer)[: self._left])
        self._left -= size
        return size
