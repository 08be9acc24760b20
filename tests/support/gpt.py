"""Tiny causal-LM entries for `support.studies.Project`."""

from makelm.data.tokenizers.loading import TokenizerFiles


def tiny_gpt(model=None, **changes):
    """`model` adds to the tiny shape, as in `{"type": "llama"}`."""
    shape = {"layers": 2, "hidden_size": 16, "heads": 2, "max_positions": 128}
    return {
        "objective": "clm",
        "corpus": "text",
        "tokenizer": {"train": "bpe", "vocab_size": 320},
        "model": shape | (model or {}),
        "sequence_length": 32,
        "batch_size": 8,
        "steps": 6,
        "max_eval_examples": 8,
        **changes,
    }


def tiny_lm(**changes):
    return {"benchmark": "lm", "dataset": "text", "models": ["gpt"], "max_examples": 8, **changes}


def tokenizer_of_size(size):
    """Enough of a tokenizer to build a model for. As in GPT-2, the last id is the only marker."""
    last = size - 1
    return TokenizerFiles(None, size, None, None, None, None, last, last, last, frozenset([last]))
