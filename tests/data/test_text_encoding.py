import codecs
import re
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpora import documents_of

from makelm.errors import UserError
from makelm.text_encoding import read_text

TEXT = "Caf\u00e9 \u201cnoir\u201d \u2013 5 \u20ac\r\nna\u00efve Gr\u00f6\u00dfe, it\u2019s\n"
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-be with BOM", "utf-32-be with BOM"]
WESTERN = [
    *("", "a", "\u00e9", "caf\u00e9", "5 \u20ac\n", "\u201cx\u201d", "1,\u00a35\n", TEXT),
    "\x1b[1mbold\x1b[0m\n",
    '<meta charset="utf-16">\nna\u00efve\n',
    "# coding: cp1252\n" + "plain\n" * 20_000 + TEXT,
    *("a" * size + TEXT[3:] for size in (4095, 4096, 4096 + 65_535)),
]
OTHER = ["\u4e0a\u6f22\u5b57", "\u043f\u0440\u0438\n\u0432\u0435\u0442\n", "\N{GRINNING FACE}"]
SAVED = [
    *product(WESTERN, [*UNICODE, "cp1252"]),
    *product(OTHER, UNICODE),
    *product([TEXT, "a,b\n1,2\n"], ["utf-16-le", "utf-16-be"]),
]


@pytest.mark.parametrize(("text", "codec"), SAVED, ids=lambda value: ascii(value[:20]))
def test_common_encodings_give_the_same_text(tmp_path, text, codec):
    name, has_bom, _ = codec.partition(" ")
    (path := tmp_path / "a.txt").write_bytes(("\ufeff" * len(has_bom) + text).encode(name))
    assert read_text(path) == text
    whole = [text.replace("\r\n", "\n")] if text else []
    assert documents_of(path, documents="files") == whole


@settings(deadline=None, derandomize=True, database=None)
@given(st.text(st.characters(min_codepoint=1, exclude_categories=["Cs"])))
def test_utf8_is_never_taken_for_anything_else(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "any.txt").write_bytes(text.encode())
    assert read_text(path) == text.removeprefix("\ufeff")


@pytest.mark.parametrize("codec", ["utf-8", "cp1252"])
def test_all_pieces_of_a_corpus_that_starts_as_ascii_are_decoded_alike(tmp_path, codec):
    lines = [*map(str, range(3000)), "caf\u00e9", *map(str, range(3000)), "na\u00efve"]
    (path := tmp_path / "a.txt").write_bytes("\n".join(lines).encode(codec))
    assert documents_of(path, documents="lines", piece_bytes=5000) == lines


@pytest.mark.parametrize(
    ("text", "codec", "shown"),
    [
        ("caf\u00e9", "cp1252", "caf\u00e9"),
        ("\u043f\u0440\u0438", "cp1251", "\u00ef\u00f0\u00e8"),
        ("by\u0142o", "cp1250", "by\u00b3o"),
        ("r\u00e9sum\u00e9", "mac-roman", "r\u017dsum\u017d"),
    ],
)
def test_a_guess_at_windows_1252_shows_how_it_reads(tmp_path, caplog, text, codec, shown):
    (path := tmp_path / "a.txt").write_bytes(f"fine\n{text}".encode(codec))
    read_text(path)
    assert re.search(f"a.txt is not UTF-8.*{shown}.*set its encoding", caplog.text)
    assert read_text(path, codec) == f"fine\n{text}"


@pytest.mark.parametrize(
    "content",
    [
        "caf\u00e9\n".encode() + "caf\u00e9".encode("cp1252"),
        codecs.BOM_UTF8 + "fine\ncaf\u00e9".encode("cp1252"),
        "fine\n\u3001\u3002".encode("shift_jis"),
        "fine\ncut".encode("utf-16")[:-1],
    ],
)
def test_other_bytes_are_refused_with_line_and_fix(tmp_path, content):
    (path := tmp_path / "a.txt").write_bytes(content)
    for read in (read_text, documents_of):
        with pytest.raises(UserError, match=r"a\.txt, line 2: byte 0x.*encoding"):
            read(path)


@pytest.mark.parametrize("codec", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_named_encoding_needs_no_byte_order(tmp_path, codec):
    (path := tmp_path / "a.txt").write_bytes(TEXT.encode(codec))
    assert read_text(path, codec[:6]) == TEXT


def test_a_named_encoding_is_used_unless_the_file_has_a_mark(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("by\u0142o".encode("cp1250"))
    assert read_text(path, "cp1250") == "by\u0142o"
    path.write_bytes("by\u0142o".encode("utf-8-sig"))
    assert read_text(path, "cp1250") == "by\u0142o"
    with pytest.raises(UserError, match="'utf9' is not a text encoding"):
        read_text(path, "utf9")
