"""transformers' ModernBERT with the same outputs, and its last layer only where it is scored."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from makelm.models.attention import attention
from makelm.models.fast_paths import EncoderPath, positions_of, rotate, split_heads


class ModernBertPath(EncoderPath):
    def applies(self, config: Any) -> bool:
        return True

    def masked_states(self, model: Any, ids: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        return cast(
            Tensor, model.head(_encode_at(model.model, positions, ids).flatten(0, 1)[slots])
        )

    def classify(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        ids, used = inputs["input_ids"], inputs["attention_mask"]
        if model.config.classifier_pooling == "cls":
            pooled = _encode_at(model.model, ids.new_zeros(len(ids), 1), ids, used)[:, 0]
        else:
            states = _encode_at(model.model, None, ids, used)
            pooled = (states * used[..., None]).sum(1) / used.sum(1, keepdim=True)
        return cast(Tensor, model.classifier(model.drop(model.head(pooled))))

    def token_logits(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        states = _encode_at(model.model, None, inputs["input_ids"], inputs["attention_mask"])
        return cast(Tensor, model.classifier(model.drop(model.head(states))))


def _encode_at(
    body: Any, positions: Tensor | None, ids: Tensor, used: Tensor | None = None
) -> Tensor:
    """The final states, (rows, scored, width), at `positions` of shape (rows, scored) or at all."""
    states = body.embeddings(ids)
    for layer in body.layers:
        arguments = (body, layer, states, used, positions if layer is body.layers[-1] else None)
        if layer.gradient_checkpointing and layer.training:
            states = checkpoint(_layer, *arguments, use_reentrant=False)
        else:
            states = _layer(*arguments)
    return cast(Tensor, body.final_norm(states))


def _layer(
    body: Any, layer: Any, states: Tensor, used: Tensor | None, positions: Tensor | None
) -> Tensor:
    heads, places = layer.attn, positions_of(states, None)
    parts = heads.Wqkv(layer.attn_norm(states)).chunk(3, -1)
    query, key, value = (split_heads(part, heads.head_dim) for part in parts)
    angles = body.rotary_emb(states, places, layer.attention_type)
    query, key = rotate(query, *angles), rotate(key, *angles)
    if positions is not None:
        query = query.take_along_dim(positions[:, None, :, None], 2)
        states = states.take_along_dim(positions[..., None], 1)
    allowed = None if used is None else used[:, None].bool()
    if heads.sliding_window and heads.sliding_window < places.shape[1]:
        gaps = ((places if positions is None else positions)[..., None] - places).abs()
        near = gaps < heads.sliding_window
        # A padding token far from the text still attends to itself, or its softmax would be NaN.
        allowed = near if allowed is None else near & allowed | (gaps == 0)
    bias = None if allowed is None else torch.where(allowed, 0.0, -torch.inf)[:, None]
    mixed = attention(query, key, value, bias, heads.attention_dropout if heads.training else 0.0)
    states = states + heads.out_drop(heads.Wo(mixed.transpose(1, 2).flatten(2)))
    return cast(Tensor, states + layer.mlp(layer.mlp_norm(states)))
