"""Builds a `transformers` config of any model type from a study's `model` settings."""

import re
from typing import Any

import transformers

from makelm.data.tokenizer_files import TokenizerFiles
from makelm.errors import UserError, suggest
from makelm.study.architecture import Architecture
from makelm.study.checks import position_offset
from makelm.study.flops import GATED_TYPES, Shape

# What each of our settings is called by the model types; every name that a type has is set.
_NAMES = {
    "layers": ("num_hidden_layers", "decoder_layers"),
    "hidden_size": ("hidden_size",),
    "heads": ("num_attention_heads", "num_key_value_heads", "decoder_attention_heads"),
    "kv_heads": ("num_key_value_heads",),
    "intermediate_size": (
        "intermediate_size", "hidden_dim", "n_inner", "ffn_dim", "encoder_ffn_dim",
        "decoder_ffn_dim",
    ),
    "init_std": ("initializer_range", "init_std"),
}  # fmt: skip


def new_config(
    architecture: Architecture,
    model_type: str,
    tokenizer: TokenizerFiles,
    positions: int,
    *,
    vocab_multiple: int = 8,
) -> Any:
    """The vocabulary is padded to `vocab_multiple`, which tensor cores need."""
    defaults = transformers.AutoConfig.for_model(model_type)
    fields: dict[str, Any] = {}
    for setting, names in _NAMES.items():
        if (value := getattr(architecture, setting, None)) is not None:
            known = [name for name in names if hasattr(defaults, name)]
            if not known:
                cure = "Use another type, or its own names under 'model.config'."
                raise UserError(f"model type '{model_type}' has no '{setting}'. {cure}")
            fields |= dict.fromkeys(known, value)
    if position_offset(model_type):
        positions += max(0, (tokenizer.pad_id or 0) - 1)
    special = {
        "pad_token_id": tokenizer.pad_id,
        "bos_token_id": tokenizer.cls_id if tokenizer.bos_id is None else tokenizer.bos_id,
        "eos_token_id": tokenizer.sep_id if tokenizer.eos_id is None else tokenizer.eos_id,
        "cls_token_id": tokenizer.cls_id,
        "sep_token_id": tokenizer.sep_id,
        "mask_token_id": tokenizer.mask_id,
        "max_position_embeddings": positions,
    }
    fields |= {name: value for name, value in special.items() if hasattr(defaults, name)}
    fields["vocab_size"] = -(-tokenizer.vocab_size // vocab_multiple) * vocab_multiple
    _require_fields(defaults, architecture.config or {})
    fields |= architecture.config or {}
    renamed = {defaults.attribute_map.get(name, name): value for name, value in fields.items()}
    config = transformers.AutoConfig.for_model(model_type, **renamed)
    set_dropout(config, architecture.dropout)
    return config


def shape_of(config: Any) -> Shape:
    """The shape of a BERT, a GPT-2 or a Llama-style model, for counting its FLOPs."""
    width, heads = config.hidden_size, config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or width // heads
    inner = config.n_inner if config.model_type == "gpt2" else config.intermediate_size
    return Shape(
        config.num_hidden_layers, width, inner or 4 * width, config.vocab_size,
        config.model_type in GATED_TYPES, heads * head_width,
        getattr(config, "num_key_value_heads", heads) * head_width,
    )  # fmt: skip


def set_dropout(config: Any, rate: float | None) -> None:
    for name, value in config.to_dict().items():
        is_rate = isinstance(value, int | float) and not isinstance(value, bool)
        if rate is not None and is_rate and re.search("dropout|pdrop", name):
            setattr(config, name, rate)


def set_fields(config: Any, fields: dict[str, Any]) -> None:
    _require_fields(config, fields)
    config.update(fields)


def _require_fields(config: Any, fields: dict[str, Any]) -> None:
    for name in fields:
        if not hasattr(config, name):
            cure = suggest(name, config.to_dict())
            raise UserError(f"model.config: '{config.model_type}' has no field '{name}'. {cure}")
