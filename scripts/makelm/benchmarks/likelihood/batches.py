"""Passes as tensors.

A batch names the `slots` of its flattened positions that are scored. Each target has its token in
`labels`, and in `rows` which of the slots predicts it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from makelm.benchmarks.likelihood.passes import Ids, Pass
from makelm.models.attention import Packing
from makelm.training.objective import Batch, Tensors


def row_batch(passes: Sequence[Pass]) -> Batch:
    """It needs no mask: in a causal LM no token sees the padding after it."""
    ids = _padded([one.ids for one in passes])
    return _batch(passes, _starts(ids), input_ids=ids)


def masked_batch(passes: Sequence[Pass], mask_id: int) -> Batch:
    """Of passes of one length."""
    positions = torch.tensor([[one.targets[0].position] for one in passes])
    ids = torch.tensor([one.ids for one in passes]).scatter_(1, positions, mask_id)
    return _batch(passes, _starts(ids), input_ids=ids, positions=positions)


def seq2seq_batch(passes: Sequence[Pass]) -> Batch:
    """The decoder has a row for each branch, and `owners` says whose context it reads."""
    branches = [branch for one in passes for branch in one.branches]
    batch = _batch(
        passes,
        [0, *accumulate(len(one.targets) for one in passes)][:-1],
        input_ids=_padded([one.ids for one in passes]),
        mask=_padded([[1] * len(one.ids) for one in passes]),
        owners=torch.tensor([n for n, one in enumerate(passes) for _ in one.branches]),
        decoded=_padded(branches),
    )
    is_real = _padded([[1] * len(branch) for branch in branches]).flatten()
    batch.tensors["slots"] = is_real.nonzero()[:, 0]
    return batch


def tree_batch(passes: Sequence[Pass]) -> Batch:
    sizes = [len(one.ids) for one in passes]
    starts, width = [0, *accumulate(sizes)][:-1], max(sizes)
    return _batch(
        passes,
        starts,
        input_ids=torch.tensor([[token for one in passes for token in one.ids]]),
        depths=torch.tensor([[depth for one in passes for depth in one.depths]]),
        ends=_padded([_subtree_ends(one.depths) for one in passes], width),
        spread=_padded([range(at, at + size) for at, size in zip(starts, sizes, strict=True)]),
        kept=torch.cat([row * width + torch.arange(size) for row, size in enumerate(sizes)]),
    )


@dataclass(frozen=True)
class Trees(Packing):
    """Prefix trees, end to end in one row. Only attention pads them, to a row each.

    `segments` has the tokens of each such row, and `bounds` where each token is among those.
    """

    allowed: Tensor

    @classmethod
    def of(cls, batch: Tensors) -> "Trees":
        return cls(batch["depths"], batch["spread"], batch["kept"], _ancestry(batch["ends"]))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rate: float) -> Tensor:
        query, key, value = (
            part[0].transpose(0, 1)[self.segments].transpose(1, 2) for part in (query, key, value)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, self.allowed)
        return mixed.transpose(1, 2).flatten(2).flatten(0, 1)[self.bounds][None]


def _subtree_ends(depths: Ids) -> Ids:
    """In depth-first order, a token's descendants are all that follow it up to there."""
    ends: Ids = [len(depths)] * len(depths)
    path: Ids = []
    for place, depth in enumerate(depths):
        for closed in path[depth:]:
            ends[closed] = place
        path[depth:] = [place]
    return ends


def _ancestry(ends: Tensor) -> Tensor:
    """(trees, 1, length, length): each token sees itself and its ancestors."""
    places = torch.arange(ends.shape[1], device=ends.device)[:, None]
    return (places < ends[:, None]).tril()[:, None]


def _batch(passes: Sequence[Pass], starts: Sequence[int], **inputs: Tensor) -> Batch:
    """`starts` are where the passes begin among the flattened positions."""
    placed = [
        (start + target.position, target.token)
        for start, one in zip(starts, passes, strict=True)
        for target in one.targets
    ]
    places, labels = torch.tensor(placed).T
    slots, rows = places.unique(return_inverse=True)
    tensors = inputs | {"slots": slots, "rows": rows, "labels": labels.contiguous()}
    return Batch(tensors, len(labels), sum(map(len, passes)))


def _padded(rows: Sequence[Sequence[int]], filler: int = 0) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[filler] * (width - len(row))] for row in rows])


def _starts(padded: Tensor) -> range:
    return range(0, padded.numel(), padded.shape[1])
