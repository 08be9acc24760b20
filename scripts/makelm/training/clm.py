"""Causal-LM pretraining."""

import logging
from itertools import pairwise
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from makelm.data.splits import PARTS, Part, split_bounds
from makelm.data.token_ids import is_pair, open_stream
from makelm.data.tokenizer_files import TokenizerFiles, load_tokenizer
from makelm.errors import UserError
from makelm.models.configs import new_config
from makelm.models.folders import HfModel, load_config, load_model, save_model
from makelm.models.gpt import scale_residual_weights
from makelm.store.context import StepContext
from makelm.study.entries.clm import TRAINED_LENGTH, Clm
from makelm.training.causal_lm import CausalLm
from makelm.training.causal_rows import CausalFeed, HeldOutRows
from makelm.training.loop import seed_draws
from makelm.training.objective import Tensors
from makelm.training.pretraining import HeldOut, run_pretraining
from makelm.training.sampling import spread

log = logging.getLogger(__name__)


def pretrain(context: StepContext) -> dict[str, Any]:
    settings, seed = Clm.pick(context.settings), context.settings["seed"]
    length = settings.sequence_length
    corpora = [_parts(context, settings, index) for index in range(len(settings.corpus))]
    held_out = []
    for split in PARTS[1:]:
        rows = HeldOutRows([parts[split] for parts in corpora if split in parts], length)
        if samples := spread(rows.num_rows, settings.max_eval_examples):
            held_out.append(HeldOut(split, samples, rows.collate))
    feed = CausalFeed(
        [parts["train"] for parts in corpora], settings.corpus_weights, length,
        settings.batch_size, seed,
    )  # fmt: skip
    seed_draws(seed)
    model = _starting_model(context, settings)
    setattr(model.config, TRAINED_LENGTH, length)

    def save(weights: Tensors, folder: Path) -> None:
        save_model(model, weights, context.paths["tokenizer"], folder)

    result = run_pretraining(context, settings, CausalLm(model), feed, held_out, save)
    if result.get("status") == "ok":
        result["blend"] = [
            {"tokens": {split: part.num_tokens for split, part in parts.items()}, "passes": passes}
            for parts, passes in zip(corpora, feed.passes(result["steps"]), strict=True)
        ]
    return result


def new_model(settings: Clm, tokenizer: TokenizerFiles) -> HfModel:
    architecture = settings.model
    config = new_config(
        architecture, architecture.type, tokenizer, settings.positions,
        vocab_multiple=architecture.vocab_multiple,
    )  # fmt: skip
    if getattr(config, "pad_token_id", None) == tokenizer.end_of_document_id:
        # The padding token's embedding starts at zero and never learns.
        config.pad_token_id = None
    if hasattr(config, "is_decoder"):
        config.is_decoder = True
    model = AutoModelForCausalLM.from_config(config)
    scale_residual_weights(model.base_model)
    return model


def _starting_model(context: StepContext, settings: Clm) -> HfModel:
    if folder := context.paths.get("model"):
        config = load_config(folder, dropout=settings.model.dropout, fields=settings.model.config)
        return load_model(AutoModelForCausalLM, folder, config)[0]
    return new_model(settings, load_tokenizer(context.paths["tokenizer"]))


def _parts(context: StepContext, settings: Clm, index: int) -> dict[str, Part]:
    role, name = f"corpus.{index}", settings.corpus[index]
    if settings.split or is_pair(context, role):
        parts = _split_in_order(context, settings, role, name)
    else:
        streams = {split: open_stream(context, role, split) for split in PARTS[:2]}
        parts = {split: Part(stream, 0, stream.num_tokens) for split, stream in streams.items()}
    if (size := parts["train"].num_tokens) <= settings.sequence_length:
        cure = "Add text, or lower 'sequence_length'."
        raise UserError(f"'{name}' has {size:,} training tokens, less than one row. {cure}")
    return parts


def _split_in_order(context: StepContext, settings: Clm, role: str, name: str) -> dict[str, Part]:
    stream = open_stream(context, role)
    count = stream.num_sequences
    kept_out = min(count, max(1, round(settings.holdout_fraction * count)))
    weights = settings.split or [count - kept_out, max(1, kept_out)]
    parts = {}
    for split, weight, bounds in zip(
        PARTS, weights, pairwise(split_bounds(weights, count)), strict=False
    ):
        part = Part.of_sequences(stream, *bounds)
        if part.num_tokens > 1:
            parts[split] = part
        elif weight or split != "test":
            shown = ", ".join(f"{weight:g}" for weight in weights)
            message = (
                f"the {split} part of '{name}' is empty: split [{shown}] gives it "
                f"{bounds[1] - bounds[0]} of {count:,} sequences. "
                "Give it more weight in 'split', or add documents."
            )
            if split != "test":
                raise UserError(message)
            log.warning("Warning: %s: %s", context.name, message)
    return parts
