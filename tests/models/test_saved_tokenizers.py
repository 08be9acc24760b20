from unittest import mock

import pytest
from support.gpt import tiny_gpt
from support.step_contexts import folder_bytes
from support.studies import Project, tiny_glue
from transformers import AutoTokenizer, BertTokenizer

from makelm.planning.model_checks import usable_positions

CONTINUED = {"model": {"checkpoint": "gpt"}, "tokenizer": None}


def tokens(folder, *texts):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.convert_ids_to_tokens(tokenizer(*texts).input_ids)


def test_a_gpt_of_an_earlier_release_scores_alike_and_gets_a_tokenizer_beside_it(tmp_path):
    study = {"pretrain": {"gpt": tiny_gpt()}, "finetune": {"tuned": tiny_glue(models=["gpt"])}}
    old, new = Project(tmp_path / "old", **study), Project(tmp_path / "new", **study)
    with mock.patch("makelm.models.folders.open_prompts"):
        old.run()
    new.run()
    assert tokens(old.model("gpt"), "a") == tokens(new.model("tuned"), "a") == ["<s>", "a", "</s>"]
    weights = [folder_bytes(one.model("tuned"))["model.safetensors"] for one in (old, new)]
    assert weights[0] == weights[1]
    results = old.workdir / "results"
    assert tokens(results / "tokenizers/gpt", "a") == tokens(new.model("gpt"), "a") == ["<s>", "a"]
    assert "models/gpt puts the end token" in (results / "summary.txt").read_text()
    assert not (new.workdir / "results" / "tokenizers").exists()


def test_berts_own_tokenizer_leaves_a_prompt_open_too_also_after_continuing(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat"]
    BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(tmp_path / "bert")
    entries = {"gpt": tiny_gpt(tokenizer="./bert"), "more": tiny_gpt() | CONTINUED}
    project = Project(tmp_path, pretrain=entries, finetune={"tuned": tiny_glue(models=["more"])})
    project.run()
    for name in entries:
        assert tokens(project.model(name), "The cat") == ["the", "cat"]
    assert tokens(project.model("tuned"), "cat") == ["[CLS]", "cat", "[SEP]"]
    assert tokens(project.model("tuned"), "the", "cat") == ["[CLS]", "the", "[SEP]", "cat", "[SEP]"]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "longformer", "max_position_embeddings": 4098, "pad_token_id": 1}, 4096),
        ({"model_type": "roberta", "max_position_embeddings": 518, "pad_token_id": 5}, 512),
        ({"model_type": "bert", "max_position_embeddings": 512, "pad_token_id": 5}, 512),
        ({"model_type": "xlnet", "max_position_embeddings": -1}, None),
    ],
)
def test_usable_positions(config, expected):
    assert usable_positions(config) == expected
