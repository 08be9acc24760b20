"""Data parallelism on torch's DDP: every process holds the whole model and optimizer."""

from contextlib import nullcontext

from torch.nn.parallel import DistributedDataParallel

from makelm.store.context import StepContext
from makelm.study.training import Training
from makelm.training.objective import Batch, Tensors
from makelm.training.parallel.replicas import Replicas, only_sums


class Ddp(Replicas):
    def _prepare(self, context: StepContext, training: Training) -> None:
        super()._prepare(context, training)
        self._trainer = self._wrapped = DistributedDataParallel(
            self.objective, find_unused_parameters=True, forward_sync_buffers=False,
            gradient_as_bucket_view=True,
        )  # fmt: skip

    def _passes(self, batches: list[Batch], weights: list[float]) -> list[Tensors]:
        sums = []
        for number, (batch, weight) in enumerate(zip(batches, weights, strict=True), 1):
            with nullcontext() if number == len(batches) else self._wrapped.no_sync():
                with self.autocast():
                    outputs = self._trainer(self._on_device(batch))
                # DDP takes the mean over the processes.
                self._scaler.scale(outputs["loss"] * (weight * self.num_ranks)).backward()  # type: ignore[no-untyped-call]
            sums.append(only_sums(outputs))
        return sums
