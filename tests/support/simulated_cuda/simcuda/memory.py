"""The device's memory, as the shim counts it."""

import ctypes
import os
import re

import torch

_shim = ctypes.CDLL(os.environ["SIMCUDA_SHIM"])
allocated, peak = _shim.memory_allocated, _shim.max_memory_allocated
allocated.restype = peak.restype = ctypes.c_int64
reset_peak = _shim.reset_peak_memory_stats

total = int(os.environ.get("SIMCUDA_MEMORY", 80 * 2**30))
_settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
_fraction = re.search(r"per_process_memory_fraction:([\d.]+)", _settings)


def check():
    """After a kernel has allocated its outputs."""
    limit = total * (float(_fraction[1]) if _fraction else 1)
    if allocated() > limit:
        raise torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to hold {allocated()} bytes. GPU 0 has a total capacity "
            f"of {total} bytes, and {limit:.0f} are allowed."
        )
