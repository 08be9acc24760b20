"""Decides whether pretraining is compiled, where the profile leaves that open."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from makelm.config.deepspeed_settings import uses_deepspeed
from makelm.config.resources import Resources
from makelm.files import write_text
from makelm.planning.flops import peak_tflops
from makelm.store.context import StepContext
from makelm.store.time_limits import Restart

log = logging.getLogger(__name__)

_FAILED = "compiling-failed.txt"
# Compiling takes one to three minutes, and saves about a third of the time.
_WORTHWHILE_SECONDS = 600
_EAGER_MFU, _UNKNOWN_PEAK_TFLOPS = 0.3, 100.0
# However small the model, launching an update's kernels takes about this long.
_SHORTEST_UPDATE_SECONDS = 0.01


def is_worth_compiling(
    resources: Resources, flops_per_update: float, steps: int | None, hours: float | None
) -> bool:
    """It depends on nothing measured, so that a resumed run decides alike."""
    if not resources.gpus or uses_deepspeed(resources) or resources.model_ranks > 1:
        return False
    peak = peak_tflops(torch.cuda.get_device_name(), "bf16") or _UNKNOWN_PEAK_TFLOPS
    update = flops_per_update / (_EAGER_MFU * peak * 1e12 * resources.num_ranks)
    seconds = steps * max(update, _SHORTEST_UPDATE_SECONDS) if steps else 3600 * (hours or 0)
    return seconds >= _WORTHWHILE_SECONDS and can_compile()


def has_failed(context: StepContext) -> bool:
    return (context.scratch / _FAILED).exists()


@contextmanager
def giving_up_on_failure(context: StepContext) -> Iterator[None]:
    """Where compiling was automatic and fails, the job restarts and trains uncompiled."""
    from torch._dynamo.exc import TorchDynamoException

    try:
        yield
    except TorchDynamoException as error:
        reason = str(error).strip().partition("\n")[0]
        log.error("%s: torch.compile failed, so it goes on uncompiled: %s", context.name, reason)
        write_text(context.scratch / _FAILED, str(error))
        raise Restart from None


@functools.cache
def can_compile() -> bool:
    """Triton needs a C compiler, Python's headers and a recent GPU. Only trying tells."""
    try:
        torch.compile(lambda values: values.cos() + 1)(torch.ones(8, device="cuda"))
    except Exception as error:
        log.warning(
            "Warning: torch.compile doesn't work here, so training is slower: %s",
            str(error).strip().partition("\n")[0],
        )
        return False
    return True
