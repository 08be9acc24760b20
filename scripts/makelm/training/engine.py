"""Runs an objective on hardware. This engine is one process; others override its methods."""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

import torch

from makelm.config.training import Precision, Training
from makelm.errors import UserError
from makelm.models.head_loss import fp32_heads
from makelm.models.matmuls import fast_matmuls, has_fast_matmuls
from makelm.models.out_of_memory import unless_out_of_memory
from makelm.store.context import StepContext
from makelm.training.gpu.updates import (
    MicroBatchSize,
    cuda_kernels,
    has_tensor_cores_for_bf16,
    require_room,
    round_fixed_weights,
)
from makelm.training.objective import Batch, DataLoader, LossModule, Parts, Prefetcher, Tensors
from makelm.training.objective import Collate as Collate
from makelm.training.optimizers import make_optimizer

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The weight itself and Adam's two moments.
_BYTES_PER_WEIGHT = 12
SKIPPED = "skipped_updates"
"""Among an update's sums in fp16: 1 if its gradients overflowed, so that it changed nothing."""
_LEFTOVER_BYTES = 2**28


def resolve_precision(precision: Precision, device: torch.device) -> str:
    if precision != "auto":
        return precision
    if device.type == "cpu":
        return "fp32"
    return "bf16" if has_tensor_cores_for_bf16() else "fp16"


class Engine:
    rank = 0
    num_ranks = 1
    """All the processes of the job."""
    rng_rank = 0
    """Seeds the RNG: processes with the same number get the same dropout masks."""
    is_sharded = False
    """Whether a process keeps only its own shard of a checkpoint."""
    _trainer: Callable[[Tensors], Tensors]
    _scored_rows: int | None = None

    def __init__(
        self,
        context: StepContext,
        objective: LossModule,
        precision: Precision,
        training: Training | None = None,
    ) -> None:
        """Without `training` the engine only evaluates."""
        self.device = torch.device("cuda" if context.resources.gpus else "cpu")
        self.precision = resolve_precision(precision, self.device)
        context.measurements["precision"] = self.precision
        context.measurements["parameters"] = sum(one.numel() for one in objective.parameters())
        is_eager_cpu = self.device.type == "cpu" and not context.resources.compile
        self._fast_matmuls = is_eager_cpu and has_fast_matmuls()
        if self._fast_matmuls:
            context.measurements["products"] = "oneDNN"
        self.objective, self._context = objective, context
        self._micro_batch = MicroBatchSize(context, trains=bool(training))
        self._micro_batch.rows = self.broadcast(self._micro_batch.rows)
        self._originals: dict[torch.nn.Parameter, torch.Tensor] = {}
        """Frozen weights in host memory, where the device has them rounded."""
        self._trained = [weight for weight in objective.parameters() if weight.requires_grad]
        self.state_bytes = _BYTES_PER_WEIGHT * sum(weight.numel() for weight in self._trained)
        self._prefetcher: Prefetcher | None = None
        self.uses_tf32 = False
        if self.device.type == "cuda":
            self._start_on_gpu(trains=bool(training))
        if not training:
            self._move_to_device(None)
            return
        if context.resources.activation_checkpointing:
            _checkpoint_activations(objective)
        self._clip = training.clip_grad_norm
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        self._prepare(context, training)
        if context.resources.compile:
            # Evaluation stays eager: its shapes differ, and each would be compiled anew.
            torch.compiler.reset()  # Earlier trials would use up the limit on recompiling.
            # Or dropout in recomputed layers would draw from generators that no update seeds.
            torch._functorch.config.graphsafe_rng_functionalization = False
            self._trainer = torch.compile(self._trainer)
            context.measurements["compiled"] = True

    def _start_on_gpu(self, *, trains: bool) -> None:
        if torch.cuda.memory_allocated() > _LEFTOVER_BYTES:
            gc.collect()  # Frees an earlier trial's model.
        torch.cuda.reset_peak_memory_stats()
        self._prefetcher = Prefetcher(self.device)
        wants_tf32 = trains and self.precision == "fp32" and self._context.resources.tf32
        if wants_tf32 and has_tensor_cores_for_bf16():
            self.uses_tf32 = self._context.measurements["tf32"] = True

    def _move_to_device(self, training: Training | None) -> None:
        if self.device.type == "cuda":
            dtype = DTYPES[self.precision]
            self._originals = round_fixed_weights(self.objective, dtype, trains=bool(training))
            require_room(self.objective, self._context.resources, training)
        self.objective.to(self.device)

    def _prepare(self, context: StepContext, training: Training) -> None:
        """Put the model on its device, and make the optimizer."""
        self._move_to_device(training)
        self._optimizer = make_optimizer(self.objective, training, context.paths.get("optimizer"))
        self._trainer = self.objective

    @property
    def is_rank_zero(self) -> bool:
        """Whether this is the one process that writes files."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, in the order of ranks."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Rank 0's `value`, for decisions that depend on the clock."""
        return value

    def all_reduce_max(self, value: int) -> int:
        """The maximum of all processes' values."""
        return value

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(
            self.device.type, DTYPES[self.precision], enabled=self.precision != "fp32"
        )

    def kernels(self, *, training: bool = False) -> AbstractContextManager[None]:
        """The choice of kernels for an update, or for scoring."""
        if self.device.type == "cpu":
            return fast_matmuls(self._fast_matmuls)
        return cuda_kernels(
            tf32=training and self.uses_tf32,
            fixed_shapes=training and self.objective.fixed_shapes,
            deterministic=self._context.resources.deterministic,
        )

    def update(self, samples: Sequence[int], collate: Collate, learning_rate: float) -> Tensors:
        """One update on a global batch. Returns the objective's sums, `targets` and `tokens`."""
        attempt = partial(self._take_gradients, samples, collate)
        while (sums := unless_out_of_memory(attempt)) is None:
            self._retry_update(len(samples))
        if self.precision == "fp16":
            sums[SKIPPED] = self._step_unless_overflowed(learning_rate) * self.is_rank_zero
        else:
            self._step(learning_rate)
        if self._prefetcher:
            self._prefetcher.rest()  # Between updates, hooks may use the data loader.
        return sums

    def record_peak_memory(self) -> None:
        """The most that any of the job's GPUs has held. Every process must call this."""
        if self.device.type == "cuda":
            peak = self.all_reduce_max(torch.cuda.max_memory_allocated())
            self._context.measurements["peak_gpu_memory_bytes"] = peak

    def prefetch(self, loader: DataLoader, step: int) -> None:
        """On a GPU, start on the batches of a coming update."""
        if self._prefetcher:
            self._prefetcher.expect(self._parts(loader.samples(step)), loader.collate)

    def collect(
        self, samples: Sequence[int], collate: Collate, names: Sequence[str], batch_size: int
    ) -> Tensors:
        """The objective's outputs `names`, a row for each sample, without dropout or gradients."""
        was_training = self.objective.training
        self.objective.eval()
        with torch.no_grad(), self.kernels(), fp32_heads(self.objective):
            parts = self._evaluate(samples, collate, names, batch_size)
        self.objective.train(was_training)
        self.record_peak_memory()
        return {name: torch.cat([part[name] for part in parts]).cpu() for name in names}

    def weights(self) -> Tensors:
        """The whole weights of `objective.model`. Every process must call this."""
        named = self.objective.model.state_dict(keep_vars=True)
        return {name: self._originals.get(value, value).detach() for name, value in named.items()}

    def state(self) -> dict[str, Any]:
        """All that resuming needs, in one form for every engine. Only rank 0's is complete.

        Frozen weights come from the starting model again.
        """
        frozen, weights = frozen_names(self.objective), self.objective.state_dict()
        return {
            "weights": {name: value for name, value in weights.items() if name not in frozen},
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        report = self.objective.load_state_dict(state["weights"], strict=False)
        assert not report.unexpected_keys, report
        self._optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def _parts(self, samples: Sequence[int]) -> Parts:
        """This process's micro-batches of an update."""
        return self._split(samples, self._micro_batch.rows)

    def _take_gradients(self, samples: Sequence[int], collate: Collate) -> Tensors:
        parts, ahead = self._parts(samples), self._prefetcher
        batches = ahead.take(parts, collate) if ahead else [collate(part) for part in parts]
        with self.kernels(training=True):
            return self._accumulate(batches, len(samples))

    def _retry_update(self, num_samples: int) -> None:
        """After running out of memory. It then goes as if the new size had been asked for."""
        self._optimizer.zero_grad()
        self._micro_batch.halve(min(self._micro_batch.rows or num_samples, num_samples))
        torch.manual_seed(torch.initial_seed())
        if self._context.resources.compile:
            torch.compiler.reset()  # Or the new size would be compiled as a varying one.

    def _accumulate(self, batches: list[Batch], num_samples: int) -> Tensors:
        """Leave the gradient of the update's mean loss in the weights, and return the sums."""
        sums, num_targets = count(batches), sum(batch.num_targets for batch in batches)
        for batch in batches:
            with self.autocast():
                outputs = self._trainer(self._on_device(batch))
            self._scaler.scale(outputs["loss"] / max(1, num_targets)).backward()  # type: ignore[no-untyped-call]
            add_sums(sums, outputs)
        return sums

    def _step(self, learning_rate: float) -> None:
        self._set_rate(learning_rate)
        self._clip_gradients()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()

    def _clip_gradients(self) -> None:
        if self._clip:
            self._scaler.unscale_(self._optimizer)
            torch.nn.utils.clip_grad_norm_(self._trained, self._clip, foreach=True)

    def _step_unless_overflowed(self, learning_rate: float) -> torch.Tensor:
        """Whether it overflowed, which shows in a lowered loss scale. Nothing is read back."""
        one = torch.ones((), device=self.device)
        before = self._scaler.scale(one)
        self._step(learning_rate)
        return self._scaler.scale(one) < before

    def _set_rate(self, learning_rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group.get("lr_scale", 1)

    def _evaluate(
        self, samples: Sequence[int], collate: Collate, names: Sequence[str], batch_size: int
    ) -> list[Tensors]:
        parts = self._split(samples, self._micro_batch.rows or batch_size)
        return [self._score(part, collate, names) for part in parts]

    def _score(self, part: Sequence[int], collate: Collate, names: Sequence[str]) -> Tensors:
        """In one forward pass, or in as many as fit in memory."""
        pieces, done = [], 0
        while done < len(part):
            piece = part[done : done + (self._scored_rows or len(part))]
            outputs = unless_out_of_memory(partial(self._forward, collate(piece)))
            if outputs is None:
                self._score_fewer(len(piece))
            else:
                pieces.append(outputs)
                done += len(piece)
        return {name: torch.cat([one[name] for one in pieces]) for name in names if pieces[0]}

    def _score_fewer(self, rows: int) -> None:
        """After running out of memory. Training keeps its own size."""
        self._scored_rows = self._micro_batch.half_of(rows)

    def _forward(self, batch: Batch) -> Tensors:
        with self.autocast():
            outputs: Tensors = self.objective(self._on_device(batch))
        return outputs

    def _on_device(self, batch: Batch) -> Tensors:
        return {
            name: value.to(self.device, non_blocking=True) for name, value in batch.tensors.items()
        }

    @staticmethod
    def _split(samples: Sequence[int], size: int | None) -> list[Sequence[int]]:
        size = size or max(1, len(samples))
        return [samples[start : start + size] for start in range(0, len(samples), size)]


def count(batches: Sequence[Batch]) -> Tensors:
    return {
        "targets": torch.tensor(sum(batch.num_targets for batch in batches)),
        "tokens": torch.tensor(sum(batch.num_tokens for batch in batches)),
    }


def add_sums(sums: Tensors, outputs: Tensors) -> None:
    for name, value in outputs.items():
        if value.ndim == 0:
            sums[name] = sums.get(name, 0) + value.detach()


def frozen_names(objective: LossModule) -> set[str]:
    named = objective.named_parameters(remove_duplicate=False)
    return {name for name, parameter in named if not parameter.requires_grad}


def _checkpoint_activations(objective: LossModule) -> None:
    models: list[Any] = [
        module
        for module in objective.modules()
        if getattr(type(module), "supports_gradient_checkpointing", False)
    ]
    if not models:
        hint = "Remove 'activation_checkpointing' from the profile's resources."
        raise UserError(f"{type(objective.model).__name__} can't checkpoint activations. {hint}")
    for model in models:
        model.activation_checkpointing_enable()
