"""Refuses, at planning, the ways of spreading a step over processes that can't work."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from makelm.config.deepspeed_settings import deepspeed_settings, uses_deepspeed
from makelm.config.resources import Resources
from makelm.errors import UserError
from makelm.planning.architectures import built_in_types
from makelm.planning.decisions import possible_forms
from makelm.planning.model_checks import read_config
from makelm.planning.model_code import is_plugin_model, own_classes
from makelm.planning.steps import Local, Step, Stored

TENSOR, PIPELINE = "tensor_parallel_size", "pipeline_parallel_size"
# These treat each element alone, so a part of a tensor is updated as it would be in the whole.
_ELEMENTWISE = ("adamw", "sgd", "sgd_momentum")
# Each count as a study names it, and then as transformers' configs do.
_DIVIDED = {
    "heads": ("heads", "num_attention_heads", "n_head", "num_heads"),
    "key and value heads": ("kv_heads", "num_key_value_heads"),
    "feed-forward units": ("intermediate_size", "n_inner", "d_ff"),
}
_LAYERS = ("layers", "num_hidden_layers", "n_layer")


def check_parallelism(
    step: Step,
    resources: Resources,
    steps: Mapping[str, Step] | None = None,
    locate: Callable[[Stored], Path] | None = None,
) -> None:
    """Raise `UserError` if this step can't run with these resources.

    `steps`, by key, and `locate` lead to the model that it starts from. One that is not downloaded
    yet is checked when the step starts.
    """
    try:
        if resources.gpus and resources.local_ranks != resources.gpus:
            raise UserError(
                f"each process takes one GPU, but a node has {resources.local_ranks} processes "
                f"and {resources.gpus} GPUs. Remove 'ranks_per_node'."
            )
        # Evaluation takes a whole copy on each process, whatever training does.
        for form in possible_forms(step) if "optimizer" in step.settings else ():
            _check_engine(form.settings, resources)
            if resources.model_ranks > 1:
                _check_division(form, resources)
                is_own = getattr(step.inputs.get("model"), "listing", "") == "code"
                config = _model_config(form, steps or {}, locate)
                check_model(config, resources, is_own and bool(own_classes(config)))
    except UserError as error:
        raise UserError(f"'{step.name}' can't run with the profile's resources: {error}") from None


def check_model(config: Mapping[str, Any], resources: Resources, is_own: bool = False) -> None:
    """Whether this model can be divided. What `config` doesn't say is taken to fit."""
    is_own = is_own or is_plugin_model(config)
    kind = "a model with code of its own" if is_own else config.get("model_type")
    specs = built_in_types().items()
    divisible = {
        TENSOR: [name for name, spec in specs if name in spec.tensor_plans],
        PIPELINE: [name for name, spec in specs if spec.fast_path and spec.head == "causal LM"],
    }
    for setting, known in divisible.items():
        if kind and getattr(resources, setting) > 1 and kind not in known:
            hint = "Remove it, or use 'engine: zero3', which divides any model."
            raise UserError(f"'{setting}' is for {', '.join(known)}, not for {kind}. {hint}")
    slices, stages = resources.tensor_parallel_size, resources.pipeline_parallel_size
    for what, names in _DIVIDED.items():
        if (count := _first(config, names)) and count % slices:
            hint = f"Use a '{TENSOR}' that divides {count}."
            raise UserError(f"{slices} processes can't share the model's {count} {what}. {hint}")
    if (layers := _first(config, _LAYERS)) and layers < stages:
        raise UserError(f"{layers} layers make no {stages} stages. Lower '{PIPELINE}'.")


def _check_engine(settings: Mapping[str, Any], resources: Resources) -> None:
    is_zero, optimizer = uses_deepspeed(resources), settings["optimizer"]["kind"]
    if is_zero:
        deepspeed_settings(resources)
    if is_zero and resources.model_ranks > 1:
        raise UserError("ZeRO doesn't combine with tensor or pipeline parallelism. Remove one.")
    if is_zero and settings["precision"] == "fp16" and not resources.gpus:
        raise UserError("ZeRO has no fp16 on a CPU. Use 'engine: ddp', or another 'precision'.")
    if resources.compile and (is_zero or resources.model_ranks > 1):
        raise UserError("'compile' is for one process or DDP, with the model whole. Remove it.")
    if optimizer == "muon":
        _check_muon(resources)
        return
    cuts_tensors = is_zero or resources.tensor_parallel_size > 1
    is_own = ":" in optimizer
    if optimizer not in _ELEMENTWISE and (cuts_tensors or (is_own and resources.model_ranks > 1)):
        raise UserError(
            f"the optimizer {optimizer} would see only a part of the weights, and give other "
            f"results. Use plain 'engine: ddp', or one of {', '.join(_ELEMENTWISE)}."
        )


def _check_muon(resources: Resources) -> None:
    is_plain_zero1 = resources.engine == "zero1" and not (
        resources.offload or resources.deepspeed_config
    )
    if resources.model_ranks > 1 or (uses_deepspeed(resources) and not is_plain_zero1):
        raise UserError(
            "muon needs whole matrices and their gradients. Use 'engine: ddp' or 'engine: zero1', "
            "without offloading, a DeepSpeed config, or tensor or pipeline parallelism."
        )


def _check_division(step: Step, resources: Resources) -> None:
    settings, allowed = step.settings, step.kind.parallelism
    if resources.num_ranks % resources.model_ranks:
        raise UserError(
            f"one copy of the model takes {resources.model_ranks} processes ('{TENSOR}' times "
            f"'{PIPELINE}'), and the job has {resources.num_ranks}. Make 'gpus' or "
            f"'ranks_per_node', times 'nodes', a multiple of {resources.model_ranks}."
        )
    if "objective" in step.inputs:
        raise UserError("your own objective needs the whole model. Use 'engine: zero3' instead.")
    if (method := settings.get("method") or "all_weights") != "all_weights":
        hint = "Remove it, or use 'engine: zero3' for a base that doesn't fit."
        raise UserError(f"a divided model needs the method all_weights, not {method}. {hint}")
    if resources.pipeline_parallel_size > 1 and "pipeline" not in allowed:
        raise UserError(f"'{PIPELINE}' is for pretraining a causal LM. Remove it.")
    if "tensor" not in allowed:
        hint = "Remove it, or use 'engine: zero3'."
        raise UserError(f"'{TENSOR}' is not for 'objective: {settings['objective']}'. {hint}")


def _model_config(
    step: Step, steps: Mapping[str, Step], locate: Callable[[Stored], Path] | None
) -> dict[str, Any]:
    source, shape = step.inputs.get("model"), step.settings.get("model")
    if source is None:
        if not isinstance(shape, dict):
            return {}
        return {**shape, **(shape.get("config") or {}), "model_type": shape["type"]}
    if isinstance(source, Local):
        folder = Path(source.root)
    elif locate and locate(source).exists():
        folder = locate(source)
    else:
        return _model_config(steps[source.key], steps, locate) if source.key in steps else {}
    return read_config(folder) if (folder / "config.json").exists() else {}


def _first(config: Mapping[str, Any], names: tuple[str, ...]) -> int | None:
    """A study's `model.config` overrides its own names, so those come last."""
    return next((config[name] for name in reversed(names) if config.get(name)), None)
