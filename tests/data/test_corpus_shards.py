import tempfile
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpora import sample_texts, trained_tokenizer, write_jsonl
from support.step_contexts import attempt_context, folder_bytes

from makelm.config.resources import Resources
from makelm.data.corpus import merging, reader
from makelm.data.corpus.merging import flag_duplicates
from makelm.data.corpus.shards import merge_shards, tokenize_pieces
from makelm.data.megatron import MegatronReader
from makelm.data.token_stream import shard_prefixes
from makelm.data.tokenizers.loading import load_tokenizer
from makelm.errors import UserError


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return trained_tokenizer(tmp_path_factory.mktemp("tokenizer"), "wordpiece")


@pytest.fixture
def prepare(tmp_path, tokenizer):
    def prepare(texts, name="step", **settings):
        corpus = write_jsonl(tmp_path / name / "corpus" / "a.jsonl", texts).parent
        return attempt_context(
            tmp_path / name, settings, {"corpus": corpus, "tokenizer": tokenizer}
        )

    return prepare


def sequences(context, split):
    readers = map(MegatronReader, shard_prefixes(context.folder, split))
    return [reader.sequence(n).tolist() for reader in readers for n in range(reader.num_sequences)]


def test_documents_come_in_order_without_duplicates_and_are_counted(prepare, tokenizer):
    texts = [*sample_texts(50), "a literal [MASK]"]
    context = prepare(["", *texts, "\x01", *texts[:7]], deduplicate=True, append_eod=True)
    result = merge_shards(context)
    files = load_tokenizer(tokenizer)
    expected = [[*files.backend.encode(text).ids[1:-1], files.sep_id] for text in texts]
    assert sequences(context, "train") == expected
    assert result == {
        "train": {
            "documents": 51,
            "tokens": sum(map(len, expected)),
            "bytes": len("".join(texts).encode()),
        },
        "validation": {"documents": 0, "tokens": 0, "bytes": 0},
        "dropped": {"empty": 2, "too_many_words": 0, "invalid_unicode": 0, "duplicate": 7},
    }


@pytest.mark.parametrize(("piece_bytes", "parts", "memory"), [(300, 3, "4GB"), (5000, 7, "1MB")])
def test_the_output_is_the_same_for_any_pieces_jobs_and_memory(
    prepare, monkeypatch, piece_bytes, parts, memory
):
    monkeypatch.setattr(merging, "SHARD_TOKENS", 2000)
    texts = sample_texts(1200) + sample_texts(100)
    settings = {"deduplicate": True, "holdout_fraction": 0.2, "append_eod": True, "max_words": 20}
    plain = prepare(texts, "plain", **settings)
    result = merge_shards(plain)
    assert len(shard_prefixes(plain.folder, "train")) > 2
    monkeypatch.setattr(reader, "_MIN_PIECE_BYTES", piece_bytes)
    split = replace(prepare(texts, "split", **settings), resources=Resources(memory=memory))
    for part in reversed(range(parts)):
        assert tokenize_pieces(replace(split, part=part, num_parts=parts))["pieces"] > 0
    assert merge_shards(split) == result
    assert folder_bytes(split.folder) == folder_bytes(plain.folder)


def test_a_restart_with_other_jobs_does_only_the_missing_pieces(prepare, monkeypatch):
    monkeypatch.setattr(reader, "_MIN_PIECE_BYTES", 1)
    context = prepare(sample_texts(9))
    assert tokenize_pieces(replace(context, part=0, num_parts=3)) == {"pieces": 3}
    assert tokenize_pieces(replace(context, part=0, num_parts=2)) == {"pieces": 3}
    assert merge_shards(context)["train"]["documents"] == 9


def test_pieces_that_were_cut_elsewhere_are_not_reused(prepare, monkeypatch):
    context = prepare(sample_texts(9))
    tokenize_pieces(context)
    monkeypatch.setattr(reader, "_MIN_PIECE_BYTES", 1)
    assert merge_shards(context)["train"]["documents"] == 9


def test_the_held_out_share_is_as_asked_and_shares_no_text_with_training(prepare):
    context = prepare(sample_texts(1000) * 2, holdout_fraction=0.1)
    merge_shards(context)
    train, held_out = sequences(context, "train"), sequences(context, "validation")
    assert 140 < len(held_out) < 260 and len(train) + len(held_out) == 2000
    assert not set(map(tuple, train)) & set(map(tuple, held_out))


@pytest.mark.parametrize(("fraction", "held_out"), [(1e-30, 1), (0.9999999, 4)])
def test_neither_split_of_a_tiny_corpus_is_empty(prepare, fraction, held_out):
    result = merge_shards(prepare(sample_texts(5), holdout_fraction=fraction))
    assert result["validation"]["documents"] == held_out
    assert result["train"]["documents"] == 5 - held_out


def test_a_corpus_that_is_too_small_is_refused(prepare):
    with pytest.raises(UserError, match="only one distinct document"):
        merge_shards(prepare(["same", "same"], "one", holdout_fraction=0.1))
    with pytest.raises(UserError, match=r"no document \(dropped: 1 too_many_words\)"):
        merge_shards(prepare(["two words"], "none", max_words=1))


@settings(deadline=None, derandomize=True, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 9)), max_size=40), st.integers(2, 50))
def test_duplicates_are_found_with_any_amount_of_memory(tmp_path_factory, hashes, max_entries):
    documents = np.array(hashes, [("high", "u8"), ("low", "u8")])
    with tempfile.TemporaryFile() as flags:
        scratch = tmp_path_factory.getbasetemp()
        flag_duplicates(np.array_split(documents, 3), flags, scratch, max_entries)
        assert list(flags.read()) == [item in hashes[:n] for n, item in enumerate(hashes)]
