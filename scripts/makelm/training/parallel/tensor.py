"""Tensor parallelism (Shoeybi et al., 2019): each process holds some of every layer's heads and
feed-forward width.

Weights stay plain tensors under their own names. DTensor does the communication where a divided
part of a layer begins and ends. Embeddings, norms and the output layer are whole on each process.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from makelm.planning.architectures import Region, architecture_of


@dataclass(frozen=True)
class Sharding:
    """How a weight, or an optimizer state of its shape, is sharded."""

    mesh: DeviceMesh
    dim: int
    fused: int = 1

    def own(self, whole: Tensor) -> Tensor:
        size, place = self.mesh.size(), self.mesh.get_local_rank()
        return torch.cat(whole.chunk(self.fused * size, self.dim)[place::size], self.dim)

    def whole(self, own: Tensor) -> Tensor:
        parts = [torch.empty_like(own) for _ in range(self.mesh.size())]
        distributed.all_gather(parts, own, self.mesh.get_group())
        by_projection = zip(*(part.chunk(self.fused, self.dim) for part in parts), strict=True)
        return torch.cat([piece for pieces in by_projection for piece in pieces], self.dim)


def shard_layers(model: Any, mesh: DeviceMesh) -> dict[nn.Parameter, Sharding]:
    """Change the model in place, and return the weights that were sharded."""
    shardings: dict[nn.Parameter, Sharding] = {}
    plan = architecture_of(model.config.model_type).tensor_plans[model.config.model_type]
    for module in list(model.modules()):
        children = dict(module.named_children())
        for region in plan:
            if {*region.inward, region.outward} <= children.keys():
                shardings |= _shard_region(module, region, mesh)
        if table := children.get("relative_attention_bias"):  # T5's, with a column for each head.
            shardings[table.weight] = Sharding(mesh, 1)
    for weight, sharding in shardings.items():
        weight.data = sharding.own(weight.data)
    return shardings


def _shard_region(
    module: nn.Module, region: Region, mesh: DeviceMesh
) -> dict[nn.Parameter, Sharding]:
    shardings: dict[nn.Parameter, Sharding] = {}
    for name in region.inward:
        inward = _ColumnParallel(getattr(module, name), mesh, opens=name == region.inward[0])
        setattr(module, name, inward)
        shardings[inward.weight] = Sharding(mesh, inward.output_dim, region.fused)
        if inward.bias is not None:
            shardings[inward.bias] = Sharding(mesh, 0, region.fused)
    outward = _RowParallel(getattr(module, region.outward), mesh)
    setattr(module, region.outward, outward)
    shardings[outward.weight] = Sharding(mesh, 1 - outward.output_dim)
    for name in region.counts:
        setattr(module, name, getattr(module, name) // mesh.size())
    return shardings


class _Projection(nn.Module):
    def __init__(self, original: Any, mesh: DeviceMesh) -> None:
        super().__init__()
        self.weight: nn.Parameter = original.weight
        self.bias: nn.Parameter | None = original.bias
        self.output_dim = 0 if isinstance(original, nn.Linear) else 1  # GPT-2's are transposed.
        self._mesh, self._offset = mesh, 1 + mesh.get_local_rank()

    def _project(self, values: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(values, self.weight.T if self.output_dim else self.weight, bias)

    def _reseed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)
        if self.weight.is_cuda:
            torch.cuda.manual_seed(seed)


class _ColumnParallel(_Projection):
    def __init__(self, original: Any, mesh: DeviceMesh, *, opens: bool) -> None:
        super().__init__(original, mesh)
        self._opens = opens

    def forward(self, values: Tensor) -> Tensor:
        if self._opens and self.training:
            # Within a region each process needs its own dropout masks, and outside it the same.
            self._reseed(int(torch.randint(2**62, ())) + self._offset)
        shared = DTensor.from_local(values, self._mesh, [Replicate()])
        return self._project(shared.to_local(grad_placements=[Partial()]), self.bias)


class _RowParallel(_Projection):
    def forward(self, values: Tensor) -> Tensor:
        if self.training:
            self._reseed(torch.initial_seed() - self._offset)
        share = DTensor.from_local(self._project(values, None), self._mesh, [Partial()])
        total = share.redistribute(placements=[Replicate()]).to_local()
        return total if self.bias is None else total + self.bias.to(total.dtype)
