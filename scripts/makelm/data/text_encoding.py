"""Decides the encoding of a user's text file, and decodes it without ever replacing a byte."""

import codecs
import logging
import re
from collections.abc import Iterable
from pathlib import Path

from makelm.errors import UserError

log = logging.getLogger(__name__)

HEAD_BYTES = 4096
# UTF-32 comes first, since its little-endian mark starts with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_NOT_WESTERN = re.compile(
    rb"""[\xc2-\xdf][\x80-\xbf] | [\xe0-\xf4][\x80-\xbf]{2}  # UTF-8, so the file is a mixture
    | [\x00\x81\x8d\x8f\x90\x9d]                             # not in Windows-1252
    | [\xc0-\xff]{4} | [\x80-\xff]{6}                        # whole words of another script
    | [a-z][\x83\x86-\x8c\x8e\x98\x9b\x9f\xa1-\xac\xaf\xb1-\xb3\xb6\xb8\xb9\xbc-\xdd][a-z]
                                                             # a sign or capital within a word
    """,
    re.VERBOSE,
)


def choose_encoding(path: Path, head: bytes, encoding: str | None = None) -> tuple[str, int]:
    """The codec for a file that starts with `head`, and the size of its byte order mark."""
    if encoding is not None:
        try:
            "a".encode(encoding)
        except LookupError:
            raise UserError(
                f"{path}: '{encoding}' is no text encoding. Use a name such as utf-8 or cp1252."
            ) from None
    for mark, codec in _MARKS:
        if head.startswith(mark):
            return codec, len(mark)
    named = codecs.lookup(encoding).name.removesuffix("-sig") if encoding else None
    head = head[:HEAD_BYTES]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if named in ("utf-16", "utf-32"):
        return f"{named}-{'be' if even > odd else 'le'}", 0
    if named:
        return named, 0
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 40:
        return f"utf-16-{'be' if even > odd else 'le'}", 0
    if even + odd > max(4, len(head) / 100):
        raise UserError(
            f"{path}, line 1: this is no UTF-8 text, since it is full of zero bytes. "
            "If it is text, save it as UTF-8 or set its encoding, as in 'encoding: utf-16'."
        )
    return "utf-8", 0


def is_windows_1252(path: Path, blocks: Iterable[bytes]) -> bool:
    """Whether a whole file that is not UTF-8 reads as Western European text. If so, say so."""
    tail = b""
    for block in blocks:
        if _NOT_WESTERN.search(tail + block):
            return False
        tail = (tail + block)[-5:]
    log.warning("%s is not UTF-8, and is read as Windows-1252.", path)
    return True


def undecodable(place: str, codec: str, error: UnicodeDecodeError) -> UserError:
    return UserError(
        f"{place}: byte 0x{error.object[error.start]:02x} is not valid {codec}. "
        "Save the whole file as UTF-8, or set its encoding, as in 'encoding: cp1252'."
    )


def read_text(path: Path, encoding: str | None = None) -> str:
    """The text of a small file, without its byte order mark. Line ends stay as they are."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}.") from None
    return decode_text(path, content, encoding)


def decode_text(path: Path, content: bytes, encoding: str | None = None) -> str:
    codec, mark_size = choose_encoding(path, content, encoding)
    content = content[mark_size:]
    try:
        return content.decode(codec)
    except UnicodeDecodeError as error:
        if may_be_windows_1252(codec, mark_size, encoding) and is_windows_1252(path, [content]):
            return content.decode("cp1252")
        line = content[: error.start].decode(codec, "replace").count("\n") + 1
        raise undecodable(f"{path}, line {line}", codec, error) from None


def may_be_windows_1252(codec: str, mark_size: int, encoding: str | None) -> bool:
    """Whether UTF-8 was merely assumed: neither the file nor the user named it."""
    return codec == "utf-8" and not mark_size and encoding is None
