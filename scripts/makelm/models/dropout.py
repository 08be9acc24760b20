"""Dropout and attention that are cheap on a CPU, where torch draws one number for each element."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_LEVELS = 2**16


def dropout(values: Tensor, rate: float, training: bool) -> Tensor:
    """On a CPU each element takes 16 random bits, so `rate` is rounded to a multiple of 2**-16."""
    if not training or rate == 0:
        return values
    if values.device.type != "cpu":
        return functional.dropout(values, rate)
    # Seeded from torch, so that `manual_seed` and activation checkpointing govern it too.
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-values.numel() // 4))
    draws = torch.from_numpy(bits.view(np.int16)[: values.numel()]).view(values.shape)
    dropped = min(round(rate * _LEVELS), _LEVELS - 1)
    # In place, since torch vectorizes a comparison only if its result has the input's type.
    keep = draws.ge_(dropped - _LEVELS // 2).to(values.dtype)
    return values * keep.mul_(_LEVELS / (_LEVELS - dropped))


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
    if rate == 0 or query.device.type != "cpu":
        return functional.scaled_dot_product_attention(query, key, value, bias, rate, causal)
    # With dropout, SDPA has no fused kernel on a CPU either.
    scores = (query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2)
    if causal:
        bias = torch.full(scores.shape[-2:], -torch.inf, dtype=scores.dtype).triu_(1)
    if bias is not None:
        scores = scores.add_(bias)
    return dropout(scores.softmax(-1), rate, True) @ value
