"""What an update needs of a GPU: memory for its weights and micro-batches, and its kernels."""

import gc
import logging
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.pytorch_utils import Conv1D

from makelm.config.resources import Resources
from makelm.config.training import Training, training_bytes_per_weight
from makelm.environment import gpu_share
from makelm.errors import UserError
from makelm.files import read_json, write_json
from makelm.models.head_loss import output_layers
from makelm.store.context import StepContext
from makelm.units import format_bytes

_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
log = logging.getLogger(__name__)

_FILE = "micro_batch_size.json"
_NOT_ABOUT_MEMORY = {"time", "timeout", "partition", "account", "threads", "memory"}


def round_fixed_weights(
    module: nn.Module, dtype: torch.dtype, *, trains: bool
) -> dict[nn.Parameter, Tensor]:
    """Keep in `dtype` the matrices that no update changes, and return them as they were.

    Autocast would round just these at each use, so no output changes. Embeddings, norms and output
    layers stay in fp32.
    """
    heads = output_layers(module)
    matrices, exact = set[nn.Parameter](), set[nn.Parameter]()
    for layer in module.modules():
        is_matmul = isinstance(layer, nn.Linear | Conv1D) and layer not in heads
        for weight in layer.parameters(recurse=False):
            is_fixed = not (trains and weight.requires_grad)
            (matrices if is_matmul and is_fixed and weight.ndim == 2 else exact).add(weight)
    originals = {}
    for weight in matrices - exact if dtype != torch.float32 else ():
        if trains:
            originals[weight] = weight.data
        weight.data = weight.data.to(dtype)
    return originals


def usable_bytes(resources: Resources) -> int:
    """The job's share of its GPU's memory."""
    total: int = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return int(total * gpu_share(resources.jobs_per_gpu))


def require_room(module: nn.Module, resources: Resources, training: Training | None) -> None:
    """Refuse a model that no micro-batch size can make fit on one GPU."""
    weights = list(module.parameters())
    needed, usable = sum(weight.nbytes for weight in weights), usable_bytes(resources)
    what = f"the model's weights alone take {format_bytes(needed)}"
    if training and needed <= usable:
        each = training_bytes_per_weight(training.optimizer.kind)
        needed += each * sum(weight.numel() for weight in weights if weight.requires_grad)
        what += f", and {format_bytes(needed)} with their gradients and the optimizer's state"
    if needed > usable:
        raise UserError(
            f"{what}. The job has {format_bytes(usable)} of the {torch.cuda.get_device_name()}, "
            f"so no micro-batch size can fit: {weights_hint(resources, trains=bool(training))}"
        )


def weights_hint(resources: Resources, *, trains: bool) -> str:
    if resources.jobs_per_gpu > 1:
        return "lower 'jobs_per_gpu' in the profile."
    if not trains:
        return "use a larger GPU, a 16-bit 'precision', or 'gpus: 0' in the profile's resources."
    return (
        "use 'engine: zero3' in the profile's resources, with more GPUs or with 'offload: true', "
        "or tune with 'method: lora'."
    )


def has_tensor_cores_for_bf16() -> bool:
    """Ampere and later, which also have TF32 and Flash Attention."""
    return bool(torch.cuda.is_bf16_supported(including_emulation=False))


@contextmanager
def cuda_kernels(*, tf32: bool, fixed_shapes: bool, deterministic: bool) -> Iterator[None]:
    """cuDNN's attention is the fastest on Hopper, but builds a plan for each new shape."""
    with_cudnn = fixed_shapes and not deterministic and torch.cuda.get_device_capability()[0] >= 9
    backends = [SDPBackend.CUDNN_ATTENTION] * with_cudnn + _ANY_SHAPE
    with ExitStack() as stack:
        stack.enter_context(sdpa_kernel(backends, set_priority=True))
        matmul = torch.backends.cuda.matmul
        stack.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
        matmul.allow_tf32 = tf32
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)
        yield


class MicroBatchSize:
    """A halved size is kept in the scratch folder, for later jobs with the same GPUs."""

    def __init__(self, context: StepContext, *, trains: bool) -> None:
        self._context, self._path, self._trains = context, context.scratch / _FILE, trains
        self.rows = context.resources.micro_batch_size
        """None for a process's whole share of the batch."""
        if self._path.exists() and (kept := read_json(self._path))["found_with"] == self._setup():
            self.rows = context.measurements["micro_batch_size"] = kept["rows"]

    def halve(self, rows: int) -> None:
        """After a micro-batch of `rows` examples ran out of memory."""
        self.rows = self.half_of(rows)
        self._context.measurements["micro_batch_size"] = self.rows
        write_json(self._path, {"rows": self.rows, "found_with": self._setup()})

    def half_of(self, rows: int) -> int:
        context, half = self._context, math.ceil(rows / 2)
        if rows == 1:
            can_recompute = self._trains and not context.resources.activation_checkpointing
            hint = "add 'activation_checkpointing: true' to the profile's resources, "
            raise UserError(
                f"the GPU is out of memory with one example at a time. Free it of other programs, "
                f"{hint * can_recompute}or shorten the examples. If the weights fill it, "
                f"{weights_hint(context.resources, trains=self._trains)}"
            )
        # An error, since ranks other than 0 show nothing less.
        log.error(
            "%s: the GPU ran out of memory with %d examples at a time; going on with "
            "micro_batch_size %d", context.name, rows, half,
        )  # fmt: skip
        gc.collect()
        torch.cuda.empty_cache()
        return half

    def _setup(self) -> dict[str, object]:
        resources = self._context.resources
        gpu = torch.cuda.get_device_name() if resources.gpus else None
        return {"gpu": gpu, **resources.model_dump(mode="json", exclude=_NOT_ABOUT_MEMORY)}
