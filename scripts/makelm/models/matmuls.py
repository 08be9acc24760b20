"""Faster fp32 matmuls on AMD's CPUs with AVX-512, where torch's MKL uses only AVX2.

torch hands fp32 matmuls to oneDNN only when they are allowed to round to bf16. oneDNN makes use
of that only with Intel's AMX units, so on other CPUs its matmuls are fp32 throughout.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

_SETTINGS = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


@contextmanager
def fast_matmuls(wanted: bool = True) -> Iterator[None]:
    """Changes only the order in which a CPU's matmuls are summed.

    Not for `torch.compile`, which may call a getter of torch's that refuses this setting.
    """
    with _precision("bf16") if wanted and has_fast_matmuls() else nullcontext():
        yield


def matmuls_are_fast() -> bool:
    """Whether this is within `fast_matmuls`, on a CPU that has them."""
    return not torch.compiler.is_compiling() and _SETTINGS.fp32_precision == "bf16"


@functools.cache
def has_fast_matmuls() -> bool:
    cpu = torch.cpu.get_capabilities()
    if not str(cpu["cpu_name"]).startswith("AMD") or not cpu.get("avx512_bf16"):
        return False
    if cpu.get("amx_tile"):
        return False
    with _precision("bf16"), torch.autocast("cpu", enabled=False):
        return keeps_every_bit()


def keeps_every_bit() -> bool:
    """Whether matmuls with the identity give back numbers that need all of fp32's bits."""
    values = 1 + torch.arange(1, 2 * 128**2, 2, dtype=torch.float32).view(128, 128) * 2**-23
    identity = torch.eye(128, dtype=torch.float32)
    return all(
        torch.equal((left @ right).float(), expected)
        for expected in (values, values.T, values.expand(2, -1, -1))
        for left, right in ((expected, identity), (identity, expected))
    )


@contextmanager
def _precision(name: str) -> Iterator[None]:
    before, _SETTINGS.fp32_precision = _SETTINGS.fp32_precision, name
    try:
        yield
    finally:
        _SETTINGS.fp32_precision = before
