"""The causal-LM objective: each position predicts the next token."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from makelm.errors import UserError
from makelm.models import gpt
from makelm.models.folders import HfModel
from makelm.models.head_loss import HeadLoss
from makelm.training.objective import Objective, Tensors


class CausalLm(Objective):
    """A batch has `input_ids` and `labels`, and `scored` if only some positions count.

    All three are (rows, length). With a `head_loss`, the model can also be run in its parts:
    `embed`, `run_block` for each of `blocks`, and `head`.
    """

    def __init__(self, model: HfModel) -> None:
        super().__init__(model)
        self.head_loss = (
            HeadLoss(model.get_output_embeddings()) if gpt.has_fast_path(model.config) else None
        )
        if not self.head_loss:
            refuse_looking_ahead(model)

    @property
    def blocks(self) -> nn.ModuleList:
        return gpt.blocks(self.model.base_model)

    def embed(self, batch: Tensors) -> Tensor:
        return gpt.embed(self.model.base_model, batch["input_ids"])

    def run_block(self, block: nn.Module, states: Tensor) -> Tensor:
        arguments = (self.model.base_model, block, states)
        if block.gradient_checkpointing and block.training:
            recomputed: Tensor = checkpoint(gpt.run_block, *arguments, use_reentrant=False)
            return recomputed
        return gpt.run_block(*arguments)

    def head(self, states: Tensor, batch: Tensors) -> Tensors:
        assert self.head_loss
        normed = gpt.final_norm(self.model.base_model, _scored(states, batch))
        loss, each = self.head_loss(normed, _scored(batch["labels"], batch))
        return _outputs(loss, each, batch)

    def forward(self, batch: Tensors) -> Tensors:
        if self.head_loss:
            states = self.embed(batch)
            for block in self.blocks:
                states = self.run_block(block, states)
            return self.head(states, batch)
        logits = _scored(self.model(input_ids=batch["input_ids"], use_cache=False).logits, batch)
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


def refuse_looking_ahead(model: HfModel) -> None:
    """transformers also loads encoders as causal LMs, and their loss would look splendid."""
    was_training = model.training
    model.eval()
    # A gradient is exactly zero where nothing flows, while outputs may differ by rounding.
    embedded: list[Tensor] = []

    def keep(_: nn.Module, __: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with model.get_input_embeddings().register_forward_hook(keep), torch.enable_grad():
        logits = model(
            input_ids=torch.arange(4, 8, device=model.device)[None], use_cache=False
        ).logits
        (slopes,) = torch.autograd.grad(logits[0, 0].logsumexp(-1), embedded[0])
    model.train(was_training)
    if slopes.flatten(0, -2)[1:].any():
        raise UserError(
            f"this '{model.config.model_type}' model sees the tokens that it is to predict, "
            "so it is no causal LM. Use a decoder, such as 'gpt2' or 'llama'."
        )
