"""Text that a tokenizer destroys is counted, and reported if there is much of it."""

import pytest
from support.studies import Project, tiny_bert
from support.vaes import tiny_vae
from tokenizers import Tokenizer, models, pre_tokenizers

from makelm.data.tokenizers.loading import load_tokenizer
from makelm.data.tokenizers.lost_text import count_lost_text
from makelm.data.tokenizers.plain import BERT_TOKENS, bert_pipeline
from makelm.errors import UserError

# The last two are what milk and potato become without their vowel marks.
HINDI = ["नमक", "आटा", "दूध", "आलू", "दध", "आल"]


def wordpiece(*words, **rules):
    return bert_pipeline({w: i for i, w in enumerate([*BERT_TOKENS.values(), *words])}, **rules)


def split_at_spaces(model):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "text", "characters", "lost"),
    [
        (wordpiece("ma"), "MA ma\n\tmá mà", 8, {"stripped": 2}),
        (wordpiece("ma", "má", strip_accents=False), "MA má", 4, {}),
        (wordpiece("दध"), "दूध दध", 5, {"stripped": 1}),
        (wordpiece("a"), "a 猫 bcd [UNK]", 10, {"unknown": 4}),
        (wordpiece("a"), "a bé", 3, {"stripped": 1, "unknown": 1}),
        (split_at_spaces(models.Unigram([("<unk>", 0), ("a", -1)], 0)), "a{a}", 4, {"unknown": 2}),
        (split_at_spaces(models.Unigram([("a", -1)])), "aa", 2, {}),
        (split_at_spaces(models.BPE({"a": 0}, [])), "a{a}", 4, {"dropped": 2}),
    ],
    ids=range(8),
)
def test_each_lost_character_is_counted_once(tokenizer, text, characters, lost):
    tokenizer.add_special_tokens(["[UNK]"])
    tokenizer.enable_truncation(3)
    counts = count_lost_text(tokenizer, [text]).counts
    assert {name: n for name, n in counts.items() if n} == {"characters": characters, **lost}


def test_the_sample_covers_the_whole_text_and_a_rare_accent_is_no_news():
    tokenizer = wordpiece("cafe")
    lost = count_lost_text(tokenizer, ["cafe"] * 5000 + ["café"] * 5000)
    assert lost.counts["stripped"] / lost.characters == pytest.approx(1 / 8, abs=0.02)
    assert count_lost_text(tokenizer, ["cafe"] * 99 + ["café"]).warning("it") is None


def hindi_project(folder, entry):
    project = Project(folder, pretrain={"model": entry})
    lines = (" ".join(HINDI[(n // 6**place) % 6] for place in range(3)) for n in range(200))
    project.corpus.write_text("\n\n".join(lines))
    return project


def measured(project, kind="shards"):
    (found,) = [one for one in project.manifests().values() if one["kind"] == kind]
    assert "warnings" not in found["result"]
    return found["measurements"]


def test_a_trained_wordpiece_says_that_it_strips_vowels(tmp_path, caplog):
    project = hindi_project(tmp_path, tiny_bert(steps=1))
    project.run()
    words = project.corpus.read_text().split()
    counts = measured(project)["lost_text"]["the corpus 'text'"]
    assert counts["stripped"] == words.count("दूध") + words.count("आलू")
    (warning,) = measured(project)["warnings"]
    assert "set 'strip_accents: false'" in warning
    assert warning in caplog.text


def test_the_cure_keeps_every_word_apart(tmp_path):
    tokenizer = {"train": "wordpiece", "vocab_size": 128, "strip_accents": False}
    project = hindi_project(tmp_path, tiny_bert(steps=1, tokenizer=tokenizer))
    project.run()
    assert "warnings" not in measured(project)
    saved = load_tokenizer(project.model("model")).backend
    assert len({tuple(saved.encode(word).ids) for word in HINDI}) == len(HINDI)
    assert saved.normalizer.normalize_str("É") == "é"


def test_a_vae_names_the_half_that_loses_text(tmp_path):
    project = hindi_project(tmp_path, tiny_vae(steps=1, corpus="text"))
    project.run()
    (warning,) = measured(project, "sentence_shards")["warnings"]
    assert "the corpus 'text' for the encoder" in warning


def test_bpe_strips_nothing(tmp_path):
    entry = tiny_bert(tokenizer={"train": "bpe", "strip_accents": True})
    with pytest.raises(UserError, match="strip_accents: BPE keeps every byte"):
        hindi_project(tmp_path, entry).plan()
