"""Runs an objective on hardware. This engine is one process; others override its methods."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

from makelm.errors import UserError
from makelm.models.products import fast_products, has_fast_products
from makelm.store.context import StepContext
from makelm.study.training import Precision, Training
from makelm.training.objective import Batch, Feed, Objective, Tensors
from makelm.training.optimizers import make_optimizer
from makelm.training.prefetch import Collate as Collate
from makelm.training.prefetch import Parts, Prefetcher

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The weight itself and Adam's two moments.
_BYTES_PER_WEIGHT = 12


def resolve_precision(precision: Precision, device: torch.device) -> str:
    if precision != "auto":
        return precision
    if device.type == "cpu":
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"


class Engine:
    rank = 0
    num_ranks = 1
    """All the processes of the job."""
    draws_rank = 0
    """Processes with the same number get the same dropout draws."""
    holds_part = False
    """Whether a process keeps only its own part of a checkpoint."""
    _trainer: Callable[[Tensors], Tensors]

    def __init__(
        self,
        context: StepContext,
        objective: Objective,
        precision: Precision,
        training: Training | None = None,
    ) -> None:
        """Without `training` the engine only evaluates."""
        self.device = torch.device("cuda" if context.resources.gpus else "cpu")
        self.precision = resolve_precision(precision, self.device)
        context.measurements["precision"] = self.precision
        is_eager_cpu = self.device.type == "cpu" and not context.resources.compile
        self._fast_products = is_eager_cpu and has_fast_products()
        if self._fast_products:
            context.measurements["products"] = "oneDNN"
        self.objective = objective
        self._micro_batch_size = context.resources.micro_batch_size
        self._trained = [weight for weight in objective.parameters() if weight.requires_grad]
        self.state_bytes = _BYTES_PER_WEIGHT * sum(weight.numel() for weight in self._trained)
        self._prefetcher = Prefetcher(self.device) if self.device.type == "cuda" else None
        if not training:
            objective.to(self.device)
            return
        if context.resources.activation_checkpointing:
            _checkpoint_activations(objective)
        self._clip = training.clip_grad_norm
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        self._prepare(context, training)
        if context.resources.compile:
            # Evaluation stays eager: its shapes differ, and each would be compiled anew.
            torch.compiler.reset()  # Earlier trials would use up the limit on recompiling.
            self._trainer = torch.compile(self._trainer)

    def _prepare(self, context: StepContext, training: Training) -> None:
        """Put the model on its device, and make the optimizer."""
        self.objective.to(self.device)
        self._optimizer = make_optimizer(self.objective, training, context.paths.get("optimizer"))
        self._trainer = self.objective

    @property
    def is_leader(self) -> bool:
        """Whether this is the one process that writes files."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, in the order of ranks."""
        return [value]

    def agree(self, value: T) -> T:
        """The leader's `value`, for decisions by the clock."""
        return value

    def highest(self, value: int) -> int:
        """The highest of all processes' values."""
        return value

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(
            self.device.type, DTYPES[self.precision], enabled=self.precision != "fp32"
        )

    def update(self, samples: Sequence[int], collate: Collate, learning_rate: float) -> Tensors:
        """One update on a global batch. Returns the objective's sums, `targets` and `tokens`."""
        parts, ahead = self._parts(samples), self._prefetcher
        batches = ahead.take(parts, collate) if ahead else [collate(part) for part in parts]
        with fast_products(self._fast_products):
            sums = self._accumulate(batches, len(samples))
        self._step(learning_rate)
        if ahead:
            ahead.rest()  # Between updates, hooks may use the feed.
        return sums

    def prefetch(self, feed: Feed, step: int) -> None:
        """On a GPU, start on the batches of a coming update."""
        if self._prefetcher:
            self._prefetcher.expect(self._parts(feed.samples(step)), feed.collate)

    def collect(
        self, samples: Sequence[int], collate: Collate, names: Sequence[str], batch_size: int
    ) -> Tensors:
        """The objective's outputs `names`, a row for each sample, without dropout or gradients."""
        was_training = self.objective.training
        self.objective.eval()
        with torch.no_grad(), fast_products(self._fast_products):
            parts = self._evaluate(samples, collate, names, batch_size)
        self.objective.train(was_training)
        return {name: torch.cat([part[name] for part in parts]).cpu() for name in names}

    def weights(self) -> Tensors:
        """The whole weights of `objective.model`. Every process must call this."""
        return dict(self.objective.model.state_dict())

    def state(self) -> dict[str, Any]:
        """All that resuming needs, in one form for every engine. Only the leader's is whole.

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
        return self._split(samples, self._micro_batch_size)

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
        if self._clip:
            self._scaler.unscale_(self._optimizer)
            torch.nn.utils.clip_grad_norm_(self._trained, self._clip, foreach=True)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()

    def _set_rate(self, learning_rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate

    def _evaluate(
        self, samples: Sequence[int], collate: Collate, names: Sequence[str], batch_size: int
    ) -> list[Tensors]:
        parts = self._split(samples, self._micro_batch_size or batch_size)
        outputs = (self._forward(collate(part)) for part in parts)
        return [{name: output[name] for name in names} for output in outputs]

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


def frozen_names(objective: Objective) -> set[str]:
    named = objective.named_parameters(remove_duplicate=False)
    return {name for name, parameter in named if not parameter.requires_grad}


def _checkpoint_activations(objective: Objective) -> None:
    models: list[Any] = [
        module
        for module in objective.modules()
        if getattr(type(module), "supports_gradient_checkpointing", False)
    ]
    if not models:
        cure = "Remove 'activation_checkpointing' from the profile's resources."
        raise UserError(f"{type(objective.model).__name__} can't checkpoint activations. {cure}")
    for model in models:
        model.activation_checkpointing_enable()
