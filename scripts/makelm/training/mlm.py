"""Masked-LM pretraining."""

from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from transformers import AutoModelForMaskedLM

from makelm.data.token_stream import TokenStream, shard_prefixes
from makelm.data.tokenizer_files import TokenizerFiles, load_tokenizer
from makelm.errors import UserError
from makelm.models.bert import PRE_LN, encode_at, has_fast_path
from makelm.models.configs import new_config
from makelm.models.folders import HfModel, load_config, load_model, save_model
from makelm.models.head_loss import HeadLoss
from makelm.store.context import StepContext
from makelm.study.entries.mlm import Mlm
from makelm.training.loop import seed_draws
from makelm.training.masking import MaskedFeed, MaskedRows
from makelm.training.objective import Objective, Tensors
from makelm.training.pretraining import HeldOut, run_pretraining
from makelm.training.sampling import spread

# Held-out masks depend on neither the seed nor the mask settings, so that all arms meet the same.
_HELD_OUT_PROBABILITY = 0.15
_TRAINING_DRAWS, _HELD_OUT_DRAWS = 1, 2


class MaskedLm(Objective):
    def __init__(self, model: HfModel) -> None:
        super().__init__(model)
        self.head_loss = (
            HeadLoss(model.get_output_embeddings()) if has_fast_path(model.config) else None
        )

    def forward(self, batch: Tensors) -> Tensors:
        positions, slots = batch["positions"], batch["slots"]
        if self.head_loss:
            states = encode_at(self.model.base_model, positions, batch["input_ids"])
            scored = self.model.cls.predictions.transform(states.flatten(0, 1)[slots])
            loss, each = self.head_loss(scored, batch["labels"])
        else:
            logits = self.model(input_ids=batch["input_ids"]).logits
            scored = logits[slots // positions.shape[1], positions.flatten()[slots]]
            each = functional.cross_entropy(scored.float(), batch["labels"], reduction="none")
            loss = each.sum()

        def by_example(values: torch.Tensor) -> torch.Tensor:
            spread_out = values.new_zeros(positions.numel()).index_copy_(0, slots, values)
            return spread_out.view_as(positions).sum(1)

        return {
            "loss": loss,
            "example_loss": by_example(each.detach()),
            "example_targets": by_example(torch.ones_like(slots)),
        }


def pretrain(context: StepContext) -> dict[str, Any]:
    settings, seed = Mlm.pick(context.settings), context.settings["seed"]
    tokenizer = load_tokenizer(context.paths["tokenizer"])
    length = settings.sequence_length
    rows = MaskedRows(
        _stream(context, "train"), tokenizer, length, settings.mask_probability,
        settings.max_predictions, (_TRAINING_DRAWS, seed),
    )  # fmt: skip
    if rows.length < length:
        cure = "Add text, or lower 'sequence_length'."
        raise UserError(
            f"the corpus has {rows.length - 2} training tokens, less than one row. {cure}"
        )
    unseen = MaskedRows(
        _stream(context, "validation"),
        tokenizer,
        length,
        _HELD_OUT_PROBABILITY,
        None,
        (_HELD_OUT_DRAWS, 0),
    )
    held_out = HeldOut(
        "validation", spread(unseen.num_rows, settings.max_eval_examples), unseen.collate
    )
    seed_draws(seed)
    model = _starting_model(context, settings, tokenizer)

    def save(weights: Tensors, folder: Path) -> None:
        save_model(model, weights, context.paths["tokenizer"], folder)

    feed = MaskedFeed(rows, settings.batch_size, seed)
    return run_pretraining(context, settings, MaskedLm(model), feed, [held_out], save)


def _stream(context: StepContext, split: str) -> TokenStream:
    folders = [context.paths[role] for role in context.roles("corpus")]
    return TokenStream([prefix for folder in folders for prefix in shard_prefixes(folder, split)])


def _starting_model(context: StepContext, settings: Mlm, tokenizer: TokenizerFiles) -> HfModel:
    architecture = settings.model
    if folder := context.paths.get("model"):
        config = load_config(folder, dropout=architecture.dropout, fields=architecture.config)
        return load_model(AutoModelForMaskedLM, folder, config)[0]
    model_type = PRE_LN if architecture.layer_norm == "pre" else architecture.type
    return AutoModelForMaskedLM.from_config(
        new_config(architecture, model_type, tokenizer, settings.positions)
    )
