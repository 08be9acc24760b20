"""Filters and MinHash keep the right documents, in the same bytes for any number of jobs."""

import json
import random
import socket
import string
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpora import documents_of, trained_tokenizer, write_jsonl
from support.step_contexts import attempt_context, folder_bytes

from makelm.cli.main import main
from makelm.config.datasets import PUBLISHED_FILTERS, Filter
from makelm.data.corpus import filtering, minhash, reader
from makelm.data.corpus.export import clean_files
from makelm.data.megatron import MegatronReader
from makelm.data.tokenizers.loading import load_tokenizer
from makelm.errors import UserError
from makelm.planning.cleaning import CLEANED_READING, filter_settings

OWN = """
def tidy(text, banned="spam"):
    if "boom" in text:
        raise KeyError("no such thing")
    return False if banned in text else text.replace("  ", " ").replace("filler", "")
def forgetful(text):
    pass
"""


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(reader, "_MIN_PIECE_BYTES", 4096)


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return tmp_path / "own.py"


def words(draw, count):
    return ["".join(draw.choices(string.ascii_lowercase, k=6)) for _ in range(count)]


def clean(folder, texts, *filters, minhash=False, workers=1):
    files, stages = clean_files(
        [write_jsonl(folder / "corpus.jsonl", texts)], {}, [*map(Filter.model_validate, filters)],
        minhash=minhash, folder=folder / "cleaned", workers=workers,
    )  # fmt: skip
    return documents_of(*files, **CLEANED_READING), stages


def web_pages():
    """Prose, and the faults that each published filter looks for."""
    draw = random.Random(0)

    def prose(lines, end="."):
        sentences = (f"The {' '.join(words(draw, 9))} and that{end}" for _ in range(lines))
        return "\n".join(sentences)

    faults = [
        lambda: prose(8), lambda: prose(2), lambda: prose(8, ""), lambda: prose(8, "..."),
        lambda: "\n".join([prose(1)] * 9), lambda: f"{prose(8)}\nMenu\nIt is so.[3]",
        lambda: f"{prose(8)}\nLorem ipsum dolor sit amet.", lambda: prose(8).replace("and", "# #"),
        lambda: f"{prose(8)}\nTurn on JavaScript to go on.", lambda: "Buy it now.\n" * 30,
    ]  # fmt: skip
    return [fault() for fault in faults * 3]


def kept_by_datatrove(texts, *names, **options):
    from datatrove.data import Document
    from datatrove.pipeline import filters

    documents = (Document(text, str(n)) for n, text in enumerate(texts))
    for name in names:
        documents = getattr(filters, PUBLISHED_FILTERS[name])(**options)(documents)
    return [one.text for one in documents]


@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in PUBLISHED_FILTERS), ("gopher_quality", {"min_doc_words": 10})],
)
def test_a_published_filter_keeps_what_datatrove_keeps_offline(
    tmp_path, monkeypatch, name, options
):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it needs a network"))
    texts = web_pages()
    kept, _ = clean(tmp_path, texts, {"kind": name, "options": options})
    assert kept == kept_by_datatrove(texts, name, **options)
    assert 0 < len(kept) < len(texts)
    assert (not set(kept) <= set(texts)) == (name == "c4")


def test_published_filters_in_a_row_keep_what_datatrove_keeps(tmp_path):
    texts, names = web_pages(), ("c4", "gopher_repetition", "fineweb", "gopher_quality")
    kept, stages = clean(tmp_path, texts, *names)
    assert kept == kept_by_datatrove(texts, *names)
    assert [one["documents"] for one in stages] == [
        len(kept_by_datatrove(texts, *names[:count])) for count in range(5)
    ]


@pytest.fixture(scope="module")
def splitters():
    from datatrove.utils.word_tokenizers import load_word_tokenizer

    from makelm.data.corpus.english import CachingEnglish

    return CachingEnglish(), load_word_tokenizer("eng")


FRAGMENTS = [
    *" \n\t\u00a0.,!?'\"()-/:$%…", " ", " ", "a", "it", "It", "do", "n't", "'s", "U.S", "e.g", "10",
    "km", "a.m", ":)", "cannot", "http://a.b/c", "é", "ORTH",
]  # fmt: skip


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join))
@settings(max_examples=500, deadline=None)
def test_text_is_split_as_by_datatrove_whatever_came_before(splitters, text):
    ours, theirs = splitters
    assert ours.word_tokenize(text) == theirs.word_tokenize(text)
    assert ours.span_tokenize(text) == theirs.span_tokenize(text)


def test_a_name_of_spacys_own_is_a_word_every_time(splitters):
    """datatrove loses it from its second occurrence on, so its verdicts depend on the jobs."""
    for _ in range(2):
        assert splitters[0].word_tokenize("set IS_ALPHA here") == ["set", "IS_ALPHA", "here"]


def test_the_splitter_forgets_words_to_bound_its_memory(splitters, monkeypatch):
    monkeypatch.setattr("makelm.data.corpus.english._MAX_KNOWN_CHARACTERS", 5000)
    draw, sizes = random.Random(0), []
    for _ in range(6):
        new = words(draw, 500)
        assert splitters[0].word_tokenize(" ".join(new)) == new
        sizes.append(len(splitters[0].tokenizer.vocab))
    assert max(sizes[3:]) <= max(sizes[:3])


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED_FILTERS)
def test_a_published_filter_keeps_what_datatrove_keeps_of_wikipedia(shared, tmp_path, name):
    texts = documents_of(shared / "data/corpora/wikipedia/wiki_00.jsonl")
    assert clean(tmp_path, texts, name)[0] == kept_by_datatrove(texts, name)


def test_filters_keep_drop_and_rewrite_in_order(tmp_path, own):
    texts = ["a  b\u2028é\r\n", "ham and eggs", "one", "", "filler filler", "a b c d e", "no spam"]
    length = {"kind": "length", "options": {"min_words": 2, "max_words": 4}}
    tidy = {"kind": f"{own}:tidy", "options": {"banned": "ham"}}
    kept, stages = clean(tmp_path, texts, length, tidy)
    assert kept == ["a b\u2028é\r\n", "no spam"]
    assert [(one["name"], one["documents"], one["dropped"]) for one in stages] == [
        ("read", 6, {"empty": 1}),
        ("length", 4, {"too_few_words": 1, "too_many_words": 1}),
        ("tidy", 2, {"dropped": 1, "empty": 1}),
    ]
    assert (stages[-1]["rewritten"], stages[-1]["bytes"]) == (1, len("".join(kept).encode()))


@pytest.mark.parametrize("before", [[], [{"kind": "length", "options": {"max_words": 2}}] * 2])
def test_a_filter_that_raises_is_reported_with_the_place_of_the_document(tmp_path, own, before):
    texts = ["" if n % 7 == 0 else f"document {n} of many" for n in range(1, 500)] + ["a boom"]
    with pytest.raises(UserError) as raised:
        clean(tmp_path, texts, *before, f"{own}:tidy")
    assert "corpus.jsonl, document 500, which starts 'a boom'" in str(raised.value)
    assert f"the filter 'tidy' failed: {own}:4: KeyError" in str(raised.value)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("OWN:tidy", {"banned": "a"}, "'tidy' drops every document .*2 dropped"),
        ("OWN:tidy", {"baned": "a"}, "'tidy' can't be called with .*baned"),
        ("OWN:forgetful", {}, "document 1.*it returned None. Return True"),
        ("c4", {"min_sentences": 1}, "Did you mean 'min_num_sentences'"),
        ("gopher_quality", {}, "'gopher_quality' drops every document .*2 gopher_short_doc"),
    ],
)
def test_a_faulty_filter_is_refused_by_name(tmp_path, own, kind, options, message):
    faulty = {"kind": kind.replace("OWN", str(own)), "options": options}
    with pytest.raises(UserError, match=message):
        clean(tmp_path, ["a cat", "a dog"], faulty, {"kind": "length", "options": {"min_words": 1}})


def test_filtering_goes_on_where_a_job_stopped_and_gives_the_same_bytes(tmp_path):
    draw = random.Random(0)
    texts = [" ".join(words(draw, draw.randint(1, 20))) for _ in range(600)]
    paths = {"corpus": write_jsonl(tmp_path / "corpus.jsonl", texts)}
    settings = filter_settings(Filter(kind="length", options={"min_words": 8}))
    alone = attempt_context(tmp_path / "alone", settings, paths)
    expected = filtering.merge_filtered(alone)
    assert expected["stages"][1]["examples"] == {
        "too_few_words": [text for text in texts if len(text.split()) < 8][:3]
    }
    shared = attempt_context(tmp_path / "shared", settings, paths)
    last = replace(shared, part=2, num_parts=3)
    assert filtering.filter_pieces(last)["pieces"] > 1
    assert filtering.filter_pieces(last)["pieces"] == 0
    filtering.filter_pieces(replace(shared, part=0, num_parts=2))
    assert filtering.merge_filtered(shared) == expected
    assert folder_bytes(shared.folder) == folder_bytes(alone.folder)


def test_filters_in_a_row_give_the_same_bytes_for_any_number_of_jobs(tmp_path, own):
    texts = web_pages() * 3
    filters = ("gopher_repetition", "c4", {"kind": f"{own}:tidy", "options": {"banned": "zz"}})
    alone, shared = (clean(tmp_path / str(n), texts, *filters, workers=n) for n in (1, 3))
    assert alone == shared
    one, three = (folder_bytes(tmp_path / name / "cleaned") for name in "13")
    assert one == three
    assert len(one) > 3


def test_a_job_with_another_datatrove_than_the_planned_one_stops(tmp_path):
    settings = filter_settings(Filter(kind="c4")) | {"packages": {"datatrove": "0.1"}}
    paths = {"corpus": write_jsonl(tmp_path / "corpus.jsonl", ["text"])}
    with pytest.raises(UserError, match=r"planned with datatrove 0\.1, and this job has"):
        filtering.merge_filtered(attempt_context(tmp_path, settings, paths))


@pytest.mark.parametrize("shared_ngrams", [60, 74, 80])
def test_minhash_finds_planted_copies_as_often_as_its_formula_says(
    tmp_path, monkeypatch, shared_ngrams
):
    monkeypatch.setattr(reader, "_MIN_PIECE_BYTES", 1 << 18)
    draw, count, ngrams = random.Random(shared_ngrams), 800, 90
    originals = [words(draw, ngrams + 4) for _ in range(count)]
    copies = [one[: shared_ngrams + 4] + words(draw, ngrams - shared_ngrams) for one in originals]
    texts = [" ".join(one) for one in originals + copies]
    kept, _ = clean(tmp_path, texts, minhash=True)
    assert kept[:count] == texts[:count]
    similarity = shared_ngrams / (2 * ngrams - shared_ngrams)
    chance = 1 - (1 - similarity**8) ** 14
    margin = 4 * (chance * (1 - chance) / count) ** 0.5
    assert (len(texts) - len(kept)) / count == pytest.approx(chance, abs=margin)


@given(st.text() | st.text("aA1٣.,- \n\u00a0—éİΣ≠\u0301\u0323"))
@settings(max_examples=500, deadline=None)
def test_minhash_normalises_as_datatrove_does(text):
    from datatrove.utils.text import simplify_text

    assert minhash.Signer().words(text) == simplify_text(text).split()


def test_minhash_overlooks_case_marks_and_numbers_and_spares_short_documents(tmp_path):
    page = "In 1984, the café—on Main\u00a0St.—sold 3.5 CRÊPES \u0301 a day"
    copy = "in 2001 the cafe on main st sold 7 crepes a day!"
    kept, _ = clean(tmp_path, ["12", page, "13", copy, "12", "?"], minhash=True)
    assert kept == ["12", page, "13", "?"]


def test_minhash_gives_the_same_bytes_for_any_jobs_and_ranges(tmp_path, monkeypatch):
    draw = random.Random(0)
    pages = [" ".join(words(draw, 30)) for _ in range(100)]
    texts = draw.choices(pages, k=300)
    kept, stages = clean(tmp_path / "one", texts, minhash=True)
    assert kept == list(dict.fromkeys(texts))
    monkeypatch.setattr(minhash, "_DOCUMENTS_PER_RANGE", 70)
    assert clean(tmp_path / "two", texts, minhash=True, workers=2) == (kept, stages)
    one, two = (folder_bytes(tmp_path / name / "cleaned/minhash") for name in ("one", "two"))
    assert one == two
    assert len(one) > 1


def test_clusters_are_the_connected_components():
    from scipy.sparse import coo_array, csgraph

    pairs = np.random.default_rng(0).integers(1000, size=(2, 600))
    graph = coo_array((np.ones(600), tuple(pairs)), shape=(1000, 1000))
    _, firsts = np.unique(csgraph.connected_components(graph, False)[1], return_index=True)
    found = minhash.firsts_of_clusters(1000, np.split(pairs, 4, axis=1))
    assert np.flatnonzero(found).tolist() == sorted(firsts.tolist())


def test_joining_clusters_takes_five_bytes_a_document():
    count = 5_000_000
    batches = np.random.default_rng(0).integers(count, size=(20, 2, 1000))
    tracemalloc.start()
    try:
        minhash.firsts_of_clusters(count, batches)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5.1 * count


def test_tokenize_takes_filters_and_minhash(tmp_path, own, capsys):
    lines = ["spam", "a  b c d e f", "one", "A b c d e f!", "g h", "beyond the limit"]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    tokenizer = trained_tokenizer(tmp_path / "tokenizer", "bpe")
    flags = ["--documents", "lines", "--max-documents", 5, "--minhash", "--append-eod"]
    flags += ["--filter", f"{own}:tidy", "--filter", "{kind: length, options: {min_words: 2}}"]
    flags += ["--tokenizer", tokenizer, "--output", tmp_path / "out/a"]
    assert not main(["tokenize", str(tmp_path / "a.txt"), *map(str, flags)])
    stages = json.loads(capsys.readouterr().out)["cleaning"]
    assert [one["documents"] for one in stages] == [5, 4, 3, 2]
    tokens = MegatronReader(tmp_path / "out/a").tokens.tolist()
    text = load_tokenizer(tokenizer).backend.decode(tokens, skip_special_tokens=False)
    assert text == "a b c d e f</s>g h</s>"
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.bin", "a.idx"]
