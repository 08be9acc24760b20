"""Data parallelism on torch's DDP: every process holds the whole model and optimizer."""

from contextlib import nullcontext

from torch.nn.parallel import DistributedDataParallel

from makelm.store.context import StepContext
from makelm.study.training import Training
from makelm.training.objective import Batch, Tensors
from makelm.training.parallel.replicas import Replicas


class Ddp(Replicas):
    def _prepare(self, context: StepContext, training: Training) -> None:
        super()._prepare(context, training)
        self._wrapped = DistributedDataParallel(
            self.objective, find_unused_parameters=True, broadcast_buffers=False
        )

    def _pass(self, batch: Batch, weight: float, *, is_last: bool) -> Tensors:
        with nullcontext() if is_last else self._wrapped.no_sync():
            with self.autocast():
                outputs: Tensors = self._wrapped(self._on_device(batch))
            # DDP takes the mean over the processes.
            self._scaler.scale(outputs["loss"] * (weight * self.num_ranks)).backward()  # type: ignore[no-untyped-call]
        return outputs
