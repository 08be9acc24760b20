"""Faster forward passes over the modules of transformers' models, with the same outputs."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from makelm.models.attention import Packing, attention
from makelm.models.folders import HfModel
from makelm.planning.architectures import architecture_of
from makelm.plugins import load_function

_TAKE_ADDITIVE_MASKS = {
    "albert", "camembert", "distilbert", "electra", "mt5", "roberta", "t5", "xlm-roberta",
}  # fmt: skip


class FastPath:
    def applies(self, config: Any) -> bool:
        raise NotImplementedError


class EncoderPath(FastPath):
    def masked_states(self, model: Any, ids: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        """A masked LM's input to its output embeddings, at `slots` of the flattened `positions`."""
        raise NotImplementedError

    def classify(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """A sequence classifier's logits."""
        raise NotImplementedError

    def token_logits(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """A tagger's, or an answer's start and end: (batch, length, outputs)."""
        raise NotImplementedError


class Seq2SeqPath(FastPath):
    decoder: Any
    """A class like `CausalDecoder`."""


class CausalPath(FastPath):
    """A layer at a time. It calls each projection as a module and counts heads by the width that
    comes out, so it also runs layers that are divided among processes."""

    def blocks(self, body: Any) -> nn.ModuleList:
        raise NotImplementedError

    def block(self, body: Any, block: Any, states: Tensor, packing: Packing | None) -> Tensor:
        raise NotImplementedError

    def final_norm(self, body: Any) -> nn.Module:
        raise NotImplementedError

    def add_positions(self, body: Any, embedded: Tensor, packing: Packing | None = None) -> Tensor:
        return embedded

    def run_block(
        self, body: Any, block: Any, states: Tensor, packing: Packing | None = None
    ) -> Tensor:
        arguments = (body, block, states, packing)
        if block.gradient_checkpointing and block.training:
            recomputed: Tensor = checkpoint(self.block, *arguments, use_reentrant=False)
            return recomputed
        return self.block(*arguments)


P = TypeVar("P", bound=FastPath)


def has_own_code(model: Any) -> bool:
    """By its class, since a derived one may keep the stock config."""
    return not type(model).__module__.startswith("transformers.")


def fast_path(model: Any, kind: type[P]) -> P | None:
    """Never for a model with code of its own, which a fast path would skip."""
    name = architecture_of(model.config.model_type).fast_path
    path = load_function(name)() if name and not has_own_code(model) else None
    return path if isinstance(path, kind) and path.applies(model.config) else None


def positions_of(states: Tensor, packing: Packing | None) -> Tensor:
    if packing:
        return packing.positions
    return torch.arange(states.shape[1], device=states.device)[None]


def split_heads(values: Tensor, head_width: int) -> Tensor:
    return values.view(*values.shape[:2], -1, head_width).transpose(1, 2)


def attend(
    query: Tensor, key: Tensor, value: Tensor, rate: float, packing: Packing | None
) -> Tensor:
    if packing:
        return packing.attend(query, key, value, rate)
    return attention(query, key, value, None, rate, causal=True).transpose(1, 2).flatten(2)


def padding_mask(model: HfModel, used: Tensor) -> Tensor:
    """Given a (rows, length) mask, transformers would wait for the GPU to see if it has a zero."""
    if used.is_cuda and model.config.model_type in _TAKE_ADDITIVE_MASKS and not has_own_code(model):
        return additive(model, used[:, None] > 0)
    return used


def additive(model: HfModel, allowed: Tensor) -> Tensor:
    """From (rows, queries, keys) truth values. CUDA's kernels want it in the queries' type."""
    return torch.where(allowed, 0.0, -torch.inf).to(model.dtype)[:, None]


def rotate(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = values.chunk(2, -1)
    return values * cos[:, None] + torch.cat((-second, first), -1) * sin[:, None]
