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

from makelm.study.flops import GATED_TYPES


@dataclass(frozen=True)
class Region:
    """A part of a layer that is divided, found by the names of its projections."""

    inward: tuple[str, ...]
    """In the order in which they run. Each process computes some of their outputs."""
    outward: str
    """Each process has some of its inputs, and the results are added up."""
    counts: tuple[str, ...] = ()
    """Attributes that count heads or their width."""
    fused: int = 1
    """How many projections lie side by side in an inward one."""


_LLAMA = (
    Region(("q_proj", "k_proj", "v_proj"), "o_proj"),
    Region(("gate_proj", "up_proj"), "down_proj"),
)
_T5 = (
    Region(("q", "k", "v"), "o", ("n_heads", "inner_dim")),
    Region(("wi",), "wo"),
    Region(("wi_0", "wi_1"), "wo"),
)
_GPT2 = (
    Region(("c_attn",), "c_proj", ("num_heads", "split_size"), fused=3),
    Region(("c_fc",), "c_proj"),
)
_REGIONS = {"gpt2": _GPT2, "t5": _T5, "mt5": _T5} | dict.fromkeys(GATED_TYPES, _LLAMA)


@dataclass(frozen=True)
class Cut:
    """How a weight, or a moment of its shape, is divided."""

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


def divide_layers(model: Any, mesh: DeviceMesh) -> dict[nn.Parameter, Cut]:
    """Change the model in place, and return the weights that were cut."""
    cuts: dict[nn.Parameter, Cut] = {}
    for module in list(model.modules()):
        children = dict(module.named_children())
        for region in _REGIONS[model.config.model_type]:
            if {*region.inward, region.outward} <= children.keys():
                cuts |= _divide_region(module, region, mesh)
        if table := children.get("relative_attention_bias"):  # T5's, with a column for each head.
            cuts[table.weight] = Cut(mesh, 1)
    for weight, cut in cuts.items():
        weight.data = cut.own(weight.data)
    return cuts


def _divide_region(module: nn.Module, region: Region, mesh: DeviceMesh) -> dict[nn.Parameter, Cut]:
    cuts: dict[nn.Parameter, Cut] = {}
    for name in region.inward:
        inward = _Inward(getattr(module, name), mesh, opens=name == region.inward[0])
        setattr(module, name, inward)
        cuts[inward.weight] = Cut(mesh, inward.output_dim, region.fused)
        if inward.bias is not None:
            cuts[inward.bias] = Cut(mesh, 0, region.fused)
    outward = _Outward(getattr(module, region.outward), mesh)
    setattr(module, region.outward, outward)
    cuts[outward.weight] = Cut(mesh, 1 - outward.output_dim)
    for name in region.counts:
        setattr(module, name, getattr(module, name) // mesh.size())
    return cuts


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


class _Inward(_Projection):
    def __init__(self, original: Any, mesh: DeviceMesh, *, opens: bool) -> None:
        super().__init__(original, mesh)
        self._opens = opens

    def forward(self, values: Tensor) -> Tensor:
        if self._opens and self.training:
            # Within a region each process needs its own dropout draws, and outside it the same.
            self._reseed(int(torch.randint(2**62, ())) + self._offset)
        shared = DTensor.from_local(values, self._mesh, [Replicate()])
        return self._project(shared.to_local(grad_placements=[Partial()]), self.bias)


class _Outward(_Projection):
    def forward(self, values: Tensor) -> Tensor:
        if self.training:
            self._reseed(torch.initial_seed() - self._offset)
        share = DTensor.from_local(self._project(values, None), self._mesh, [Partial()])
        total = share.redistribute(placements=[Replicate()]).to_local()
        return total if self.bias is None else total + self.bias.to(total.dtype)
