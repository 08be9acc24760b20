"""One corpus file: what it holds, and its lines, whatever its compression and encoding."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import zstandard

from makelm.data import text_encoding
from makelm.errors import UserError
from makelm.study.corpus_files import corpus_format

MAX_DOCUMENT_CHARACTERS = 256_000_000
_BLOCK_BYTES = 1 << 16
_GZIP_MAGIC = re.compile(rb"\x1f\x8b")
_ZSTD_MAGIC = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")
# No decoder yields a lone surrogate, so one can mark the place of a bad byte.
_BAD_BYTE = "\udfff"
codecs.register_error("makelm.mark", lambda error: (_BAD_BYTE, getattr(error, "end", 0)))

Layout = Literal["text", "jsonl", "json", "parquet", "wikiextractor"]


@dataclass(frozen=True)
class Source:
    path: Path
    layout: Layout
    compressed: bool = False
    codec: str = "utf-8"
    mark_size: int = 0
    codec_is_assumed: bool = False


@dataclass(frozen=True)
class Segment:
    """Whole documents of a file, from `start` to `end`: bytes, or Parquet's row groups."""

    source: Source
    start: int = 0
    end: int | None = None

    def place(self, line: int) -> str:
        """The file and line for the segment's `line`. Slow, and so only for messages."""
        if self.start:
            with _text(replace(self, start=0, end=self.start), "latin-1") as before:
                blocks = iter(partial(before.read, _BLOCK_BYTES), "")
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
    with _bytes(Segment(Source(path, "text", compressed))) as stream:
        head = stream.read(text_encoding.HEAD_BYTES)
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is only a pointer to a Git LFS file. Run git lfs pull.")
    if named == "parquet":
        raise UserError(f"{path} is no Parquet file. If it is packed, unpack it first.")
    if compression and not magic:
        raise UserError(f"{path} is empty, which no {compression} file is. Copy it again.")
    codec, mark_size = text_encoding.choose_encoding(path, head, encoding)
    layout = _layout(named, head[mark_size:].decode(codec, "ignore").lstrip())
    assumed = text_encoding.may_be_windows_1252(codec, mark_size, encoding)
    return Source(path, layout, compressed, codec, mark_size, assumed)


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
    source, count = segment.source, 0
    try:
        with _text(segment, source.codec) as text:
            for line in iter(partial(text.readline, MAX_DOCUMENT_CHARACTERS + 1), ""):
                count += 1
                if len(line) > MAX_DOCUMENT_CHARACTERS:
                    raise too_long(segment.place(count), "Break the line up")
                # Files that were joined with cat keep their marks.
                yield line.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        if source.codec_is_assumed and _is_windows_1252(source, source.path.stat().st_mtime_ns):
            # The file holds no UTF-8 beyond ASCII, so the lines so far were read rightly.
            western = replace(source, codec="cp1252", codec_is_assumed=False)
            yield from islice(read_lines(replace(segment, source=western)), count, None)
            return
        with _text(segment, source.codec, "makelm.mark") as text:
            number = next(n for n, line in enumerate(text, 1) if _BAD_BYTE in line)
        raise text_encoding.undecodable(segment.place(number), source.codec, error) from None


def too_long(place: str, cure: str) -> UserError:
    return UserError(
        f"{place}: the document here is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters. "
        f"{cure}."
    )


@lru_cache(1024)
def _is_windows_1252(source: Source, _version: int) -> bool:
    return text_encoding.is_windows_1252(source.path, _blocks(Segment(source)))


def _text(segment: Segment, codec: str, errors: str = "strict") -> io.TextIOWrapper:
    stream = _bytes(segment)
    if not segment.start:
        stream.read(segment.source.mark_size)
    return io.TextIOWrapper(stream, codec, errors)


def _bytes(segment: Segment) -> io.BufferedReader:
    return io.BufferedReader(_BlockReader(_blocks(segment)), _BLOCK_BYTES)


class _BlockReader(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = filter(None, blocks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._blocks, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        return size


def _blocks(segment: Segment) -> Iterator[bytes]:
    path = segment.source.path
    with path.open("rb") as file:
        if not segment.source.compressed:
            file.seek(segment.start)
            end = path.stat().st_size if segment.end is None else segment.end
            for start in range(segment.start, end, _BLOCK_BYTES):
                yield file.read(min(_BLOCK_BYTES, end - start))
            return
        try:
            if _GZIP_MAGIC.match(file.peek(4)):
                yield from iter(partial(gzip.GzipFile(fileobj=file).read, _BLOCK_BYTES), b"")
            else:
                yield from _zstd_blocks(file)
        except (EOFError, gzip.BadGzipFile, zlib.error, zstandard.ZstdError) as error:
            raise UserError(f"{path} is cut off or damaged ({error}). Copy it again.") from None


def _zstd_blocks(file: io.BufferedReader) -> Iterator[bytes]:
    """Frame by frame, since zstandard's own reader takes a cut-off file for a whole one."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame = decompressor.decompressobj()
    # Small reads, as one can swell 32,000-fold.
    while packed := (frame.eof and frame.unused_data) or file.read(1024):
        if frame.eof:
            frame = decompressor.decompressobj()
        yield frame.decompress(packed)
    if not frame.eof:
        raise EOFError("it ends within a frame")
