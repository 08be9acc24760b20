"""Attention, with the limits of the real kernels."""

from itertools import pairwise

import torch
from torch.nn import functional
from torch.nn.attention import varlen

from simcuda import kernels

_dense = functional.scaled_dot_product_attention


def install():
    functional.scaled_dot_product_attention = _attend
    varlen.varlen_attn = _attend_within_sequences
    torch.backends.cuda.is_flash_attention_available = lambda: True


def _attend(query, key, value, attn_mask=None, *more, **options):
    if query.is_cuda and attn_mask is not None and not attn_mask.is_cuda:
        raise RuntimeError("Expected all tensors to be on the same device, but attn_mask is on cpu")
    is_cast = not query.is_cuda or torch.is_autocast_enabled("cuda")
    if attn_mask is not None and not is_cast and attn_mask.dtype not in (torch.bool, query.dtype):
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    return _dense(query, key, value, attn_mask, *more, **options)


def _attend_within_sequences(query, key, value, bounds, key_bounds, longest, _, *, window_size):
    """Flash Attention's variable-length kernel, on (tokens, heads, width)."""
    if {query.dtype, key.dtype, value.dtype} not in ({torch.bfloat16}, {torch.float16}):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if not bounds.is_cuda or bounds.dtype != torch.int32 or query.shape[-1] % 8:
        raise RuntimeError("cu_seqlens_q must be int32 on CUDA, and head_size a multiple of 8")
    assert key_bounds is bounds and window_size == (-1, 0), (
        "only causal self-attention is simulated"
    )
    with kernels.below_autograd():
        sequences = list(pairwise(kernels.to_host(bounds).tolist()))
    assert max(end - start for start, end in sequences) <= longest
    kernels.LAUNCHES["varlen_attn"] += 1
    outputs = [
        _dense(*(part[start:end].transpose(0, 1) for part in (query, key, value)), is_causal=True)
        for start, end in sequences
    ]
    return torch.cat(outputs, 1).transpose(0, 1).contiguous()
