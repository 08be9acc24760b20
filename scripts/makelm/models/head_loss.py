"""Output layers: fused with cross-entropy for training, and in fp32 for whatever is scored.

GPT-2's logits lie near -100, where bf16's numbers are 0.5 apart: enough to change one greedy token
in ten.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}
_MIN_CHUNK_ROWS = 256
# cuBLAS has its fast kernels only for aligned sizes, and GPT-2's own vocabulary is odd.
_GPU_VOCAB_MULTIPLE = 64


class HeadLoss(nn.Module):
    """Shares the weights of `output`. It is a module so that ZeRO-3 gathers them for it."""

    def __init__(self, output: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = output.weight, output.bias

    def forward(
        self, hidden: Tensor, targets: Tensor, shares: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The summed loss of (rows, width) states, and each row's loss without a gradient.

        `shares` weights the rows in the sum. Without gradients, which is to say in scoring, the
        logits are fp32 at any precision.
        """
        device, trains = hidden.device.type, torch.is_grad_enabled()
        if not trains:
            dtype = torch.promote_types(self.weight.dtype, torch.float32)
        elif torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
        else:
            dtype = self.weight.dtype
        arguments = (hidden, self.weight, self.bias, targets, shares, dtype)
        with torch.autocast(device, enabled=False):
            # The compiler fuses the passes by itself. fp16's gradients need the loss scale, which
            # only the backward pass brings.
            if torch.compiler.is_compiling() or dtype == torch.float16:
                return _whole(*arguments)
            total, each = _Chunked.apply(*arguments, trains)  # type: ignore[no-untyped-call]
        return total, each


def _whole(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, shares: Tensor | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    vocab_size = len(weight)
    logits = functional.linear(hidden.to(dtype), *_operands(weight, bias, dtype))
    if logits.shape[1] > vocab_size:
        is_padding = torch.arange(logits.shape[1], device=logits.device) >= vocab_size
        logits = logits.masked_fill(is_padding, -torch.inf)
    exact = torch.promote_types(dtype, torch.float32)
    each = functional.nll_loss(logits.log_softmax(1, exact), targets, reduction="none")
    return (each if shares is None else each * shares).sum(), each.detach()


def _operands(
    weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    if weight.is_cuda and len(weight) % 8:
        padding = -len(weight) % _GPU_VOCAB_MULTIPLE
        weight = functional.pad(weight, (0, 0, 0, padding))
        bias = None if bias is None else functional.pad(bias, (0, padding))
    return weight, bias


class _Chunked(torch.autograd.Function):
    """Takes the gradients during the forward pass, while each chunk's logits are at hand, so that
    full logits never exist."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
        shares: Tensor | None, dtype: torch.dtype, with_gradients: bool,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        exact, vocab_size = torch.promote_types(dtype, torch.float32), len(weight)
        wanted = [with_gradients and needed for needed in ctx.needs_input_grad[:3]]
        ctx.inputs = [
            None if one is None else (len(one), one.dtype) for one in (hidden, weight, bias)
        ]
        hidden, (weight, bias) = hidden.to(dtype), _operands(weight, bias, dtype)
        d_hidden, d_weight, d_bias = (
            torch.zeros_like(tensor, dtype=exact) if want and tensor is not None else None
            for tensor, want in zip((hidden, weight, bias), wanted, strict=True)
        )
        losses = torch.empty(len(hidden), dtype=exact, device=hidden.device)
        size = max(_MIN_CHUNK_ROWS, _CHUNK_LOGITS.get(hidden.device.type, 0) // len(weight))
        # One buffer for all chunks: the kernel would clear each new one, page by page.
        buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
        cross_entropy = _in_two_passes if hidden.is_cuda else _upcast
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            states, own_shares = hidden[rows], None if shares is None else shares[rows, None]
            logits = _project(states, weight, bias, buffer[: len(states)])
            logits[:, vocab_size:] = -torch.inf
            losses[rows], slopes, factors = cross_entropy(logits, targets[rows, None], own_shares)
            if d_bias is not None:
                d_bias += slopes.sum(0) if factors is None else (factors.T.to(dtype) @ slopes)[0]
            slopes = slopes.to(dtype)
            if d_hidden is not None:
                d_hidden[rows] = slopes @ weight if factors is None else (slopes @ weight) * factors
            if d_weight is not None:
                states = states if factors is None else (states * factors).to(dtype)
                if dtype == exact:
                    d_weight.addmm_(slopes.T, states)
                else:
                    d_weight += slopes.T @ states
        ctx.gradients = (d_hidden, d_weight, d_bias)
        ctx.mark_non_differentiable(losses)
        return (losses if shares is None else losses * shares).sum(), losses

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [
            None if gradient is None else gradient[: given[0]].mul_(d_total).to(given[1])
            for gradient, given in zip(ctx.gradients, ctx.inputs, strict=True)
        ]
        del ctx.gradients
        return (*gradients, None, None, None, None)


CrossEntropy = tuple[Tensor, Tensor, Tensor | None]
"""Each row's loss, and the gradient of its logits: a matrix, times a factor for each row if any."""


def _upcast(logits: Tensor, targets: Tensor, shares: Tensor | None) -> CrossEntropy:
    """For a CPU, whose cache holds a chunk."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    # One softmax serves loss and gradient. The highest probability can't underflow.
    behind = logits.amax(1) - logits.gather(1, targets)[:, 0]
    slopes = torch.softmax(logits, -1, out=logits)
    losses = behind - slopes.amax(1).log()
    slopes.scatter_(1, targets, slopes.gather(1, targets) - 1)
    return losses, slopes if shares is None else slopes.mul_(shares), None


def _in_two_passes(logits: Tensor, targets: Tensor, shares: Tensor | None) -> CrossEntropy:
    """For a GPU: a maximum and a softmax, in place and in the logits' own type.

    The softmax leaves the target out. Its probability is then found in fp32, since in bf16 one near
    1 would lose the loss and the gradient to rounding.
    """
    exact = torch.promote_types(logits.dtype, torch.float32)
    own = logits.gather(1, targets).to(exact)
    top, place = logits.scatter_(1, targets, -torch.inf).max(1, keepdim=True)
    slopes = torch.softmax(logits, -1, out=logits)
    log_odds_against = top.to(exact) - slopes.gather(1, place).to(exact).log() - own
    missed = log_odds_against.sigmoid()
    factors = missed if shares is None else missed * shares
    return functional.softplus(log_odds_against)[:, 0], slopes.scatter_(1, targets, -1), factors


def _project(states: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    if bias is None:
        return torch.mm(states, weight.T, out=out)
    return torch.addmm(bias, states, weight.T, out=out)


def output_layers(root: nn.Module) -> set[nn.Linear]:
    """Of each transformers model in `root`: its output embeddings, or its classifier's layers."""
    layers: set[Any] = set()
    models: list[Any] = [one for one in root.modules() if hasattr(one, "get_output_embeddings")]
    for model in models:
        if (head := model.get_output_embeddings()) is not None:
            layers.add(head)
        else:
            layers |= {*model.modules()} - {*model.base_model.modules()}
    return {layer for layer in layers if type(layer) is nn.Linear}


@contextmanager
def fp32_heads(root: nn.Module) -> Iterator[None]:
    layers = [layer for layer in output_layers(root) if "forward" not in vars(layer)]
    for layer in layers:
        vars(layer)["forward"] = partial(_in_fp32, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _in_fp32(layer: Any, states: Tensor) -> Tensor:
    # Under ZeRO the weights themselves have 16 bits.
    dtype = torch.promote_types(layer.weight.dtype, torch.float32)
    bias = None if layer.bias is None else layer.bias.to(dtype)
    with torch.autocast(states.device.type, enabled=False):
        return functional.linear(states.to(dtype), layer.weight.to(dtype), bias)
