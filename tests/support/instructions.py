"""Tiny random models and entries for `benchmark: ni` and `sft`."""

import functools
import json

from support.studies import ROOT

NI_SAMPLES = ROOT / "samples" / "ni"
SFT_SAMPLES = ROOT / "samples" / "sft"
DATASETS = {"ni": {"path": str(NI_SAMPLES)}, "rows": {"path": str(SFT_SAMPLES)}}
"""For the study's `datasets`."""
VOCAB_SIZE = 448
PAD, END = 0, 1

_T5 = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 4}
_SHAPES = {
    "t5": ("t5", _T5),
    # As flan-t5 and Tk-Instruct's base: gated, with an output layer of its own.
    "t5-v1.1": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "gpt2": ("gpt2", {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 256}),
    "llama": ("llama", {
        "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2,
        "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256,
    }),
    "bart": ("bart", {
        "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2,
        "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32,
        "max_position_embeddings": 256, "forced_eos_token_id": None,
    }),
    "bloom": ("bloom", {"hidden_size": 16, "n_layer": 1, "n_head": 2}),
}  # fmt: skip


@functools.cache
def _trained_tokenizer():
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    # Only the default split, so that a new sample task changes no golden value.
    listings = (NI_SAMPLES / "splits" / "default").glob("*.txt")
    tasks = sorted(name for path in listings for name in path.read_text().split())
    texts = [(NI_SAMPLES / "tasks" / f"{name}.json").read_text() for name in tasks]
    texts += [
        "Definition: Positive Example - Input: Output: Now complete the following example"
    ] * 99
    tokenizer.train_from_iterator(
        texts, VOCAB_SIZE, special_tokens=["<pad>", "</s>"], show_progress=False
    )
    return tokenizer.to_str()


def tiny_tokenizer(*, ends_texts=False):
    from tokenizers import Tokenizer, processors
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer.from_str(_trained_tokenizer())
    if ends_texts:
        backend.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", END)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")


def tiny_model(folder, kind="t5", **changes):
    """Save a random model of this kind with its tokenizer, and return the folder as text."""
    import torch
    import transformers

    from makelm.models.folders import save_model

    model_type, shape = _SHAPES[kind]
    has_encoder = model_type in ("t5", "bart")
    ids = {"pad_token_id": PAD, "eos_token_id": END, "bos_token_id": None}
    ids |= {"decoder_start_token_id": PAD} if has_encoder else {}
    fields = {"vocab_size": VOCAB_SIZE} | ids | shape | changes
    config = transformers.AutoConfig.for_model(model_type, **fields)
    torch.manual_seed(0)
    auto = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    if kind == "t5-v1.1":
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    tiny_tokenizer(ends_texts=has_encoder).save_pretrained(folder)
    save_model(model, model.state_dict(), folder, folder)
    return str(folder)


def scored_ni(**changes):
    """An `evaluate` entry."""
    return {
        "benchmark": "ni",
        "dataset": "ni",
        "max_source_length": 96,
        "max_target_length": 8,
        "max_eval_instances_per_task": 2,
        **changes,
    }


def tiny_ni(**changes):
    return scored_ni(**{"batch_size": 4, "steps": 3, "learning_rate": 1e-2, **changes})


def scored_sft(**changes):
    """An `evaluate` entry."""
    return {
        "benchmark": "sft",
        "dataset": "rows",
        "max_length": 48,
        "max_new_tokens": 6,
        "max_eval_examples": 4,
        **changes,
    }


def tiny_sft(**changes):
    return scored_sft(**{"batch_size": 4, "steps": 3, "learning_rate": 1e-2, **changes})


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def results_of(project, kind):
    """The results of the project's stored steps of one kind, by their names."""
    found = project.manifests().values()
    return {one["name"]: one["result"] for one in found if one["kind"] == kind}
