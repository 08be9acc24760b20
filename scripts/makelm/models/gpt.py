"""A faster forward pass, a layer at a time, over the modules of transformers' GPT-2 and Llama.

It gives the same outputs. It calls each projection as a module and counts heads by the width that
comes out, so it also runs layers that are divided among processes.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from makelm.models.dropout import attention, dropout
from makelm.study.flops import GATED_TYPES


def has_fast_path(config: Any) -> bool:
    if config.model_type == "gpt2":
        return bool(config.scale_attn_weights) and not (
            config.scale_attn_by_inverse_layer_idx or config.add_cross_attention
        )
    window = getattr(config, "sliding_window", None)
    return config.model_type in GATED_TYPES and not (
        window and window < config.max_position_embeddings
    )


def blocks(body: Any) -> nn.ModuleList:
    layers: nn.ModuleList = body.h if _is_gpt2(body) else body.layers
    return layers


def embed(body: Any, input_ids: Tensor) -> Tensor:
    if _is_gpt2(body):
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        return _drop(body.drop, body.wte(input_ids) + body.wpe(places))
    states: Tensor = body.embed_tokens(input_ids)
    return states


def run_block(body: Any, block: Any, states: Tensor) -> Tensor:
    return _gpt2_block(block, states) if _is_gpt2(body) else _llama_block(body, block, states)


def final_norm(body: Any, states: Tensor) -> Tensor:
    normed: Tensor = body.ln_f(states) if _is_gpt2(body) else body.norm(states)
    return normed


def scale_residual_weights(body: Any) -> None:
    """Megatron's start for a new Llama-style model, which transformers gives only to GPT-2."""
    if body.config.model_type in GATED_TYPES:
        with torch.no_grad():
            for block in body.layers:
                for output in (block.self_attn.o_proj, block.mlp.down_proj):
                    output.weight /= math.sqrt(2 * len(body.layers))


def _is_gpt2(body: Any) -> bool:
    return bool(body.config.model_type == "gpt2")


def _gpt2_block(block: Any, states: Tensor) -> Tensor:
    heads, mlp = block.attn, block.mlp
    query, key, value = (
        _split_heads(part, heads.head_dim) for part in heads.c_attn(block.ln_1(states)).chunk(3, -1)
    )
    mixed = _attend(query, key, value, heads.attn_dropout.p if block.training else 0.0)
    states = states + _drop(heads.resid_dropout, heads.c_proj(mixed))
    inner = mlp.c_fc(block.ln_2(states))
    # transformers spells this one out in eight operations.
    is_tanh = heads.config.activation_function == "gelu_new"
    inner = functional.gelu(inner, approximate="tanh") if is_tanh else mlp.act(inner)
    return states + _drop(mlp.dropout, mlp.c_proj(inner))


def _llama_block(body: Any, block: Any, states: Tensor) -> Tensor:
    heads, normed = block.self_attn, block.input_layernorm(states)
    query, key, value = (
        _split_heads(projection(normed), heads.head_dim)
        for projection in (heads.q_proj, heads.k_proj, heads.v_proj)
    )
    angles = body.rotary_emb(states, torch.arange(states.shape[1], device=states.device)[None])
    query, key = _rotate(query, *angles), _rotate(key, *angles)
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    rate = heads.attention_dropout if block.training else 0.0
    states = states + heads.o_proj(_attend(query, key, value, rate))
    output: Tensor = states + block.mlp(block.post_attention_layernorm(states))
    return output


def _split_heads(values: Tensor, head_width: int) -> Tensor:
    return values.unflatten(-1, (-1, head_width)).transpose(1, 2)  # type: ignore[no-untyped-call, no-any-return]


def _attend(query: Tensor, key: Tensor, value: Tensor, rate: float) -> Tensor:
    return attention(query, key, value, None, rate, causal=True).transpose(1, 2).flatten(2)


def _rotate(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = values.chunk(2, -1)
    return values * cos + torch.cat((-second, first), -1) * sin


def _drop(module: nn.Dropout, values: Tensor) -> Tensor:
    return dropout(values, module.p, module.training)
