"""`torch.cuda`, answering as for an H100."""

import os
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from simcuda import kernels, memory

NAME = "NVIDIA H100 80GB HBM3"


class _Idle(nullcontext):
    """A stream, an event or a device context."""

    def __init__(self, *_, **__):
        super().__init__()

    def __getattr__(self, name):
        return lambda *_, **__: True


def install():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = int(os.environ.get("SIMCUDA_CARDS", 1))
    if visible is not None:
        count = len(visible.split(",")) if visible else 0
    answers = {
        "is_available": count > 0, "is_initialized": True, "device_count": count,
        "current_device": 0, "is_bf16_supported": True, "get_device_name": NAME,
        "get_device_capability": (9, 0), "is_current_stream_capturing": False,
        "_is_in_bad_fork": False, "memory_stats": {},
    }  # fmt: skip
    idle = ("_lazy_init", "init", "set_device", "empty_cache", "manual_seed", "manual_seed_all")
    computed = {
        "get_device_properties": _properties, "get_rng_state": torch.get_rng_state,
        "memory_allocated": memory.allocated, "max_memory_allocated": memory.peak,
        "memory_reserved": memory.allocated, "max_memory_reserved": memory.peak,
        "reset_peak_memory_stats": memory.reset_peak,
        "mem_get_info": lambda: (memory.total - memory.allocated(), memory.total),
        "synchronize": lambda: kernels.WAITS.update(["synchronize"]),
    }  # fmt: skip
    # A function of its own for each: torch.compile tells them apart by identity.
    for name, answer in (dict.fromkeys(idle) | answers).items():
        setattr(torch.cuda, name, lambda *_, _answer=answer, **__: _answer)
    for name, function in computed.items():
        setattr(torch.cuda, name, lambda *_, _function=function, **__: _function())
    for name in ("device", "Stream", "Event", "stream", "current_stream", "default_stream"):
        setattr(torch.cuda, name, type(name, (_Idle,), {}))
    # Kernels draw from the CPU's generator.
    torch.cuda.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: 0
    torch.Tensor.pin_memory = _pin
    torch.autograd.set_multithreading_enabled(False)


def _properties():
    return SimpleNamespace(
        name=NAME, major=9, minor=0, total_memory=memory.total, multi_processor_count=132
    )


def _pin(tensor, *_, **__):
    if tensor.is_cuda:
        raise RuntimeError("cannot pin a CUDA tensor")
    return tensor.clone()
