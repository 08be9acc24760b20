"""The built-in optimizers, and users' own."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from makelm.errors import UserError
from makelm.plugins import load_plugin
from makelm.study.training import Training


def parameter_groups(module: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Matrices with decay; biases and norms without."""
    groups: dict[bool, list[nn.Parameter]] = {True: [], False: []}
    for parameter in module.parameters():
        if parameter.requires_grad:
            # Under ZeRO-3 a parameter is empty, and `ds_shape` has its real shape.
            groups[len(getattr(parameter, "ds_shape", parameter.shape)) > 1].append(parameter)
    return [
        {"params": parameters, "weight_decay": weight_decay if decays else 0.0}
        for decays, parameters in groups.items()
        if parameters
    ]


def make_optimizer(
    module: nn.Module, settings: Training, plugin_file: Path | None = None
) -> torch.optim.Optimizer:
    groups, chosen = parameter_groups(module, settings.weight_decay), settings.optimizer
    rate = settings.learning_rate
    match chosen.kind:
        case "adamw":
            return torch.optim.AdamW(groups, rate, chosen.betas, chosen.eps, fused=True)
        case "sgd":
            return torch.optim.SGD(groups, rate)
        case "sgd_momentum":
            return torch.optim.SGD(groups, rate, momentum=chosen.momentum)
        case "lamb":
            return Lamb(groups, rate, chosen.betas, chosen.eps)
        case "adafactor":
            from transformers.optimization import Adafactor

            # The study's schedule sets the step size, as in T5's fine-tuning.
            return Adafactor(groups, lr=rate, relative_step=False, scale_parameter=False)  # type: ignore[no-any-return]
    assert plugin_file and chosen.plugin
    own_class = load_plugin(plugin_file, chosen.plugin[1])
    try:
        optimizer = own_class(groups, lr=rate, **(chosen.options or {}))
    except TypeError as error:
        cure = "It is called as Class(parameter_groups, lr=..., **options)."
        raise UserError(f"{plugin_file}: {error}. {cure}") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UserError(f"{plugin_file}: derive {chosen.plugin[1]} from torch.optim.Optimizer.")
    return optimizer


class Lamb(torch.optim.Optimizer):
    """LAMB (You et al., 2020, algorithm 2): Adam's step, scaled to each tensor's own norm."""

    def __init__(
        self, groups: Iterable[dict[str, Any]], lr: float, betas: tuple[float, float], eps: float
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group)

    def _update(self, parameter: torch.Tensor, group: dict[str, Any]) -> None:
        state, gradient = self.state[parameter], parameter.grad
        first, second = group["betas"]
        if not state:
            state.update(
                step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter)
            )
        state["step"] += 1
        state["exp_avg"].lerp_(gradient, 1 - first)
        state["exp_avg_sq"].mul_(second).addcmul_(gradient, gradient, value=1 - second)
        spread = (state["exp_avg_sq"] / (1 - second ** state["step"])).sqrt_().add_(group["eps"])
        direction = (state["exp_avg"] / (1 - first ** state["step"])).div_(spread)
        direction.add_(parameter, alpha=group["weight_decay"])
        size, length = parameter.norm(), direction.norm()
        trust = torch.where((size > 0) & (length > 0), size / length, 1.0)
        parameter.sub_(direction.mul_(trust), alpha=group["lr"])
