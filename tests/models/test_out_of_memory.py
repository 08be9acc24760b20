"""CUDA's libraries allocate outside torch's pool, and say in their own words that they can't."""

from types import SimpleNamespace

import pytest
import torch

from makelm.launch.worker_failures import describe
from makelm.models.out_of_memory import unless_out_of_memory


def raising(error, wraps=0):
    def work():
        if not wraps:
            raise error
        try:
            raising(error, wraps - 1)()
        except RuntimeError:
            raise RuntimeError("the compiler failed") from None

    return work


@pytest.mark.parametrize("wraps", [0, 2])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
    ],
)
def test_a_full_gpu_is_known_by_any_of_its_errors(tmp_path, error, wraps):
    assert unless_out_of_memory(raising(error, wraps)) is None
    step = SimpleNamespace(kind=SimpleNamespace(distributed=True), settings={})
    assert "don't fit in the GPU" in describe(error, step, tmp_path)["message"]


@pytest.mark.parametrize(
    "message", ["CUDA error: an illegal memory access was encountered", "can't allocate memory"]
)
def test_other_errors_pass(message):
    with pytest.raises(RuntimeError, match=message):
        unless_out_of_memory(raising(RuntimeError(message)))
