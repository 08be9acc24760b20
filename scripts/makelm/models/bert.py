"""A faster forward pass over the modules of transformers' BERT, post-LN or pre-LN.

It gives the same outputs. It uses SDPA, which `megatron-bert` lacks, and computes the last layer
only at the positions that are scored.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from makelm.models.dropout import attention, dropout

POST_LN, PRE_LN = "bert", "megatron-bert"


def has_fast_path(config: Any) -> bool:
    return config.model_type in (POST_LN, PRE_LN) and not config.is_decoder


def encode_at(
    bert: Any,
    positions: Tensor,
    input_ids: Tensor,
    token_type_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """The final states, (batch, scored, width), at `positions` of shape (batch, scored)."""
    pre_ln = bert.config.model_type == PRE_LN
    states = _embed(bert.embeddings, input_ids, token_type_ids, pre_ln)
    bias = None
    if attention_mask is not None:
        bias = torch.where(attention_mask[:, None, None, :].bool(), 0.0, -torch.inf)
    layers = bert.encoder.layer
    for layer in layers:
        arguments = (layer, states, bias, positions if layer is layers[-1] else None, pre_ln)
        if layer.gradient_checkpointing and layer.training:
            states = checkpoint(_layer, *arguments, use_reentrant=False)
        else:
            states = _layer(*arguments)
    final: Tensor = bert.encoder.ln(states) if pre_ln else states
    return final


def _embed(
    embeddings: Any, input_ids: Tensor, token_type_ids: Tensor | None, pre_ln: bool
) -> Tensor:
    places = torch.arange(input_ids.shape[1], device=input_ids.device)
    types = torch.zeros_like(places) if token_type_ids is None else token_type_ids
    shared = embeddings.position_embeddings(places) + embeddings.token_type_embeddings(types)
    states = embeddings.word_embeddings(input_ids) + shared
    return _drop(embeddings, states if pre_ln else embeddings.LayerNorm(states))


def _layer(
    layer: Any, states: Tensor, bias: Tensor | None, positions: Tensor | None, pre_ln: bool
) -> Tensor:
    heads, mixing = layer.attention.self, layer.attention.output
    source = layer.attention.ln(states) if pre_ln else states
    asking = source
    if positions is not None:
        index = positions[..., None].expand(-1, -1, states.shape[-1])
        asking, states = source.gather(1, index), states.gather(1, index)

    def split(values: Tensor) -> Tensor:
        return values.view(*values.shape[:2], -1, heads.attention_head_size).transpose(1, 2)

    rate = heads.dropout.p if heads.training else 0.0
    mixed = attention(
        split(heads.query(asking)), split(heads.key(source)), split(heads.value(source)), bias, rate
    )
    states = states + _drop(mixing, mixing.dense(mixed.transpose(1, 2).flatten(2)))
    if not pre_ln:
        states = mixing.LayerNorm(states)
    inner = layer.intermediate(layer.ln(states) if pre_ln else states)
    states = states + _drop(layer.output, layer.output.dense(inner))
    return states if pre_ln else layer.output.LayerNorm(states)


def _drop(owner: Any, values: Tensor) -> Tensor:
    return dropout(values, owner.dropout.p, owner.training)
