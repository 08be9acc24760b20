import codecs

import pytest

from makelm.data.text_encoding import read_text
from makelm.errors import UserError

TEXT = "Caf\u00e9 \u201cnoir\u201d \u2013 5 \u20ac\r\nna\u00efve Gr\u00f6\u00dfe, it\u2019s\n"


@pytest.mark.parametrize(
    "codec", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_common_encodings_give_the_same_text(tmp_path, codec):
    (path := tmp_path / "a.txt").write_bytes(TEXT.encode(codec))
    assert read_text(path) == TEXT


def test_a_guess_at_windows_1252_is_announced(tmp_path, caplog):
    (path := tmp_path / "a.txt").write_bytes(TEXT.encode("cp1252"))
    read_text(path)
    assert "a.txt is not UTF-8" in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        "fine\n\u043f\u0440\u0438\u0432\u0435\u0442".encode("cp1251"),
        "fine\nby\u0142o".encode("cp1250"),
        "fine\nr\u00e9sum\u00e9".encode("mac-roman"),
        "caf\u00e9\n".encode() + "caf\u00e9".encode("cp1252"),
        codecs.BOM_UTF8 + "fine\ncaf\u00e9".encode("cp1252"),
    ],
)
def test_other_bytes_are_refused_with_line_and_cure(tmp_path, content):
    (path := tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UserError, match=r"a\.txt, line 2: byte 0x.*encoding"):
        read_text(path)


def test_a_named_encoding_is_used_unless_the_file_has_a_mark(tmp_path):
    (path := tmp_path / "a.txt").write_bytes("by\u0142o".encode("cp1250"))
    assert read_text(path, "cp1250") == "by\u0142o"
    path.write_bytes("by\u0142o".encode("utf-8-sig"))
    assert read_text(path, "cp1250") == "by\u0142o"
    with pytest.raises(UserError, match="'utf9' is no text encoding"):
        read_text(path, "utf9")
