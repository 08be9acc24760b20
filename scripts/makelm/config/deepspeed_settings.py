"""What a profile tells DeepSpeed: `engine`, `offload`, and the usable part of a user's own JSON."""

import functools
import json
import logging
from pathlib import Path
from typing import Any

from makelm.config.document import read_small_file
from makelm.config.resources import Resources
from makelm.errors import UserError, suggest

log = logging.getLogger(__name__)

_ZERO = "zero_optimization"
_PASSED_ON = (
    _ZERO, "communication_data_type", "prescale_gradients", "gradient_predivide_factor",
    "steps_per_print", "wall_clock_breakdown", "memory_breakdown", "comms_logger", "dump_state",
)  # fmt: skip
_SET_ELSEWHERE = (
    "optimizer", "scheduler", "fp16", "bf16", "bfloat16", "gradient_clipping", "train_batch_size",
    "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "activation_checkpointing",
    "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer",
)  # fmt: skip
# A profile stays out of keys, so it must not change what is computed.
_CHANGE_RESULTS = (
    "zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients",
    "zenflow", "reflow",
)  # fmt: skip
_OFFLOADS = ("offload_optimizer", "offload_param")
# DeepSpeed's own 5e8 elements take 2 GB on each device, whatever the model.
_BUCKET_SIZE = 50_000_000


def uses_deepspeed(resources: Resources) -> bool:
    """One process has nobody to share with, so it needs DeepSpeed only to offload."""
    shares = resources.engine != "ddp" and resources.num_ranks > 1
    return shares or resources.offload or bool(resources.deepspeed_config)


def deepspeed_settings(resources: Resources) -> dict[str, Any]:
    path = resources.deepspeed_config
    settings = _read(Path(path)) if path else {}
    zero = {"reduce_bucket_size": _BUCKET_SIZE} | settings.get(_ZERO, {})
    asked = None if resources.engine == "ddp" else int(resources.engine[-1])
    stage = zero.setdefault("stage", asked)
    if stage not in (1, 2, 3):
        lacking = f"{path} gives no ZeRO stage from 1 to 3" if path else "'offload' needs ZeRO"
        raise UserError(f"{lacking}. Set 'engine: zero2' in the profile's resources, or remove it.")
    if asked and stage != asked:
        hint = "Make them agree, or remove one."
        raise UserError(f"{path} has stage {stage}, and the profile {resources.engine}. {hint}")
    for name in _OFFLOADS[: 2 if stage == 3 else 1] if resources.offload else ():
        zero[name] = {"pin_memory": True} | zero.get(name, {}) | {"device": "cpu"}
    return settings | {_ZERO: zero}


def _read(path: Path) -> dict[str, Any]:
    try:
        given = _without_auto(json.loads(read_small_file(path)))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: not valid JSON: {error.msg}.") from None
    except RecursionError:
        raise UserError(f"{path}: nested too deeply for a DeepSpeed config.") from None
    if not isinstance(given, dict) or not isinstance(given.get(_ZERO, {}), dict):
        raise UserError(f'{path}: expected an object such as {{"{_ZERO}": {{"stage": 2}}}}.')
    for name in sorted(given.keys() - {*_PASSED_ON, *_SET_ELSEWHERE}):
        raise UserError(
            f"{path}: makelm can't use '{name}'. Remove it. {suggest(name, _PASSED_ON)}"
        )
    _check_zero(path, given.get(_ZERO, {}))
    if idle := [name for name in _SET_ELSEWHERE if given.get(name)]:
        _warn_once(f"{path}: {', '.join(idle)}: ignored, since the study and the profile set them.")
    return {name: value for name, value in given.items() if name in _PASSED_ON}


def _check_zero(path: Path, zero: dict[str, Any]) -> None:
    for name in _CHANGE_RESULTS:
        if zero.get(name):
            raise UserError(f"{path}: '{name}' would change the study's results. Remove it.")
    for name in _OFFLOADS:
        offload = zero.get(name, {})
        in_host_memory = isinstance(offload, dict) and offload.get("device") in (
            None,
            "none",
            "cpu",
        )
        if not in_host_memory or offload.get("ratio", 1) != 1 or offload.get("super_offload"):
            hint = 'Write {"device": "cpu"}: the other kinds need DeepSpeed\'s compiled parts.'
            raise UserError(f"{path}: makelm can't use this '{name}'. {hint}")


def _without_auto(value: Any) -> Any:
    """Files written for transformers' Trainer say "auto" where it fills a value in."""
    if not isinstance(value, dict):
        return value
    return {name: _without_auto(item) for name, item in value.items() if item not in ("auto", None)}


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("Warning: %s", message)
