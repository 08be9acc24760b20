"""The built-in optimizers and learning-rate schedules, and users' own."""

import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from makelm.config.training import Schedule, Training
from makelm.errors import UserError
from makelm.models.head_loss import output_layers
from makelm.planning.architectures import built_in_types
from makelm.plugins import load_plugin
from makelm.training.muon import Muon

_MOMENTS = ("exp_avg", "exp_avg_sq")
# LAMB needs two more copies of the tensors that it updates together.
_TENSORS_AT_ONCE = 32
# ExtremeBERT's constants: the peak holds for about 7/8 of the run, then falls by 1/sqrt(2) at
# ever shorter intervals.
_ELASTIC_RATIO = 1 / 1.4142
_ELASTIC_DELAY = 5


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


def label_parameters(objective: nn.Module) -> None:
    """Give each parameter its `param_name`, `role`, `transposed` and `fused`.

    As attributes they survive regrouping, and stay out of checkpoints.
    """
    fused = {
        name: count for spec in built_in_types().values() for name, count in spec.fused.items()
    }
    tables = {one.weight for one in objective.modules() if isinstance(one, nn.Embedding)}
    heads = {layer.weight for layer in output_layers(objective)}
    for name, parameter in objective.named_parameters():
        place = name.rpartition(".")[0]
        is_conv = isinstance(objective.get_submodule(place), Conv1D)
        role = "embedding" if parameter in tables else "head" if parameter in heads else "matrix"
        vars(parameter).update(
            param_name=name.removeprefix("model."),
            role=role if parameter.ndim > 1 else "vector",
            transposed=is_conv and parameter.ndim > 1,
            fused=max(
                (n for end, n in fused.items() if f".{place}".endswith(f".{end}")), default=1
            ),
        )


def make_optimizer(
    module: nn.Module, settings: Training, plugin_file: Path | None = None
) -> torch.optim.Optimizer:
    groups, chosen = parameter_groups(module, settings.weight_decay), settings.optimizer
    rate = settings.learning_rate
    match chosen.kind:
        case "adamw":
            return torch.optim.AdamW(groups, rate, chosen.betas, chosen.eps, fused=True)
        case "muon":
            label_parameters(module)
            return Muon(module, settings)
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
    label_parameters(module)
    own_class = load_plugin(plugin_file, chosen.plugin[1])
    try:
        optimizer = own_class(groups, lr=rate, **(chosen.options or {}))
    except TypeError as error:
        hint = "It is called as Class(parameter_groups, lr=..., **options)."
        raise UserError(f"{plugin_file}: {error}. {hint}") from error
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
            used = [parameter for parameter in group["params"] if parameter.grad is not None]
            for start in range(0, len(used), _TENSORS_AT_ONCE):
                self._update(used[start : start + _TENSORS_AT_ONCE], group)

    def _update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """Each operation takes all the tensors, which on a GPU is one kernel launch."""
        states, (first, second) = [self.state[one] for one in parameters], group["betas"]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state.update(step=0, **{name: torch.zeros_like(parameter) for name in _MOMENTS})
            state["step"] += 1
        gradients = [parameter.grad for parameter in parameters]
        means, squares = ([state[name] for state in states] for name in _MOMENTS)
        torch._foreach_lerp_(means, gradients, 1 - first)
        torch._foreach_mul_(squares, second)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - second)
        spreads = torch._foreach_div(squares, [1 - second ** state["step"] for state in states])
        torch._foreach_sqrt_(spreads)
        torch._foreach_add_(spreads, group["eps"])
        directions = torch._foreach_div(means, [1 - first ** state["step"] for state in states])
        torch._foreach_div_(directions, spreads)
        torch._foreach_add_(directions, parameters, alpha=group["weight_decay"])
        sizes, lengths = (torch.stack(torch._foreach_norm(one)) for one in (parameters, directions))
        trusts = torch.where((sizes > 0) & (lengths > 0), sizes / lengths, 1.0)
        torch._foreach_mul_(directions, trusts.unbind())
        torch._foreach_sub_(parameters, directions, alpha=group["lr"])


def warmup_length(schedule: Schedule, length: float) -> float:
    if schedule.warmup_steps is not None:
        return schedule.warmup_steps
    return round(schedule.warmup_fraction * (schedule.decay_steps or length), 9)


def make_schedule(
    schedule: Schedule,
    peak: float,
    length: float,
    *,
    timed: bool = False,
    plugin_file: Path | None = None,
) -> Callable[[float], float]:
    """The rate at a position: the updates already made, or with `timed` the hours spent."""
    warmup, end = warmup_length(schedule, length), schedule.decay_steps or length
    floor, decay_start = schedule.min_learning_rate, warmup
    if schedule.kind == "wsd":
        steady = (1 - schedule.cooldown_fraction) * end
        decay_start = max(warmup, steady if timed else schedule.cooldown_start(int(end)))
    own = load_plugin(plugin_file, schedule.plugin[1]) if plugin_file and schedule.plugin else None

    def rate(position: float) -> float:
        if position < warmup:
            return peak * position / warmup
        elapsed, span = position - decay_start, end - decay_start
        # Not by the formula, whose rounding would make a trunk depend on the floor.
        if schedule.kind == "constant" or elapsed < 0:
            return peak
        if elapsed >= span:
            return floor
        if own:
            factor = float(own(elapsed / span, **(schedule.options or {})))
        else:
            factor = _factor(schedule, peak, elapsed, span, timed)
        return floor + (peak - floor) * factor

    return rate


def _factor(schedule: Schedule, peak: float, elapsed: float, span: float, timed: bool) -> float:
    match schedule.kind:
        case "linear":
            return 1 - elapsed / span
        case "wsd":  # Hägele et al., 2024.
            return 1 - (math.sqrt if schedule.cooldown_shape == "sqrt" else float)(elapsed / span)
        case "cosine":
            return (1 + math.cos(math.pi * elapsed / span)) / 2
        case "step":
            return float(schedule.decay_rate ** -math.floor(elapsed * schedule.intervals / span))
        case "inverse_time":
            return 1 / (1 + peak * elapsed * schedule.decay_rate)
        case "elastic_step_decay":
            remaining = 1 - elapsed / (span if timed else max(1, math.floor(span)))
            if remaining <= 0:
                return 0.0
            drops = math.floor(math.log(remaining) / math.log(_ELASTIC_RATIO))
            return min(1.0, (0.5 / _ELASTIC_RATIO) ** (drops - _ELASTIC_DELAY))
    raise AssertionError(schedule.kind)
