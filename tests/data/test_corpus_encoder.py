import random
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.corpora import WORDS, trained_tokenizer
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from makelm.data.corpus import encoding as encoder_module
from makelm.data.corpus import encoding as word_cache
from makelm.data.corpus.encoding import Encoder, tokenizes_word_by_word
from makelm.data.download.hub_model import locate_tokenizer
from makelm.data.tokenizers.loading import load_tokenizer
from makelm.errors import UserError

FRAGMENTS = [
    *WORDS,
    *" \t\n\r\x00\x1c\x85\u00a0\u2003\u2028\u3000\u200b\u0301\u0338\u03a3\u0130'.,-<>[]|_0",
    *("  ", " ", " ", "\n\n", "'s", "'LL", "[MASK]", "<mask>", "</s>", "<|endoftext|>", "x" * 101),
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=30).map("".join)
VARIANTS = {
    "wordpiece": ("wordpiece", {}),
    "cased": ("wordpiece", {"lowercase": False}),
    "bpe": ("bpe", {}),
    "lower bpe": ("bpe", {"lowercase": True}),
    "nfc": ("bpe", {}),
    "digits": ("bpe", {}),
    "stripping token": ("bpe", {}),
    "word as token": ("bpe", {}),
}


def assert_exact(encoder, backend, texts):
    expected = [row.ids for row in backend.encode_batch(texts, add_special_tokens=False)]
    tokens, lengths = encoder.encode(texts)
    assert [row.tolist() for row in np.split(tokens, np.cumsum(lengths))[:-1]] == expected


def random_texts(count, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices(FRAGMENTS, k=draw.randint(0, 40))) for _ in range(count)]


@pytest.fixture(scope="module", params=VARIANTS)
def files(request, tmp_path_factory):
    """Trained on the hard cases, so that a wrong cut has merges to break."""
    kind, options = VARIANTS[request.param]
    folder = tmp_path_factory.mktemp("tokenizer")
    texts = random_texts(400, seed=1)
    files = load_tokenizer(trained_tokenizer(folder, kind, texts, vocab_size=2000, **options))
    backend = files.backend
    if request.param == "nfc":
        backend.normalizer = normalizers.NFC()
    elif request.param == "digits":
        steps = [pre_tokenizers.Digits(individual_digits=True), backend.pre_tokenizer]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    elif request.param == "stripping token":
        backend.add_special_tokens([AddedToken("<|endoftext|>", lstrip=True)])
    elif request.param == "word as token":
        backend.add_tokens(["iver", "s."])
    assert tokenizes_word_by_word(backend)
    return files


def test_the_word_cache_gives_the_ids_of_tokenizers(files, monkeypatch):
    monkeypatch.setattr(encoder_module, "_PASSAGE_CHARACTERS", 7)
    monkeypatch.setattr(word_cache, "_MAX_WORDS", 300)
    encoder = Encoder(files, 100)
    assert_exact(encoder, files.backend, random_texts(500))

    @settings(deadline=None, derandomize=True, max_examples=40)
    @given(st.lists(TEXTS, max_size=3))
    def holds(texts):
        assert_exact(encoder, files.backend, texts)

    holds()


def test_other_tokenizers_get_whole_texts_within_the_memory(tmp_path):
    backend = Tokenizer(models.WordLevel({"?": 0, "two words": 1}, unk_token="?"))
    files = replace(load_tokenizer(trained_tokenizer(tmp_path, "bpe")), backend=backend)
    assert_exact(Encoder(files, 1), backend, ["two words", "", "two"])
    with pytest.raises(UserError, match="Raise 'memory'"):
        Encoder(files, 1).encode(["two words " * 1000])


def test_one_enormous_line_needs_little_memory(tmp_path):
    files = load_tokenizer(trained_tokenizer(tmp_path, "bpe"))
    assert_exact(Encoder(files, 8), files.backend, [" ".join(WORDS * 1000)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google-bert/bert-base-uncased", "openai-community/gpt2", "FacebookAI/roberta-base"]
)
def test_released_tokenizers_are_matched_on_every_character(name):
    files = load_tokenizer(locate_tokenizer(name))
    assert tokenizes_word_by_word(files.backend)
    encoder = Encoder(files, 1000)
    assert_exact(encoder, files.backend, random_texts(5000))
    codes = [*range(0xD800), *range(0xE000, 0x20000), *range(0x20000, sys.maxunicode, 251)]
    texts = ["a{0}  b.{0}\n\n{0}'s".format(chr(code)) for code in codes]
    assert_exact(encoder, files.backend, texts)
