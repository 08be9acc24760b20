"""TFLOP/s and model FLOP utilisation (MFU), from a rate in tokens."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from makelm.models import bert, gpt
from makelm.models.configs import shape_of
from makelm.study.entries.clm import Clm
from makelm.study.entries.mlm import Mlm
from makelm.study.flops import Flops, decoder_flops, encoder_flops, peak_tflops
from makelm.study.pretraining import Pretraining
from makelm.study.resources import Resources

if TYPE_CHECKING:
    from makelm.training.engine import Engine

# Fujitsu's number, and its first part, as Linux shows them.
_A64FX = re.compile(r"CPU implementer\s*: 0x46\b.*CPU part\s*: 0x001\b", re.DOTALL)


def count_flops(settings: Pretraining, model: Any) -> Flops | None:
    """None for a model whose layers aren't known here: a guess would pass for a measurement."""
    length = settings.sequence_length
    if isinstance(settings, Clm) and gpt.has_fast_path(model.config):
        return decoder_flops(shape_of(model.config), length)
    if isinstance(settings, Mlm) and bert.has_fast_path(model.config):
        scored = min(round(settings.mask_probability * length), settings.max_predictions or length)
        return encoder_flops(shape_of(model.config), length, max(1, scored) / length)
    return None


def work_and_peak(flops: Flops, resources: Resources, engine: "Engine") -> dict[str, float]:
    """The measurements that `speed` goes by."""
    known = {
        "flops_per_token": flops.training(recomputed=resources.activation_checkpointing),
        "model_flops_per_token": flops.training(),
    }
    peak = _job_peak(resources, engine)
    return known | {"peak_tflops": peak} if peak else known


def speed(measurements: Mapping[str, Any], tokens_per_second: float) -> dict[str, float]:
    """`tflops` of the whole job, recomputation included, and `mfu` without it, where known."""
    values = {}
    if "flops_per_token" in measurements:
        values["tflops"] = measurements["flops_per_token"] * tokens_per_second / 1e12
    if "peak_tflops" in measurements:
        useful = measurements["model_flops_per_token"] * tokens_per_second / 1e12
        values["mfu"] = useful / measurements["peak_tflops"]
    return values


def describe_speed(values: Mapping[str, Any]) -> str:
    """The end of a line in the log."""
    formats = {"tflops": ", {:.4g} TFLOP/s", "mfu": ", MFU {:.1%}"}
    return "".join(text.format(values[name]) for name, text in formats.items() if name in values)


def _job_peak(resources: Resources, engine: "Engine") -> float | None:
    if resources.peak_tflops:
        return resources.peak_tflops * resources.num_ranks
    if engine.device.type == "cuda":
        name, count = torch.cuda.get_device_name(engine.device), resources.num_ranks
    else:
        facts = Path("/proc/cpuinfo")
        is_a64fx = facts.exists() and _A64FX.search(facts.read_text())
        name, count = "A64FX" if is_a64fx else "", resources.nodes
    peak = peak_tflops(name, engine.precision)
    return peak and peak * count
