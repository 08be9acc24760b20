"""What all engines of several processes share: copies of the model that divide each batch."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import distributed

from makelm.store.context import StepContext
from makelm.study.training import Precision, Training
from makelm.training.engine import Collate, Engine, add_sums, count
from makelm.training.objective import Batch, Objective, Tensors
from makelm.training.prefetch import Parts

T = TypeVar("T")


@functools.cache
def _host_group() -> Any:
    """Counts and decisions go over gloo, so that they never wait for a GPU."""
    return None if distributed.get_backend() == "gloo" else distributed.new_group(backend="gloo")


class Replicas(Engine):
    """As it stands it only evaluates; subclasses train."""

    def __init__(
        self,
        context: StepContext,
        objective: Objective,
        precision: Precision,
        training: Training | None = None,
    ) -> None:
        self.rank, self.num_ranks = distributed.get_rank(), distributed.get_world_size()
        self._ranks_per_copy = context.resources.model_ranks if training else 1
        self._copy, self._place = divmod(self.rank, self._ranks_per_copy)
        self._num_copies = self.num_ranks // self._ranks_per_copy
        self.draws_rank = self.rank
        self._speaks_for_copy = self._place == self._ranks_per_copy - 1
        """Of the ranks that hold one copy, the last reports its results."""
        self._host_group = _host_group()
        super().__init__(context, objective, precision, training)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.num_ranks
        distributed.all_gather_object(values, value, self._host_group)
        return values

    def agree(self, value: T) -> T:
        values = [value]
        distributed.broadcast_object_list(values, 0, self._host_group)
        return values[0]

    def highest(self, value: int) -> int:
        return self._reduce(value, distributed.ReduceOp.MAX)

    def _parts(self, samples: Sequence[int]) -> Parts:
        # Every pass is a collective, so a copy that has run out repeats a sample, weightless.
        own = self._split(samples[self._copy :: self._num_copies], self._micro_batch_size)
        return own + [samples[:1]] * (self._num_passes(len(samples)) - len(own))

    def _num_passes(self, num_samples: int) -> int:
        largest_share = math.ceil(num_samples / self._num_copies)
        return math.ceil(largest_share / (self._micro_batch_size or largest_share))

    def _accumulate(self, batches: list[Batch], num_samples: int) -> Tensors:
        share = range(self._copy, num_samples, self._num_copies)
        real = batches[: len(self._split(share, self._micro_batch_size))]
        targets = sum(batch.num_targets for batch in real) * self._speaks_for_copy
        num_targets = max(1, self._reduce(targets, distributed.ReduceOp.SUM))
        weights = [(index < len(real)) / num_targets for index in range(len(batches))]
        sums = count(real)
        for outputs in self._passes(batches, weights)[: len(real)]:
            add_sums(sums, outputs)
        return sums if self._speaks_for_copy else {}

    def _passes(self, batches: list[Batch], weights: list[float]) -> list[Tensors]:
        """Take the gradient of the weighted losses of all copies. Returns each batch's sums."""
        raise NotImplementedError

    def _evaluate(
        self, samples: Sequence[int], collate: Collate, names: Sequence[str], batch_size: int
    ) -> list[Tensors]:
        size = self._micro_batch_size or math.ceil(batch_size / self._num_copies)
        parts, copies = self._split(samples, size), self._num_copies
        own = {}
        for index in range(self._copy, math.ceil(len(parts) / copies) * copies, copies):
            is_real = index < len(parts)
            outputs = self._forward(collate(parts[index] if is_real else samples[:1]))
            if is_real and self._speaks_for_copy:
                # A view would be sent with all that it is a view of.
                own[index] = {name: outputs[name].to("cpu", copy=True) for name in names}
        everyone = {index: rows for found in self.gather(own) for index, rows in found.items()}
        return [everyone[index] for index in range(len(parts))]

    def _reduce(self, value: int, operation: Any) -> int:
        tensor = torch.tensor([int(value)])
        distributed.all_reduce(tensor, operation, self._host_group)
        return int(tensor)


def only_sums(outputs: Tensors) -> Tensors:
    return {name: value.detach() for name, value in outputs.items() if value.ndim == 0}
