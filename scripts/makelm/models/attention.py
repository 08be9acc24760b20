"""Attention for packed rows, and dropout that is cheap on a CPU."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from makelm.models.matmuls import matmuls_are_fast

_FLASH_WIDEST_HEAD = 256
_LEVELS = 2**16
_LONGEST_UNFUSED = 256


@dataclass(frozen=True)
class Packing:
    positions: Tensor
    """(rows, length). They start at 0 again with each example."""
    segments: Tensor
    """(rows, length): each token's example within its row."""
    bounds: Tensor
    """int32: where each example, or run of padding, starts in the flattened rows, and their end."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rate: float) -> Tensor:
        """From (rows, heads, length, width) to (rows, length, heads * width)."""
        rows, _, length, _ = query.shape
        if rate or not has_varlen_kernel(value):  # That kernel has no dropout.
            allowed = (self.segments[:, :, None] == self.segments[:, None]).tril()[:, None]
            mixed = functional.scaled_dot_product_attention(query, key, value, allowed, rate)
            return mixed.transpose(1, 2).flatten(2)
        from torch.nn.attention.varlen import varlen_attn

        # Autocast doesn't know this operator, and rotary positions leave fp32.
        flat = (part.to(value.dtype).transpose(1, 2).flatten(0, 1) for part in (query, key, value))
        query, key, value = flat
        output = varlen_attn(
            query, key, value, self.bounds, self.bounds, length, length, window_size=(-1, 0)
        )
        assert isinstance(output, Tensor)
        return output.view(rows, length, -1)


def has_varlen_kernel(values: Tensor) -> bool:
    width = values.shape[-1]
    return (
        values.is_cuda
        and values.dtype in (torch.bfloat16, torch.float16)
        and width % 8 == 0
        and width <= _FLASH_WIDEST_HEAD
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability() >= (8, 0)
    )


def dropout(values: Tensor, rate: float, training: bool) -> Tensor:
    """On a CPU each element takes 16 random bits, so `rate` is rounded to a multiple of 2**-16."""
    if not training or rate == 0:
        return values
    if values.device.type != "cpu":
        return functional.dropout(values, rate)
    # Seeded from torch, so that `manual_seed` and activation checkpointing govern it too.
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-values.numel() // 4))
    noise = torch.from_numpy(bits.view(np.int16)[: values.numel()]).view(values.shape)
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    # In place, since torch vectorizes a comparison only if its result has the input's type.
    keep = noise.ge_(dropped - _LEVELS // 2).to(values.dtype)
    return values * keep.mul_(_LEVELS / (_LEVELS - dropped))


def _is_faster_unfused(key: Tensor) -> bool:
    """The fused kernel calls oneDNN for each head's small blocks, at up to five times the cost."""
    return key.dtype == torch.float32 and key.shape[-2] <= _LONGEST_UNFUSED and matmuls_are_fast()


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    rate: float,
    *,
    causal: bool = False,
) -> Tensor:
    """SDPA on (batch, heads, positions, width), with `bias` added to the scores."""
    if bias is not None:
        bias = bias.to(query.dtype)
    if query.device.type != "cpu" or not (rate or (bias is None and _is_faster_unfused(key))):
        return functional.scaled_dot_product_attention(query, key, value, bias, rate, causal)
    # With dropout, SDPA has no fused kernel on a CPU either.
    scores = (query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2)
    if causal:
        bias = torch.full(scores.shape[-2:], -torch.inf, dtype=scores.dtype).triu_(1)
    if bias is not None:
        scores = scores.add_(bias)
    return dropout(scores.softmax(-1), rate, True) @ value
