"""Makes the next update's batches in a thread, while the GPU works on this one."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

import torch

from makelm.training.objective import Batch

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
        # Only from pinned memory does a copy leave the host free. A new thread starts on card 0.
        with torch.cuda.device(self._gpu):
            return [
                replace(batch, tensors={name: t.pin_memory() for name, t in batch.tensors.items()})
                for batch in batches
            ]


def _lists(parts: Parts) -> list[list[int]]:
    return [list(part) for part in parts]
