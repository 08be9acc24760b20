"""For the tests in `tests/gpu`."""

import sys
from contextlib import contextmanager
from dataclasses import replace

import torch

from makelm.selftest.self_test import beyond_tolerance, differences


def on_gpu(case, workdir, settings=None, **resources):
    """The same step with other settings, not yet begun. Its key stays."""
    twin = case.copy(workdir, **{"gpus": 1, "tf32": False} | resources)
    twin.step = replace(case.step, settings=case.step.settings | (settings or {}))
    return twin


def assert_within_rounding(case, reference):
    found = differences(case.folder, reference.folder, reference.manifest)
    assert beyond_tolerance(found, case.manifest.measurements["precision"]) == []


@contextmanager
def never_waiting():
    """Fails if the host waits for the device."""
    if simcuda := sys.modules.get("simcuda"):
        simcuda.kernels.WAITS.clear()
        yield
        if simcuda.kernels.WAITS:
            raise RuntimeError(f"called a synchronizing operation: {dict(simcuda.kernels.WAITS)}")
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
