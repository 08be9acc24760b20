"""Decodes a user's text file in the encoding that chardet finds, and never replaces a byte."""

import codecs
import io
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TextIO

from makelm.errors import UserError
from makelm.spelling import ending, quoted

log = logging.getLogger(__name__)

HEAD_BYTES = 4096
_BLOCK_SIZE = 1 << 16
_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")
_WITHOUT_BOM = ("utf-8", "cp1252", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_BEYOND_ASCII = re.compile(rb"[\x80-\xff][^\r\n]*[\r\n]")
# No decoder yields a lone surrogate, so one can mark the place of a bad byte.
_BAD_BYTE = "\udfff"
codecs.register_error("makelm.mark", lambda error: (_BAD_BYTE, getattr(error, "end", 0)))


def choose_encoding(path: Path, stream: BinaryIO, encoding: str | None = None) -> str:
    """chardet's choice. Beside `encoding` it may only go by a BOM, or pick the byte order."""
    import chardet

    named = _codec_name(path, encoding) if encoding else ""
    sample = stream.read(HEAD_BYTES) if named else _first_beyond_ascii(stream)
    allowed = [*_WITH_BOM, *(one for one in _WITHOUT_BOM if one.startswith(named))]
    found = chardet.detect(
        sample, include_encodings=[*allowed, "ascii"], no_match_encoding="ascii", compat_names=False
    )["encoding"]
    codec = found if found in allowed else named or "utf-8"
    zeros = sample.decode(codec, "ignore").count("\0")
    if not named and zeros > max(min(4, len(sample) / 5), len(sample) / 100):
        raise UserError(
            f"{path}, line 1: this is not UTF-8 text, since it is full of zero bytes. "
            "If it is text, save it as UTF-8 or set its encoding, as in 'encoding: utf-16'."
        )
    if codec == "cp1252" and not named:
        log.warning(
            "Warning: %s is not UTF-8, and is read as Windows-1252, as in %s. If that is garbled, "
            "set its encoding, as in 'encoding: cp1251'.",
            path, quoted(ending(sample[-200:].decode(codec, "replace"), 80), 80),
        )  # fmt: skip
    return codec


def _first_beyond_ascii(stream: BinaryIO) -> bytes:
    """A line, or the start of a file that has zero bytes. A look at all of a UTF-8 file with one
    stray byte would take it for Windows-1252, where this leaves it to be refused."""
    block = stream.read(HEAD_BYTES)
    if block.count(0) > len(block) / 100:
        return block
    while block and block.isascii():
        block = stream.read(HEAD_BYTES)
    # Closed, so that a last "é" is not taken for UTF-8 that was cut off.
    line = _BEYOND_ASCII.search(block := block + stream.readline(_BLOCK_SIZE) + b"\n")
    return block[: line.end()] if line else b""


def _codec_name(path: Path, encoding: str) -> str:
    try:
        "a".encode(encoding)
    except LookupError:
        raise UserError(
            f"{path}: '{encoding}' is not a text encoding. Use a name such as utf-8 or cp1252."
        ) from None
    return codecs.lookup(encoding).name.removesuffix("-sig")


def is_obeyed(encoding: str, codec: str) -> bool:
    """Whether `codec`, as `choose_encoding` gave it, is the one that the user named."""
    return codec.startswith(codecs.lookup(encoding).name.removesuffix("-sig"))


def first_bad_line(stream: BinaryIO, codec: str) -> int:
    lines = io.TextIOWrapper(stream, codec, "makelm.mark")
    return next(number for number, line in enumerate(lines, 1) if _BAD_BYTE in line)


def undecodable(place: str, codec: str, error: UnicodeDecodeError) -> UserError:
    return UserError(
        f"{place}: byte 0x{error.object[error.start]:02x} is not valid {codec.removesuffix('-sig')}"
        ". Save the whole file as UTF-8, or set its encoding, as in 'encoding: cp1252'."
    )


def decode_unicode(path: Path, content: bytes) -> str:
    """For files that no `encoding` setting applies to: UTF-8, or what their BOM says."""
    codec = choose_encoding(path, io.BytesIO(content), "utf-8")
    try:
        return content.decode(codec)
    except UnicodeDecodeError:
        line = first_bad_line(io.BytesIO(content), codec)
        raise UserError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from None


@dataclass(frozen=True)
class TextFile:
    """A file that is known to decode, to be read as often as needed."""

    path: Path
    codec: str

    def open(self, newline: str | None = "") -> TextIO:
        """The text after any BOM. By default line ends stay as they are."""
        return self.path.open(encoding=self.codec, newline=newline)


def check_text(path: Path, encoding: str | None = None) -> TextFile:
    """Settle the encoding, and make sure that all of the file decodes."""
    try:
        with path.open("rb") as handle:
            file = TextFile(path, choose_encoding(path, handle, encoding))
        with file.open() as text:
            while text.read(_BLOCK_SIZE):
                pass
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        with path.open("rb") as handle:
            place = f"{path}, line {first_bad_line(handle, file.codec)}"
        raise undecodable(place, file.codec, error) from None
    if encoding and not is_obeyed(encoding, file.codec):
        log.warning("Warning: %s: 'encoding' has no effect: it is marked as %s.", path, file.codec)
    return file


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a small file."""
    with check_text(path, encoding).open() as text:
        return text.read()
