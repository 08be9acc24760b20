"""Builds a `transformers` config of any model type from a study's `model` settings."""

import copy
import math
import re
from collections.abc import Callable
from typing import Any

import torch
import transformers

from makelm.config.architecture import HEAD_WIDTH, Architecture
from makelm.data.tokenizers.loading import TokenizerFiles
from makelm.errors import UserError, suggest
from makelm.planning.architectures import architecture_of
from makelm.planning.flops import Shape
from makelm.planning.model_checks import position_offset
from makelm.spelling import excerpt, quoted

Fields = dict[str, Any]
# What each of our settings is called by the model types; every name that a type has is set.
_NAMES = {
    "layers": ("num_hidden_layers", "decoder_layers"),
    "hidden_size": ("hidden_size",),
    "heads": ("num_attention_heads", "num_key_value_heads", "decoder_attention_heads"),
    "kv_heads": ("num_key_value_heads",),
    "intermediate_size": (
        "intermediate_size", "hidden_dim", "n_inner", "ffn_dim", "encoder_ffn_dim",
        "decoder_ffn_dim", "ffn_hidden_size",
    ),
    "init_std": ("initializer_range", "init_std"),
}  # fmt: skip
_FIXED_EXPANSION = ("bloom", "mpt")
"""Their feed-forward layers are four times the width, and no field says so."""


def with_fields(make_config: Callable[[Fields], Any], fields: Fields, known: Any) -> Any:
    """`known` is a config of the same type."""
    for name in fields:
        if not hasattr(known, name):
            hint = suggest(name, known.to_dict())
            raise UserError(f"model.config: '{known.model_type}' has no field '{name}'. {hint}")
    # What fails without the fields too is no fault of theirs, and may work in the real model.
    if fields and (error := _try(make_config, fields)) and not _try(make_config, {}):
        rest = {name: {k: v for k, v in fields.items() if k != name} for name in fields}
        culprits = [name for name in fields if not _try(make_config, rest[name])] or list(fields)
        shown = " and ".join(f"{name}: {quoted(fields[name])}" for name in culprits)
        raise UserError(
            f"model.config: transformers can't build a '{known.model_type}' with {shown} "
            f"({describe(error)}). Correct the value."
        )
    return make_config(fields)


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {excerpt(' '.join(str(error).split()), 300)}"


def _try(make_config: Callable[[Fields], Any], fields: Fields) -> Exception | None:
    """Build the model without its weights, which takes no memory and draws no random numbers."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            transformers.AutoModel.from_config(copy.deepcopy(make_config(fields)))
    except Exception as error:
        return error
    return None


def new_config(
    architecture: Architecture,
    model_type: str,
    tokenizer: TokenizerFiles,
    positions: int,
    *,
    vocab_multiple: int = 8,
    config_class: Any = None,
) -> Any:
    """The vocabulary is padded to `vocab_multiple`, which tensor cores need. With a plug-in's
    `config_class`, `model_type` is the stock type that it is derived from, if any."""
    is_own = config_class is not None
    config_class = config_class or transformers.CONFIG_MAPPING[model_type]
    defaults, width = config_class(), architecture.hidden_size or 0
    # What a study gets without asking needs no field.
    unasked = {"heads": max(1, width // HEAD_WIDTH)} if is_own else {}
    if is_own or model_type in _FIXED_EXPANSION:
        unasked["intermediate_size"] = 4 * width
    fields: dict[str, Any] = {}
    for setting, names in _NAMES.items():
        if (value := getattr(architecture, setting, None)) is not None:
            known = [name for name in names if hasattr(defaults, name)]
            if not known and value != unasked.get(setting):
                hint = "Use another type, or its own names under 'model.config'."
                raise UserError(f"model type '{architecture.type}' has no '{setting}'. {hint}")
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

    def make(own: Fields) -> Any:
        named = (fields | own).items()
        renamed = {defaults.attribute_map.get(name, name): value for name, value in named}
        return config_class(**renamed)

    config = with_fields(make, architecture.config or {}, defaults)
    if "vocab_size" in (architecture.config or {}) and config.vocab_size < tokenizer.vocab_size:
        raise UserError(
            f"model.config: vocab_size is {config.vocab_size:,}, and the tokenizer has "
            f"{tokenizer.vocab_size:,} entries. Remove it."
        )
    set_dropout(config, architecture.dropout)
    return config


@torch.no_grad()
def scale_residual_weights(model: Any, model_type: str) -> None:
    for name, weight in model.named_parameters():
        if name.endswith(architecture_of(model_type).scaled_weights):
            weight /= math.sqrt(2 * model.config.num_hidden_layers)


def shape_of(config: Any) -> Shape:
    """The shape of a model with a fast path, for counting its FLOPs."""
    width, heads = config.hidden_size, config.num_attention_heads
    head_width = getattr(config, "head_dim", None) or width // heads
    inner = getattr(config, "n_inner", None) or getattr(config, "intermediate_size", None)
    return Shape(
        config.num_hidden_layers, width, inner or 4 * width, config.vocab_size,
        architecture_of(config.model_type).gated, heads * head_width,
        getattr(config, "num_key_value_heads", heads) * head_width,
    )  # fmt: skip


def set_dropout(config: Any, rate: float | None) -> None:
    for name, value in config.to_dict().items():
        is_rate = isinstance(value, int | float) and not isinstance(value, bool)
        if rate is not None and is_rate and re.search("dropout|pdrop", name):
            setattr(config, name, rate)


def set_fields(config: Any, fields: Fields) -> None:
    def make(own: Fields) -> Any:
        changed = copy.deepcopy(config)
        changed.update(own)
        return changed

    with_fields(make, fields, config)
    config.update(fields)
