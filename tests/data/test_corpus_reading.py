import gzip
import json
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpora import documents_of, sample_texts, write_jsonl

from makelm.data.corpus import documents, sources
from makelm.data.corpus.documents import split_sentences
from makelm.data.corpus.reader import Corpus
from makelm.errors import UserError

TEXTS = ["The first one is here.", "A caf\u00e9 \u2013 it\u2019s second.", "Third"]
PLAIN = "\n\n".join(TEXTS) + "\n"
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def with_long_window(content):
    """As `zstd --long=31` writes to a pipe."""
    options = zstandard.ZstdCompressionParameters(window_log=31)
    writer = zstandard.ZstdCompressor(compression_params=options).compressobj()
    return writer.compress(content) + writer.flush()


SAME_CORPUS = {
    "clean.txt": PLAIN.encode(),
    "bom.txt": PLAIN.encode("utf-8-sig"),
    "crlf.txt": PLAIN.replace("\n", "\r\n").encode(),
    "cr.txt": PLAIN.replace("\n", "\r").encode(),
    "notepad.txt": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "windows.txt": PLAIN.encode("cp1252"),
    "wrapped.txt": PLAIN.replace(" ", "\n").encode(),
    "padded.txt": ("\n \n" + PLAIN.replace("\n", " \n\t").rstrip()).encode(),
    "packed.txt.gz": gzip.compress(PLAIN.encode("cp1252")),
    "frames.txt.zst": b"".join(zstandard.compress(f"{text}\n\n".encode()) for text in TEXTS),
    "long.txt.zst": with_long_window(PLAIN.encode()),
    "rows.jsonl": JSONL.encode(),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in JSONL.splitlines(True)),
    "gaps.jsonl": ('{"text": ""}\n\n{"text": null}\n' + JSONL).encode(),
    "capital.jsonl": JSONL.replace('"text"', '"Text"').encode(),
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "wiki_00": JSONL.encode(),
    "wiki_01": "".join(f'<doc id="1">\n{text}\n</doc>\n' for text in TEXTS).encode(),
    "xaa": PLAIN.encode(),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("corpus")


@pytest.mark.parametrize("piece_bytes", [1, None])
@pytest.mark.parametrize("name", SAME_CORPUS)
def test_a_corpus_reads_the_same_however_it_was_saved(tmp_path, name, piece_bytes):
    (path := tmp_path / name).write_bytes(SAME_CORPUS[name])
    assert documents_of(path, piece_bytes=piece_bytes) == TEXTS


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("blank_lines", ["One. Two words", "Three"]),
        ("lines", ["One. Two", "words", "Three"]),
        ("files", ["One. Two\nwords\n\nThree\n"]),
        ("sentences", ["One.", "Two words", "Three"]),
    ],
)
def test_each_way_of_cutting_text(tmp_path, mode, expected):
    (path := tmp_path / "a.txt").write_bytes(b"One. Two\r\nwords\r\n\r\nThree\r\n")
    assert documents_of(path, documents=mode) == expected


@settings(deadline=None, derandomize=True)
@given(
    st.text("ab.A \t\n\r\u00e9\u2028\u00a0\ufeff", max_size=60),
    st.sampled_from(["blank_lines", "lines", "files", "sentences"]),
    st.integers(1, 20),
    st.none() | st.integers(1, 5),
)
def test_documents_do_not_depend_on_the_piece_size(folder, text, mode, piece_bytes, cap):
    (path := folder / "a.txt").write_bytes(text.encode())
    reading = {"documents": mode, "max_documents": cap}
    whole = documents_of(path, path, **reading)
    assert documents_of(path, path, piece_bytes=piece_bytes, **reading) == whole


@settings(deadline=None, derandomize=True)
@given(st.lists(st.text().filter(str.strip)), st.integers(1, 50))
def test_the_text_of_rows_comes_through_unchanged(folder, texts, piece_bytes):
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in texts]
    (folder / "a.jsonl").write_bytes("\n".join(lines).encode())
    assert documents_of(folder / "a.jsonl", piece_bytes=piece_bytes) == texts


def test_large_files_are_cut_into_pieces(tmp_path):
    texts = sample_texts(100)
    table = pyarrow.table({"id": range(100), "text": texts})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", row_group_size=10)
    (tmp_path / "a.txt").write_bytes("\r\n\r\n".join(texts).encode())
    write_jsonl(tmp_path / "a.jsonl", texts)
    for path in tmp_path.iterdir():
        assert len(Corpus([path], {}, 1000).pieces) >= 8
        assert documents_of(path, piece_bytes=1000) == texts
        assert documents_of(path, piece_bytes=1000, max_documents=37) == texts[:37]
    with pytest.raises(UserError, match="'id' holds int64"):
        documents_of(tmp_path / "a.parquet", text_column="id")


def test_what_is_dropped_is_counted(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a b", "a b c", " ", "", "half \ud83d"])
    dropped = Counter()
    assert documents_of(path, max_words=2, dropped=dropped) == ["a b"]
    assert dropped == {"too_many_words": 1, "empty": 2, "invalid_unicode": 1}


FAULTS = {
    "broken.jsonl": (JSONL.encode() + b'{"text": "cut\n', "line 4: this is not valid JSON"),
    "other.jsonl": (JSONL.encode() + b'{"texts": "a"}', "line 4: .* Did you mean 'texts'"),
    "number.jsonl": (JSONL.encode() + b'{"text": 3}', "line 4: 'text' holds 3"),
    "deep.jsonl": (JSONL.encode() + b"[" * 100_000, "line 4: .*nested"),
    "list.json": (b'[\n{"text": "a"},\n{"text" "b"}]', "line 3: this is not valid JSON"),
    "mixed.txt": (PLAIN.encode() + b"\ncaf\xe9\n", "line 7: byte 0xe9"),
    "cut.txt.gz": (gzip.compress(PLAIN.encode())[:-9], "is cut off"),
    "cut.txt.zst": (zstandard.compress(PLAIN.encode())[:-2], "is cut off"),
    "junk.txt.zst": (zstandard.compress(PLAIN.encode()) + b"no frame", "is cut off or damaged"),
    "cut.parquet": (b"PAR1" + bytes(50), "is cut off"),
    "lfs.jsonl": (b"version https://git-lfs", "git lfs pull"),
    "binary": (b"\x7fELF" + bytes(200), "zero bytes"),
}


@pytest.mark.parametrize("piece_bytes", [1, None])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_named_with_its_place(tmp_path, name, piece_bytes):
    content, message = FAULTS[name]
    (path := tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        documents_of(path, piece_bytes=piece_bytes)


@pytest.mark.parametrize("content", ["a\n\n" + "b" * 101, "a\n\n" + "bbbb\n" * 30])
def test_a_document_over_the_limit_is_refused(tmp_path, monkeypatch, content):
    for module in (sources, documents):
        monkeypatch.setattr(module, "MAX_DOCUMENT_CHARACTERS", 100)
    (path := tmp_path / "a.txt").write_text(content)
    with pytest.raises(UserError, match=r"a\.txt, line 3: .* over the limit"):
        documents_of(path)


@pytest.mark.parametrize(
    "sentences",
    [
        ["Dr. Hale met Mr. J. R. Stone in the U.S. Senate.", "It cost 3.50 dollars."],
        ['"Stop!" she said.', '"Why?"', "So did I.", "He didn't."],
        ["See fig. 3, e.g. the left half.", "1984 came next."],
        ["a dog runs .", "the cat sleeps ."],
        ["mr. hale left the u.s. army.", '"stop!" she said... again.', "why?", "who knows."],
        ["\u4e00\u4e8c\u3002", "\u4e09\u56db\uff01"],
    ],
)
def test_sentences_end_where_a_reader_would_end_them(sentences):
    assert list(split_sentences(" ".join(sentences))) == sentences


def test_rows_are_split_into_sentences_too(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["Title\nIt is\nwrapped. It ends."])
    assert documents_of(path, documents="sentences") == ["Title", "It is wrapped.", "It ends."]


@settings(derandomize=True)
@given(st.text('aA1 .!"(\u3002'))
def test_splitting_sentences_loses_only_white_space(text):
    assert "".join(split_sentences(text)).replace(" ", "") == text.replace(" ", "")
