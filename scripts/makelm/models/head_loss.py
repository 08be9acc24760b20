"""The output layer and cross-entropy in one, a chunk at a time: full logits never exist."""

from typing import Any

import torch
from torch import Tensor, nn

_CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}
_MIN_CHUNK_ROWS = 256


class HeadLoss(nn.Module):
    """Shares the weights of `output`. It is a module so that ZeRO-3 gathers them for it."""

    def __init__(self, output: nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = output.weight, output.bias

    def forward(
        self, hidden: Tensor, targets: Tensor, shares: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The summed loss of (rows, width) states, and each row's loss without a gradient.

        `shares` weights the rows in the sum.
        """
        device = hidden.device.type
        dtype = (
            torch.get_autocast_dtype(device)
            if torch.is_autocast_enabled(device)
            else self.weight.dtype
        )
        with torch.autocast(device, enabled=False):
            arguments = (hidden, self.weight, self.bias, targets, shares, dtype)
            total, each = _Fused.apply(*arguments, torch.is_grad_enabled())  # type: ignore[no-untyped-call]
        return total, each


class _Fused(torch.autograd.Function):
    """Takes the gradients during the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
        shares: Tensor | None, dtype: torch.dtype, with_gradients: bool,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        exact = torch.promote_types(dtype, torch.float32)
        wanted = [with_gradients and needed for needed in ctx.needs_input_grad[:3]]
        inputs = (hidden, weight, bias)
        d_hidden, d_weight, d_bias = (
            torch.zeros_like(tensor, dtype=exact) if want and tensor is not None else None
            for tensor, want in zip(inputs, wanted, strict=True)
        )
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in inputs]
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        losses = torch.empty(len(hidden), dtype=exact, device=hidden.device)
        size = max(_MIN_CHUNK_ROWS, _CHUNK_LOGITS.get(hidden.device.type, 0) // len(weight))
        # One buffer for all chunks: the kernel would clear each new one, page by page.
        buffer = hidden.new_empty(min(size, len(hidden)), len(weight))
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            states, wanted_ids = hidden[rows], targets[rows, None]
            logits = _project(states, weight, bias, buffer[: len(states)]).to(exact)
            # One softmax serves loss and gradient. The highest probability can't underflow.
            behind = logits.amax(1) - logits.gather(1, wanted_ids)[:, 0]
            slopes = torch.softmax(logits, -1, out=logits)
            losses[rows] = behind - slopes.amax(1).log()
            if not any(wanted):
                continue
            slopes.scatter_(1, wanted_ids, slopes.gather(1, wanted_ids) - 1)
            if shares is not None:
                slopes *= shares[rows, None]
            if d_bias is not None:
                d_bias += slopes.sum(0)
            slopes = slopes.to(dtype)
            if d_hidden is not None:
                d_hidden[rows] = slopes @ weight
            if d_weight is not None and dtype == exact:
                d_weight.addmm_(slopes.T, states)
            elif d_weight is not None:
                d_weight += slopes.T @ states
        ctx.gradients = (d_hidden, d_weight, d_bias)
        ctx.mark_non_differentiable(losses)
        return (losses if shares is None else losses * shares).sum(), losses

    @staticmethod
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [
            None if gradient is None else gradient.mul_(d_total).to(dtype)
            for gradient, dtype in zip(ctx.gradients, ctx.dtypes, strict=True)
        ]
        del ctx.gradients
        return (*gradients, None, None, None, None)


def _project(states: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    if bias is None:
        return torch.mm(states, weight.T, out=out)
    return torch.addmm(bias.to(out.dtype), states, weight.T, out=out)
