from typing import Any, cast

from torch import Tensor, nn
from torch.nn import functional

from makelm.models.attention import Packing, dropout
from makelm.models.fast_paths import CausalPath, attend, positions_of, split_heads


class Gpt2Path(CausalPath):
    def applies(self, config: Any) -> bool:
        return bool(config.scale_attn_weights) and not (
            config.scale_attn_by_inverse_layer_idx or config.add_cross_attention
        )

    def blocks(self, body: Any) -> nn.ModuleList:
        return cast(nn.ModuleList, body.h)

    def final_norm(self, body: Any) -> nn.Module:
        return cast(nn.Module, body.ln_f)

    def add_positions(self, body: Any, embedded: Tensor, packing: Packing | None = None) -> Tensor:
        return _drop(body.drop, embedded + body.wpe(positions_of(embedded, packing)))

    def block(self, body: Any, block: Any, states: Tensor, packing: Packing | None) -> Tensor:
        heads, mlp = block.attn, block.mlp
        fused = heads.c_attn(block.ln_1(states))
        query, key, value = (split_heads(part, heads.head_dim) for part in fused.chunk(3, -1))
        mixed = attend(query, key, value, heads.attn_dropout.p if block.training else 0.0, packing)
        states = states + _drop(heads.resid_dropout, heads.c_proj(mixed))
        inner = mlp.c_fc(block.ln_2(states))
        # transformers spells this one out in eight operations.
        is_tanh = heads.config.activation_function == "gelu_new"
        inner = functional.gelu(inner, approximate="tanh") if is_tanh else mlp.act(inner)
        return states + _drop(mlp.dropout, mlp.c_proj(inner))


def _drop(module: nn.Dropout, values: Tensor) -> Tensor:
    return dropout(values, module.p, module.training)
