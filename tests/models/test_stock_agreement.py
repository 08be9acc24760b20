"""Models of many types score as under plain transformers, and work there as they were saved."""

import pytest
import torch
from support.gpt import tiny_gpt, tiny_lm
from support.instructions import read_jsonl, scored_sft, write_jsonl
from support.studies import Project, tiny_bert, tiny_glue
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from makelm.benchmarks.glue.examples import load_examples
from makelm.data.tokenizers.loading import load_tokenizer

LENGTH = 32
BPE, WORDPIECE = ({"train": kind, "vocab_size": 320} for kind in ("bpe", "wordpiece"))
# Large weights, so that a token more or less changes every output.
SHAPE = {"layers": 1, "hidden_size": 16, "heads": 2, "max_positions": LENGTH, "init_std": 0.4}
ENCODERS = {
    "bert": {}, "roberta": {}, "xlm-roberta": {}, "distilbert": {}, "albert": {}, "electra": {},
    "deberta-v2": {}, "mpnet": {}, "modernbert": {}, "data2vec-text": {},
    "longformer": {"attention_window": 8},
}  # fmt: skip
DECODERS = {
    "gpt2": {}, "llama": {}, "mistral": {"sliding_window": 4}, "qwen2": {}, "qwen3": {},
    "gemma2": {"head_dim": 8}, "phi3": {}, "gpt_neox": {}, "opt": {"word_embed_proj_dim": 16},
    "bloom": {}, "falcon": {}, "mpt": {},
}  # fmt: skip
ROWS = [
    {"prompt": prompt, "completion": "green apples"}
    for prompt in ("the cat", "my friend watches the old farmer and", "a dog finds")
]


def marked(kinds, *quick):
    return [pytest.param(kind, marks=() if kind in quick else pytest.mark.slow) for kind in kinds]


def regression(model):
    """Its predictions are the model's own outputs, where a class would hide a difference."""
    return tiny_glue(models=[model], tasks=["stsb"], steps=1, max_eval_examples=8)


def folder_of(project, kind):
    (key,) = (key for key, one in project.manifests().items() if one["kind"] == kind)
    return next(project.workdir.glob(f"store/*/{key}"))


def tokenizer_of(project, name):
    """The model's own folder, but for the one type whose tokenizer transformers would replace."""
    is_qwen = AutoConfig.from_pretrained(project.model(name)).model_type == "qwen2"
    return str(
        project.workdir / "results" / "tokenizers" / name if is_qwen else project.model(name)
    )


def assert_tuned_model_predicts_alike(project):
    folder = project.model("tuned")
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of(project, "tuned"))
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    trial = folder_of(project, "glue_trial")
    task = project.manifests()[trial.name]["inputs"]["task"]["key"]
    pairs = load_examples(project.workdir / "store" / "preprocess" / task, "validation")
    rows = read_jsonl(trial / "examples-validation.jsonl")
    with torch.no_grad():
        stock = [
            model(
                **tokenizer(
                    pairs.first[row["index"]], pairs.second[row["index"]], truncation=True,
                    max_length=LENGTH, return_tensors="pt",
                )
            ).logits.item()
            for row in rows
        ]  # fmt: skip
    assert [row["prediction"] for row in rows] == pytest.approx(stock, abs=1e-4)
    assert max(stock) - min(stock) > 1e-2


@pytest.mark.parametrize("kind", marked(ENCODERS, "longformer", "modernbert"))
def test_an_encoder(tmp_path, kind):
    model = SHAPE | {"type": kind, "config": ENCODERS[kind]}
    tokenizer = WORDPIECE if kind in ("bert", "electra", "distilbert") else BPE
    entry = tiny_bert(model=model, tokenizer=tokenizer, steps=1, max_eval_examples=4)
    project = Project(tmp_path, pretrain={"base": entry}, finetune={"tuned": regression("base")})
    project.run()
    assert_tuned_model_predicts_alike(project)
    fill = pipeline("fill-mask", str(project.model("base")))
    text = f"The cat 1984 {fill.tokenizer.mask_token}"
    assert (
        fill.tokenizer(text).input_ids
        == load_tokenizer(project.model("base")).backend.encode(text).ids
    )
    assert len(fill(text)) == 5


@pytest.mark.parametrize("kind", marked(DECODERS, "gpt2", "qwen2", "gemma2"))
def test_a_decoder(tmp_path, kind):
    tokenizer = WORDPIECE if kind in ("gpt2", "qwen2") else BPE
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    (tmp_path / "line.txt").write_text(line := "The cat likes 1984 apples.")
    entry = tiny_gpt(SHAPE | {"type": kind, "config": DECODERS[kind]}, tokenizer=tokenizer, steps=1)
    answers = scored_sft(models=["base"], dataset=None, validation="rows.jsonl", max_length=LENGTH)
    project = Project(
        tmp_path,
        datasets={"line": {"path": "line.txt"}},
        pretrain={"base": entry},
        finetune={"tuned": regression("base")},
        evaluate={"lm": tiny_lm(models=["base"], dataset="line"), "answers": answers},
    )
    project.run()
    assert_tuned_model_predicts_alike(project)
    saved = str(project.model("base"))
    write = pipeline("text-generation", saved, tokenizer=tokenizer_of(project, "base"))
    tokenizer, end = write.tokenizer, write.model.generation_config.eos_token_id
    assert end == tokenizer.sep_token_id

    ids = torch.tensor([[end, *tokenizer.encode(line, add_special_tokens=False), end]])
    (scored,) = project.rows(entry="lm", metric="loss")
    with torch.no_grad():
        assert float(scored["value"]) == pytest.approx(
            write.model(ids, labels=ids).loss.item(), abs=1e-4
        )

    predictions = read_jsonl(folder_of(project, "sft_score") / "predictions.jsonl")
    assert any(row["prediction"] for row in predictions)
    for row in predictions:
        prompt = tokenizer(row["prompt"].strip(), return_tensors="pt")
        assert prompt.input_ids[0, -1] not in tokenizer.all_special_ids
        stock = write(
            row["prompt"].strip(),
            max_new_tokens=6,
            do_sample=False,
            return_full_text=False,
            clean_up_tokenization_spaces=False,
        )
        assert row["prediction"] == stock[0]["generated_text"].strip()
