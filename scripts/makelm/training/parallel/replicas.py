"""Copies of the model that divide each batch: what all parallel engines share, and DDP."""

import functools
import math
import os
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from makelm.config.training import Precision, Training
from makelm.store.context import StepContext
from makelm.store.time_limits import Restart
from makelm.training.engine import Collate, Engine, add_sums, count
from makelm.training.objective import Batch, LossModule, Parts, Tensors

T = TypeVar("T")


@functools.cache
def _host_group() -> Any:
    """Counts and decisions go over gloo, so that they never wait for a GPU."""
    return None if distributed.get_backend() == "gloo" else distributed.new_group(backend="gloo")


class Replicas(Engine):
    """This class only evaluates; subclasses train."""

    def __init__(
        self,
        context: StepContext,
        objective: LossModule,
        precision: Precision,
        training: Training | None = None,
    ) -> None:
        self.rank, self.num_ranks = distributed.get_rank(), distributed.get_world_size()
        self._ranks_per_replica = context.resources.model_ranks if training else 1
        self._replica, self._rank_in_replica = divmod(self.rank, self._ranks_per_replica)
        self._num_replicas = self.num_ranks // self._ranks_per_replica
        self.rng_rank = self.rank
        self._reports_results = self._rank_in_replica == self._ranks_per_replica - 1
        """Of the ranks that hold one replica, the last reports its results."""
        self._host_group = _host_group()
        super().__init__(context, objective, precision, training)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.num_ranks
        distributed.all_gather_object(values, value, self._host_group)
        return values

    def broadcast(self, value: T) -> T:
        values = [value]
        distributed.broadcast_object_list(values, 0, self._host_group)
        return values[0]

    def all_reduce_max(self, value: int) -> int:
        return self._reduce(value, distributed.ReduceOp.MAX)

    def _parts(self, samples: Sequence[int]) -> Parts:
        # Every pass is a collective, so a replica with no data left repeats a sample at weight 0.
        own = self._split(samples[self._replica :: self._num_replicas], self._micro_batch.rows)
        return own + [samples[:1]] * (self._num_passes(len(samples)) - len(own))

    def _num_passes(self, num_samples: int) -> int:
        largest_share = math.ceil(num_samples / self._num_replicas)
        return math.ceil(largest_share / (self._micro_batch.rows or largest_share))

    def _accumulate(self, batches: list[Batch], num_samples: int) -> Tensors:
        share = range(self._replica, num_samples, self._num_replicas)
        real = batches[: len(self._split(share, self._micro_batch.rows))]
        targets = sum(batch.num_targets for batch in real) * self._reports_results
        num_targets = max(1, self._reduce(targets, distributed.ReduceOp.SUM))
        weights = [(index < len(real)) / num_targets for index in range(len(batches))]
        sums = count(real)
        for outputs in self._passes(batches, weights)[: len(real)]:
            add_sums(sums, outputs)
        return sums if self._reports_results else {}

    def _retry_update(self, num_samples: int) -> None:
        """The other ranks wait in a collective, which can't be cancelled."""
        share = math.ceil(num_samples / self._num_replicas)
        self._micro_batch.halve(min(self._micro_batch.rows or share, share))
        raise Restart

    def _passes(self, batches: list[Batch], weights: list[float]) -> list[Tensors]:
        """Take the gradient of the weighted losses of all replicas. Returns each batch's sums."""
        raise NotImplementedError

    def _evaluate(
        self, samples: Sequence[int], collate: Collate, names: Sequence[str], batch_size: int
    ) -> list[Tensors]:
        size = self._micro_batch.rows or math.ceil(batch_size / self._num_replicas)
        parts, replicas = self._split(samples, size), self._num_replicas
        own = {}
        for index in range(self._replica, math.ceil(len(parts) / replicas) * replicas, replicas):
            is_real = index < len(parts)
            outputs = self._score(parts[index] if is_real else samples[:1], collate, names)
            if is_real and self._reports_results:
                own[index] = {name: values.cpu() for name, values in outputs.items()}
        everyone = {index: rows for found in self.gather(own) for index, rows in found.items()}
        return [everyone[index] for index in range(len(parts))]

    def _reduce(self, value: int, operation: Any) -> int:
        tensor = torch.tensor([int(value)])
        distributed.all_reduce(tensor, operation, self._host_group)
        return int(tensor)


def only_sums(outputs: Tensors) -> Tensors:
    return {name: value.detach() for name, value in outputs.items() if value.ndim == 0}


class Ddp(Replicas):
    def _prepare(self, context: StepContext, training: Training) -> None:
        super()._prepare(context, training)
        _silence_unused_warning(self._host_group)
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
def _silence_unused_warning(host_group: Any) -> None:
    """DDP warns, once in a process, if its search finds no unused weight. That comes from C++, past
    Python's filters, and a higher log level would hide NCCL's warnings too. A dummy triggers it."""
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
