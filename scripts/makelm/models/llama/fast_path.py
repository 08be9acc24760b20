from typing import Any, cast

from torch import Tensor, nn

from makelm.models.attention import Packing
from makelm.models.fast_paths import CausalPath, attend, positions_of, rotate, split_heads


class LlamaPath(CausalPath):
    def applies(self, config: Any) -> bool:
        window = getattr(config, "sliding_window", None)
        return not (window and window < config.max_position_embeddings)

    def blocks(self, body: Any) -> nn.ModuleList:
        return cast(nn.ModuleList, body.layers)

    def final_norm(self, body: Any) -> nn.Module:
        return cast(nn.Module, body.norm)

    def block(self, body: Any, block: Any, states: Tensor, packing: Packing | None) -> Tensor:
        heads, normed = block.self_attn, block.input_layernorm(states)
        query, key, value = (
            split_heads(projection(normed), heads.head_dim)
            for projection in (heads.q_proj, heads.k_proj, heads.v_proj)
        )
        if hasattr(heads, "q_norm"):
            query, key = heads.q_norm(query), heads.k_norm(key)
        angles = body.rotary_emb(states, positions_of(states, packing))
        query, key = rotate(query, *angles), rotate(key, *angles)
        if (group := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        rate = heads.attention_dropout if block.training else 0.0
        states = states + heads.o_proj(attend(query, key, value, rate, packing))
        output: Tensor = states + block.mlp(block.post_attention_layernorm(states))
        return output
