"""Causal-LM pretraining."""

import logging
from itertools import pairwise
from pathlib import Path
from typing import Any

from makelm.data.token_ids import is_pair, open_stream
from makelm.data.token_stream import SPLITS, TokenSpan, split_bounds
from makelm.data.tokenizers.loading import load_tokenizer
from makelm.errors import UserError
from makelm.models.folders import save_model
from makelm.models.new_models import starting_model
from makelm.objectives.clm.spec import CLM, Clm
from makelm.planning.mixtures import VALIDATION
from makelm.planning.model_checks import TRAINED_LENGTH
from makelm.store.context import StepContext
from makelm.store.manifest import Manifest
from makelm.training.causal_lm import CausalLm
from makelm.training.causal_rows import Blend, CausalDataLoader, HeldOutRows, corpus_seeds
from makelm.training.continuation import Sampling, pretraining_order
from makelm.training.loop import seed_rng
from makelm.training.objective import Tensors
from makelm.training.pretraining import HeldOut, run_pretraining
from makelm.training.sampling import Leg, spread

log = logging.getLogger(__name__)


def pretrain(context: StepContext) -> dict[str, Any]:
    settings, seed = Clm.pick(context.settings), context.settings["seed"]
    length = settings.sequence_length
    corpora = [_parts(context, settings, index) for index in range(len(settings.corpus))]
    held_out = []
    for split in SPLITS[1:]:
        scored = [parts[split] for parts in corpora if split in parts]
        if split == "validation" and settings.validation_corpus:
            stream = open_stream(context, VALIDATION)
            scored = [TokenSpan(stream, 0, stream.num_tokens)]
        rows = HeldOutRows(scored, length)
        if samples := spread(rows.num_rows, settings.max_eval_examples):
            held_out.append(HeldOut(split, samples, rows.collate))
    seed_rng(seed)
    model = starting_model(
        settings, context.paths, load_tokenizer(context.paths["tokenizer"]), causal=True
    )
    order = pretraining_order(
        context,
        Sampling(CLM.name, _legs, pools_corpora=False),
        may_be_ours=hasattr(model.config, TRAINED_LENGTH),
    )
    feed = CausalDataLoader(
        [parts["train"] for parts in corpora], settings.corpus_weights, length,
        settings.batch_size, order.seed, order.earlier,
    )  # fmt: skip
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


def _parts(context: StepContext, settings: Clm, index: int) -> dict[str, TokenSpan]:
    role, name = f"corpus.{index}", settings.corpus[index]
    if settings.split or is_pair(context, role):
        parts = _split_in_order(context, settings, role, name)
    else:
        streams = {split: open_stream(context, role, split) for split in SPLITS[:2]}
        parts = {
            split: TokenSpan(stream, 0, stream.num_tokens) for split, stream in streams.items()
        }
    if (size := parts["train"].num_tokens) <= settings.sequence_length:
        hint = "Add text, or lower 'sequence_length'."
        raise UserError(f"'{name}' has {size:,} training tokens, less than one row. {hint}")
    return parts


def _split_in_order(
    context: StepContext, settings: Clm, role: str, name: str
) -> dict[str, TokenSpan]:
    stream = open_stream(context, role)
    count = stream.num_sequences
    kept_out = min(count, max(1, round(settings.holdout_fraction * count)))
    weights = settings.split or [count - kept_out, max(1, kept_out)]
    parts = {}
    for split, weight, bounds in zip(
        SPLITS, weights, pairwise(split_bounds(weights, count)), strict=False
    ):
        part = TokenSpan.of_sequences(stream, *bounds)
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


def _legs(run: Manifest, seed: int, steps: int) -> list[Leg]:
    settings, blend = run.settings, run.result["blend"]
    rows = [(one["tokens"]["train"] - 1) // settings["sequence_length"] for one in blend]
    draws = Blend(settings["corpus_weights"] or rows).counts(steps * settings["batch_size"])
    return list(map(Leg, corpus_seeds(seed, len(rows)), draws))
