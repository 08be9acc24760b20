"""Tells running out of GPU memory from other errors."""

from collections.abc import Callable
from typing import TypeVar

from makelm.errors import causes

T = TypeVar("T")

# Only the first is torch's own. The driver, cuBLAS, cuDNN and Triton allocate outside its pool, as
# when the first backward pass makes its cuBLAS handle while activations fill the GPU.
_PHRASES = (
    "CUDA out of memory", "CUDA error: out of memory", "[CUDA]: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED", "DEVICE_ALLOCATION_FAILED",
)  # fmt: skip


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """torch.compile wraps what happens while it tunes kernels, so its causes count too."""
    return any(phrase in str(cause) for cause in causes(error) for phrase in _PHRASES)


def unless_out_of_memory(work: Callable[[], T]) -> T | None:
    """None if the GPU ran out. The error is gone by then, and with it the tensors of its frames."""
    try:
        return work()
    except RuntimeError as error:
        if not is_out_of_gpu_memory(error):
            raise
        return None
