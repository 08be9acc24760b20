"""A faster forward pass over the modules of transformers' BERT, post-LN or pre-LN.

It gives the same outputs. It uses SDPA, which `megatron-bert` lacks, and computes the last layer
only at the positions that are scored.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from makelm.models.attention import attention, dropout
from makelm.models.fast_paths import EncoderPath, split_heads

POST_LN, PRE_LN = "bert", "megatron-bert"


class BertPath(EncoderPath):
    def applies(self, config: Any) -> bool:
        return config.model_type in (POST_LN, PRE_LN) and not config.is_decoder

    def masked_states(self, model: Any, ids: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        states = encode_at(model.bert, positions, ids).flatten(0, 1)[slots]
        return cast(Tensor, model.cls.predictions.transform(states))

    def classify(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        first = inputs["input_ids"].new_zeros(len(inputs["input_ids"]), 1)
        pooled = model.bert.pooler(encode_at(model.bert, first, **inputs))
        return cast(Tensor, model.classifier(model.dropout(pooled)))

    def token_logits(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        states = encode_at(model.bert, None, **inputs)
        if hasattr(model, "qa_outputs"):
            return cast(Tensor, model.qa_outputs(states))
        return cast(Tensor, model.classifier(model.dropout(states)))


def encode_at(
    bert: Any,
    positions: Tensor | None,
    input_ids: Tensor,
    token_type_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """The final states, (batch, scored, width), at `positions` of shape (batch, scored), or all."""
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

    query, key, value = (
        split_heads(part, heads.attention_head_size)
        for part in (heads.query(asking), heads.key(source), heads.value(source))
    )
    mixed = attention(query, key, value, bias, heads.dropout.p if heads.training else 0.0)
    states = states + _drop(mixing, mixing.dense(mixed.transpose(1, 2).flatten(2)))
    if not pre_ln:
        states = mixing.LayerNorm(states)
    inner = layer.intermediate(layer.ln(states) if pre_ln else states)
    states = states + _drop(layer.output, layer.output.dense(inner))
    return states if pre_ln else layer.output.LayerNorm(states)


def _drop(owner: Any, values: Tensor) -> Tensor:
    return dropout(values, owner.dropout.p, owner.training)
