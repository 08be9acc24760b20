"""Data parallelism on torch's DDP: every process holds the whole model and optimizer."""

import functools
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from makelm.store.context import StepContext
from makelm.study.training import Training
from makelm.training.objective import Batch, Tensors
from makelm.training.parallel.replicas import Replicas, only_sums


class Ddp(Replicas):
    def _prepare(self, context: StepContext, training: Training) -> None:
        super()._prepare(context, training)
        _use_up_warning(self._host_group)
        # Some models leave weights out of a pass, which must then get no gradient and no decay.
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


@functools.cache
def _use_up_warning(host_group: Any) -> None:
    """DDP warns, once in a process, if its search finds no unused weight. That comes from C++, past
    Python's filters, and a higher log level would hide NCCL's warnings too. So a dummy draws it."""
    dummy = DistributedDataParallel(
        torch.nn.PReLU(), process_group=host_group, find_unused_parameters=True
    )
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        output = dummy(torch.ones(1))
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    output.backward()  # The pass isn't over, for DDP, until its gradients are reduced.
