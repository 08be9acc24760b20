"""The loss on answers, for causal LMs and encoder-decoders, with rows padded or packed."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from makelm.data.instructions.codec import Codec
from makelm.models import gpt
from makelm.models.folders import HfModel
from makelm.models.text_models import model_input
from makelm.training.causal_lm import refuse_looking_ahead
from makelm.training.instructions.batches import collate
from makelm.training.objective import Objective, Tensors


class Answering(Objective):
    """Takes the batches of `collate`. The output layer runs only where an answer is predicted."""

    def forward(self, batch: Tensors) -> Tensors:
        model, scored, slots = self.model, batch["scored"], batch["slots"]
        inputs = self._with_encoder(batch) if "source" in batch else self._causal(batch)

        def only_scored(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            return arguments[0].flatten(0, 1).index_select(0, slots)[None]

        with model.get_output_embeddings().register_forward_pre_hook(only_scored):
            logits = model(**inputs, use_cache=False).logits[0]
        labels = batch["labels"].flatten().index_select(0, slots)
        each = functional.cross_entropy(logits.float(), labels, reduction="none")
        by_token = each.new_zeros(scored.numel()).index_copy_(0, slots, each.detach())
        by_token = by_token.view_as(scored)
        return {
            "loss": each.sum(),
            "token_loss": by_token,
            "example_loss": by_token.sum(1),
            "example_targets": scored.sum(1),
        }

    def _causal(self, batch: Tensors) -> dict[str, Any]:
        # Padding comes last, so it needs no mask. Where positions restart, transformers makes one.
        places = {"position_ids": batch["positions"]} if "positions" in batch else {}
        return {**model_input(self.model, batch["input_ids"]), **places}

    def _with_encoder(self, batch: Tensors) -> dict[str, Any]:
        source, theirs = model_input(self.model, batch["source"]), batch["source_segments"]
        if "segments" not in batch:
            return {**source, "attention_mask": theirs, "decoder_input_ids": batch["input_ids"]}
        own = batch["segments"]
        encoded = self.model.get_encoder()(**source, attention_mask=_within(theirs, theirs))
        return {
            "encoder_outputs": encoded,
            "attention_mask": _within(own, theirs),
            "decoder_input_ids": batch["input_ids"],
            "decoder_attention_mask": _within(own, own, causal=True),
        }


def _within(queries: Tensor, keys: Tensor, *, causal: bool = False) -> Tensor:
    """An additive mask that keeps each segment to itself. Padding may look anywhere."""
    allowed = (queries[:, :, None] == keys[:, None]) | (queries[:, :, None] == 0)
    return torch.where(allowed.tril() if causal else allowed, 0.0, -torch.inf)[:, None]


def require_causal(model: HfModel) -> None:
    if not model.config.is_encoder_decoder and not gpt.has_fast_path(model.config):
        refuse_looking_ahead(model)


def can_pack(objective: Answering, codec: Codec) -> bool:
    """Whether an example's loss is untouched by its neighbour in a row, and by its place there."""
    first, other, second = (
        codec.pair(list(range(start, start + 5)), [start, start + 2], is_cut=False)
        for start in (4, 11, 18)
    )
    was_training = objective.training
    objective.eval()
    try:
        with torch.no_grad():
            alone, behind_first, behind_other = (
                objective(collate([row], packed=len(row) > 1).tensors)["token_loss"][0, -2:]
                for row in ([second], [first, second], [other, second])
            )
    except (RuntimeError, TypeError, ValueError):  # It takes no positions, or no mask of this form.
        return False
    finally:
        objective.train(was_training)
    return torch.allclose(behind_first, behind_other, rtol=1e-6, atol=0) and torch.allclose(
        alone, behind_first, rtol=1e-4, atol=1e-5
    )
