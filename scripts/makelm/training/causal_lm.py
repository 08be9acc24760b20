"""The causal-LM objective: each position predicts the next token."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from makelm.models.configs import shape_of
from makelm.models.fast_paths import CausalPath, fast_path
from makelm.models.folders import HfModel
from makelm.models.head_loss import HeadLoss
from makelm.models.probes import count_flops, logits_of, refuse_looking_ahead
from makelm.planning.flops import Flops, decoder_flops
from makelm.training.objective import LossModule, Tensors


class CausalLm(LossModule):
    """A batch has `input_ids` and `labels`, and `scored` if only some positions count.

    All three are (rows, length). With a `head_loss`, the model can also be run in its parts:
    `embed`, `run_block` for each of `blocks`, and `head`.
    """

    fixed_shapes = True

    def __init__(self, model: HfModel) -> None:
        super().__init__(model)
        self.path = fast_path(model, CausalPath)
        self.head_loss = HeadLoss(model.get_output_embeddings()) if self.path else None
        if not self.head_loss:
            refuse_looking_ahead(model)

    def flops(self, settings: Any) -> Flops | None:
        if not self.head_loss:
            return count_flops(self.model, settings.sequence_length)
        return decoder_flops(shape_of(self.model.config), settings.sequence_length)

    @property
    def blocks(self) -> nn.ModuleList:
        return cast(nn.ModuleList, self.path.blocks(self.model.base_model))

    def embed(self, batch: Tensors) -> Tensor:
        embedded = self.model.get_input_embeddings()(batch["input_ids"])
        return cast(Tensor, self.path.add_positions(self.model.base_model, embedded))

    def run_block(self, block: nn.Module, states: Tensor) -> Tensor:
        return cast(Tensor, self.path.run_block(self.model.base_model, block, states))

    def head(self, states: Tensor, batch: Tensors) -> Tensors:
        assert self.head_loss is not None
        normed = self.path.final_norm(self.model.base_model)(_scored(states, batch))
        loss, each = self.head_loss(normed, _scored(batch["labels"], batch))
        return _outputs(loss, each, batch)

    def forward(self, batch: Tensors) -> Tensors:
        if self.head_loss:
            states = self.embed(batch)
            for block in self.blocks:
                states = self.run_block(block, states)
            return self.head(states, batch)
        logits = _scored(logits_of(self.model, input_ids=batch["input_ids"]), batch)
        labels = _scored(batch["labels"], batch)
        each = functional.cross_entropy(logits.float(), labels, reduction="none")
        return _outputs(each.sum(), each.detach(), batch)


def _scored(values: Tensor, batch: Tensors) -> Tensor:
    return values[batch["scored"]] if "scored" in batch else values.flatten(0, 1)


def _outputs(loss: Tensor, each: Tensor, batch: Tensors) -> Tensors:
    if "scored" in batch:
        scored = batch["scored"]
        by_token = each.new_zeros(scored.shape).masked_scatter_(scored, each)
    else:
        by_token = each.view_as(batch["labels"])
        scored = torch.ones_like(by_token, dtype=torch.bool)
    return {
        "loss": loss,
        "token_loss": by_token,
        "example_loss": by_token.sum(1),
        "example_targets": scored.sum(1),
    }
