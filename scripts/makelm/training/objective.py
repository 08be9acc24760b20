"""What the loop trains on: a loss module, and a data loader whose batches a thread makes ahead."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from makelm.models.folders import HfModel
from makelm.planning.flops import Flops

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Batch:
    tensors: Tensors
    num_targets: int
    """What the summed loss is divided by, once added up over the whole update."""
    num_tokens: int


class LossModule(nn.Module):
    """A Hugging Face model with a loss.

    `forward(tensors)` returns `loss`, summed over the batch's targets. Its other single numbers
    are sums too, and are logged; values with a row for each example serve evaluation.
    """

    fixed_shapes = False
    """Whether all batches of training have rows of one length."""
    path: Any = None
    """The model's `FastPath`, if it takes one."""

    def __init__(self, model: HfModel) -> None:
        super().__init__()
        self.model = model

    def flops(self, settings: Any) -> Flops | None:
        """None where they can't be counted: a guess would pass for a measurement."""
        return None

    def targets(self, batch: Tensors) -> Tensor:
        """For a user's loss: the token to predict from each position of `input_ids`, or -100."""
        return batch["labels"]

    def begin_update(self, position: float, length: float) -> None:
        """Called before each update, with the run's progress in steps or hours."""


class DataLoader(ABC):
    """Batches as pure functions of the seed and the step, so that a run can resume anywhere."""

    steps_per_epoch: float
    tokens_per_step: float

    @abstractmethod
    def samples(self, step: int) -> Sequence[int]:
        """The samples of one update, over all processes."""

    @abstractmethod
    def collate(self, samples: Sequence[int]) -> Batch: ...


Collate = Callable[[Sequence[int]], Batch]
Parts = Sequence[Sequence[int]]
"""The samples of each micro-batch."""


class Prefetcher:
    """All collating goes through its one thread, so a feed never runs twice at once."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = torch.cuda.current_device() if device.type == "cuda" else None
        self._thread = ThreadPoolExecutor(1, "prefetch")
        self._expected: list[tuple[list[list[int]], Collate, Future[list[Batch]]]] = []

    def expect(self, parts: Parts, collate: Collate) -> None:
        made = self._thread.submit(self._make, parts, collate)
        self._expected = [*self._expected[-1:], (_lists(parts), collate, made)]

    def take(self, parts: Parts, collate: Collate) -> list[Batch]:
        for expected, its_collate, made in self._expected:
            if its_collate == collate and expected == _lists(parts):
                return made.result()
        return self._thread.submit(self._make, parts, collate).result()

    def rest(self) -> None:
        """Wait until the thread is idle."""
        wait([made for *_, made in self._expected])

    def _make(self, parts: Parts, collate: Collate) -> list[Batch]:
        batches = [collate(part) for part in parts]
        if self._gpu is None:
            return batches
        # Only from pinned memory does a copy leave the host free. A new thread starts on GPU 0.
        with torch.cuda.device(self._gpu):
            return [
                replace(batch, tensors={name: t.pin_memory() for name, t in batch.tensors.items()})
                for batch in batches
            ]


def _lists(parts: Parts) -> list[list[int]]:
    return [list(part) for part in parts]
