import hashlib
import json
import subprocess
import sys

import pytest
from support.corpora import sample_texts, trained_tokenizer, write_jsonl
from support.step_contexts import folder_bytes

from makelm.data.download.hub_model import locate_tokenizer
from makelm.data.megatron import MegatronReader
from makelm.data.tokenizers.loading import load_tokenizer
from makelm.errors import UserError


def tokenize(*words):
    command = [sys.executable, "-m", "makelm", "tokenize", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return trained_tokenizer(tmp_path_factory.mktemp("tokenizer"), "bpe")


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "openai-community/gpt2"])
def test_wikipedia_gives_the_reference_tokens(shared, tmp_path, name):
    try:
        folder = locate_tokenizer(name)
    except UserError as error:
        pytest.skip(str(error))
    expected = json.loads((shared / "expected/tokens.json").read_text())
    corpus = shared / "data/corpora/wikipedia"
    run = tokenize(corpus, "--tokenizer", folder, "--output", tmp_path / "wiki", "--workers", 2)
    assert json.loads(run.stdout)["tokens"] == expected[name]["tokens"]
    assert MegatronReader(tmp_path / "wiki").num_documents == expected["documents"]
    digest = hashlib.sha256((tmp_path / "wiki.bin").read_bytes()).hexdigest()
    assert digest == expected[name]["sha256"]


def test_paths_are_read_in_the_order_given_with_the_settings(tmp_path, tokenizer):
    (tmp_path / "b.txt").write_text("one\ntwo\none\n")
    paths = [tmp_path / "b.txt", write_jsonl(tmp_path / "a.jsonl", ["three"])]
    flags = ["--documents", "lines", "--deduplicate", "--append-eod"]
    run = tokenize(*paths, "--tokenizer", tokenizer, "--output", tmp_path / "new/a", *flags)
    assert json.loads(run.stdout)["dropped"]["duplicate"] == 1
    tokens = MegatronReader(tmp_path / "new/a").tokens.tolist()
    text = load_tokenizer(tokenizer).backend.decode(tokens, skip_special_tokens=False)
    assert text == "one</s>two</s>three</s>"


def test_a_fault_in_a_worker_is_reported_and_leaves_nothing(tmp_path, tokenizer):
    corpus = write_jsonl(tmp_path / "a.jsonl", sample_texts(100) * 120)
    corpus.write_text(corpus.read_text() + "{broken\n")
    run = tokenize(corpus, "--tokenizer", tokenizer, "--output", tmp_path / "o/a", "--workers", 2)
    assert run.returncode == 2
    assert "a.jsonl, line 12001" in run.stderr and "Traceback" not in run.stderr
    assert folder_bytes(tmp_path / "o") == {}
