import json
import shutil

import pytest
import sentencepiece
from support.corpora import sample_texts, trained_tokenizer
from support.step_contexts import folder_bytes

from makelm.data.corpus.tokenizer_training import _evenly
from makelm.data.download.hub_model import locate_tokenizer
from makelm.data.tokenizers.loading import load_hf_tokenizer, load_tokenizer
from makelm.data.tokenizers.plain import ROLES, load_plain_tokenizer
from makelm.errors import UserError

TEXT = "The Caf\u00e9\t's  river [MASK] <mask> <|endoftext|> \u6f22\u5b57 1984\n"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    kinds = ("wordpiece", "bpe")
    return {kind: trained_tokenizer(tmp_path_factory.mktemp(kind), kind) for kind in kinds}


def write_json(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def auto_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def assert_same(files, reference):
    expected = reference(TEXT, TEXT, return_token_type_ids=True)
    encoding = files.backend.encode(TEXT, TEXT)
    assert (encoding.ids, encoding.type_ids) == (expected.input_ids, expected.token_type_ids)
    assert files.vocab_size == len(reference)
    assert files.special_ids == set(reference.all_special_ids)
    for role in ROLES:
        assert getattr(files, f"{role}_id") == getattr(reference, f"{role}_token_id")


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_training_gives_the_same_files_every_time(tmp_path, trained, kind):
    for run in "abc":
        assert folder_bytes(trained_tokenizer(tmp_path / run, kind)) == folder_bytes(trained[kind])


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
@pytest.mark.parametrize("model_type", [None, "bert", "gpt2", "llama", "roberta", "t5"])
def test_transformers_loads_a_trained_tokenizer_beside_a_model(tmp_path, trained, kind, model_type):
    folder = shutil.copytree(trained[kind], tmp_path / "model")
    if model_type:
        write_json(folder, config={"model_type": model_type})
    assert_same(load_tokenizer(trained[kind]), auto_tokenizer(folder))


def test_a_trained_tokenizer_keeps_its_ids_beside_qwen(tmp_path, trained):
    folder = shutil.copytree(trained["bpe"], tmp_path / "model")
    write_json(folder, config={"model_type": "qwen2"})
    assert_same(load_tokenizer(folder), auto_tokenizer(trained["bpe"]))


def test_trained_tokenizers_have_the_special_tokens_of_their_models(trained):
    bert, bpe = load_tokenizer(trained["wordpiece"]), load_tokenizer(trained["bpe"])
    assert (bert.pad_id, bert.special_ids) == (0, {0, 1, 2, 3, 4})
    pair = bert.backend.encode("The", "river")
    assert pair.tokens == ["[CLS]", "the", "[SEP]", "river", "[SEP]"]
    assert pair.type_ids == [0, 0, 0, 1, 1]
    assert (bpe.pad_id, bpe.bos_id, bpe.end_of_document_id, bpe.mask_id) == (0, 1, 2, 3)
    assert bpe.backend.decode(bpe.backend.encode("\U0001f600 New\n").ids) == "\U0001f600 New\n"


def test_the_vocabulary_size_is_a_ceiling(tmp_path):
    texts = [*sample_texts(50), "".join(map(chr, range(0x4E00, 0x5000)))]
    folder = trained_tokenizer(tmp_path, "wordpiece", texts, vocab_size=64)
    assert load_tokenizer(folder).vocab_size == 64
    with pytest.raises(ValueError, match="Use 260 or more"):
        trained_tokenizer(tmp_path, "bpe", vocab_size=259)


def test_the_sample_is_spread_over_the_whole_corpus():
    sample = [int(text) for text in _evenly((f"{n:03d}" for n in range(1000)), 300, 3000)]
    assert sample == list(range(0, 1000, 10))


@pytest.mark.parametrize("settings", [{}, {"do_lower_case": False}, {"strip_accents": False}])
@pytest.mark.parametrize("with_json", [False, True])
def test_bert_folders_load_as_in_transformers(tmp_path, trained, settings, with_json):
    load_tokenizer(trained["wordpiece"]).backend.model.save(str(tmp_path))
    if with_json:
        shutil.copy(trained["wordpiece"] / "tokenizer.json", tmp_path)
    write_json(tmp_path, config={"model_type": "bert"}, tokenizer_config=settings)
    assert load_plain_tokenizer(tmp_path)
    assert_same(load_tokenizer(tmp_path), auto_tokenizer(tmp_path))


def test_added_tokens_are_counted(tmp_path, trained):
    reference = auto_tokenizer(trained["wordpiece"])
    reference.add_tokens(["iver"])
    reference.save_pretrained(tmp_path)
    assert_same(load_tokenizer(tmp_path), reference)


def test_bare_vocab_and_merges_load_as_gpt2(tmp_path, trained):
    load_tokenizer(trained["bpe"]).backend.model.save(str(tmp_path))
    vocab = json.loads((tmp_path / "vocab.json").read_bytes())
    write_json(tmp_path, vocab={**vocab, "<|endoftext|>": len(vocab)})
    assert load_plain_tokenizer(tmp_path)
    assert load_tokenizer(tmp_path).end_of_document_id == len(vocab)
    assert_same(load_tokenizer(tmp_path), load_hf_tokenizer(tmp_path))


def test_a_bare_tokenizer_json_gets_the_usual_roles(tmp_path, trained):
    shutil.copy(trained["wordpiece"] / "tokenizer.json", tmp_path)
    assert_same(load_tokenizer(tmp_path), auto_tokenizer(trained["wordpiece"]))


def test_a_sentencepiece_file_loads(tmp_path):
    with (tmp_path / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample_texts(100)),
            model_writer=file,
            **{"vocab_size": 70, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
            minloglevel=2,
        )
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "spiece.model"))
    assert load_tokenizer(tmp_path).backend.encode("old mills").ids == [
        *expected.encode("old mills"),
        1,
    ]


@pytest.mark.parametrize("load", [load_tokenizer, load_hf_tokenizer])
def test_missing_and_damaged_files_are_refused(tmp_path, load):
    write_json(tmp_path, config={"model_type": "t5"})
    with pytest.raises(UserError, match="holds no tokenizer"):
        load(tmp_path)
    (tmp_path / "vocab.txt").write_text("of\nanother\nkind\n")
    with pytest.raises(UserError, match="finds no vocabulary"):
        load(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"version": "1.0", "trunc')
    with pytest.raises(UserError, match="can't be loaded"):
        load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "google-bert/bert-base-cased",
        "google/bert_uncased_L-2_H-128_A-2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "openai-community/gpt2",
        "google-t5/t5-small",
    ],
)
def test_released_tokenizers_load_as_in_transformers(name):
    folder = locate_tokenizer(name)
    assert_same(load_tokenizer(folder), auto_tokenizer(folder))
