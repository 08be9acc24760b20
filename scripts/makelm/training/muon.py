"""Muon (Jordan et al., 2024) for hidden matrices, and AdamW for all other parameters.

It follows `torch.optim.Muon` with `match_rms_adamw`. That class itself can't split fused matrices,
and iterates in bf16, which most CPUs emulate slowly and which hides an engine's errors in rounding.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from makelm.config.training import Training
from makelm.errors import UserError
from makelm.models.matmuls import fast_matmuls

_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
# Gives an update about the RMS of AdamW's, so that the two share rates (Liu et al., 2025).
_ADAMW_RMS = 0.2
# The power of the width by which a rate falls, so that features move alike at any width.
_WIDTH_POWERS = {"matrix": 0.5, "head": 1.0, "embedding": 0.0, "vector": 0.0}
_ELEMENTS_AT_ONCE = 2**26


class Muon(torch.optim.Optimizer):
    def __init__(self, module: nn.Module, settings: Training) -> None:
        """The module's parameters have their `role`, `transposed` and `fused`."""
        chosen, by_role = settings.optimizer, defaultdict(list)
        parameters: list[Any] = list(module.parameters())
        for one in (one for one in parameters if one.requires_grad):
            by_role[one.role, one.role == "matrix" and one.ndim == 2].append(one)
        if chosen.head_scale != 1 and ("head", False) not in by_role:
            raise UserError(
                "optimizer.head_scale has nothing to act on: this model's head is tied to its "
                "embeddings, or frozen. Remove it, or use embedding_scale."
            )
        config = getattr(getattr(module, "model", None), "config", None)
        tables = (one.shape[1] for one in parameters if one.role == "embedding")
        width = getattr(config, "hidden_size", None) or max(tables, default=0)
        ratio = chosen.reference_width / width if chosen.reference_width and width else 1.0
        groups = [
            {
                "params": members,
                "orthogonalizes": orthogonalizes,
                "lr_scale": getattr(chosen, f"{role}_scale", 1.0) * ratio ** _WIDTH_POWERS[role],
                "weight_decay": 0.0 if role == "vector" else settings.weight_decay,
            }
            for (role, orthogonalizes), members in by_role.items()
        ]
        shared = {"momentum": chosen.momentum, "betas": chosen.betas, "eps": chosen.eps}
        super().__init__(groups, {"lr": settings.learning_rate, "fused": True, **shared})
        self._is_exact = settings.precision == "fp32"
        self.left_to_others: set[Tensor] = set()
        """The parameters whose state other ranks keep."""

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            used = [
                p for p in group["params"] if p.grad is not None and p not in self.left_to_others
            ]
            if used:
                (self._step_muon if group["orthogonalizes"] else self._step_adamw)(used, group)

    def _step_adamw(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for one in (one for one in parameters if not self.state[one]):
            self.state[one].update(
                step=one.new_zeros((), dtype=torch.float32),
                exp_avg=torch.zeros_like(one),
                exp_avg_sq=torch.zeros_like(one),
            )
        means, squares, steps = (
            [self.state[one][name] for one in parameters]
            for name in ("exp_avg", "exp_avg_sq", "step")
        )
        adamw(
            parameters, [one.grad for one in parameters], means, squares, [], steps, fused=True,
            amsgrad=False, beta1=group["betas"][0], beta2=group["betas"][1], lr=group["lr"],
            weight_decay=group["weight_decay"], eps=group["eps"], maximize=False,
        )  # fmt: skip

    def _step_muon(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for one in (one for one in parameters if not self.state[one]):
            self.state[one]["momentum_buffer"] = torch.zeros_like(one)
        buffers = [self.state[one]["momentum_buffer"] for one in parameters]
        torch._foreach_lerp_(buffers, [one.grad for one in parameters], 1 - group["momentum"])
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        by_shape = defaultdict(list)
        for one, buffer in zip(parameters, buffers, strict=True):
            for parts in zip(*(_projections(one, t) for t in (one, one.grad, buffer)), strict=True):
                by_shape[parts[0].shape].append(parts)
        is_low = (
            parameters[0].is_cuda and not self._is_exact and torch.cuda.is_bf16_supported(False)
        )
        for (rows, columns), alike in by_shape.items():
            rate, size = _ADAMW_RMS * math.sqrt(columns), 1 + _ELEMENTS_AT_ONCE // (rows * columns)
            for start in range(0, len(alike), size):
                weights, gradients, means = zip(*alike[start : start + size], strict=True)
                nesterov = torch.stack(gradients).lerp_(torch.stack(means), group["momentum"])
                with fast_matmuls(nesterov.is_cpu):
                    updates = orthogonalize(nesterov.bfloat16() if is_low else nesterov).float()
                torch._foreach_add_(weights, updates.unbind(), alpha=-group["lr"] * rate)


def _projections(parameter: Any, values: Tensor) -> list[Tensor]:
    """Views of each projection within a parameter, or its gradient, with the long side last."""
    parts = values.chunk(parameter.fused, 1 if parameter.transposed else 0)
    return [part.T if len(part) > part.shape[1] else part for part in parts]


def orthogonalize(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps on (count, rows, columns), which bring all singular values near 1."""
    a, b, c = _COEFFICIENTS
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=a)
    return matrices
