"""What the loop trains on: an objective, and a feed of its batches."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from makelm.models.folders import HfModel

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Batch:
    tensors: Tensors
    num_targets: int
    """What the summed loss is divided by, once added up over the whole update."""
    num_tokens: int


class Objective(nn.Module):
    """A Hugging Face model with a loss.

    `forward(tensors)` returns `loss`, summed over the batch's targets. Its other single numbers
    are sums too, and are logged; values with a row for each example serve evaluation.
    """

    def __init__(self, model: HfModel) -> None:
        super().__init__()
        self.model = model

    def begin_update(self, position: float, length: float) -> None:
        """Called before each update, with the run's progress in steps or hours."""


class Feed(ABC):
    """Batches as pure functions of the seed and the step, so that a run can resume anywhere."""

    steps_per_epoch: float
    tokens_per_step: float

    @abstractmethod
    def samples(self, step: int) -> Sequence[int]:
        """The samples of one update, over all processes."""

    @abstractmethod
    def collate(self, samples: Sequence[int]) -> Batch: ...
