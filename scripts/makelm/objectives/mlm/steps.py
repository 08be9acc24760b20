"""Masked-LM pretraining, on full rows of a token stream that are masked anew at each use."""

from collections.abc import Sequence
from itertools import accumulate, compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from makelm.data.token_ids import open_stream
from makelm.data.token_stream import TokenStream, shard_prefixes
from makelm.data.tokenizers.loading import TokenizerFiles, load_tokenizer
from makelm.errors import UserError
from makelm.models.configs import shape_of
from makelm.models.fast_paths import EncoderPath, fast_path
from makelm.models.folders import HfModel, save_model
from makelm.models.head_loss import HeadLoss
from makelm.models.new_models import starting_model
from makelm.models.probes import count_flops
from makelm.objectives.mlm.spec import MLM, Mlm
from makelm.planning.flops import Flops, encoder_flops
from makelm.planning.mixtures import VALIDATION
from makelm.store.context import StepContext
from makelm.store.manifest import Manifest
from makelm.training.causal_rows import Blend, corpus_seeds
from makelm.training.continuation import DataOrder, Sampling, pretraining_order
from makelm.training.loop import seed_rng
from makelm.training.objective import Batch, DataLoader, LossModule, Tensors
from makelm.training.pretraining import HeldOut, run_pretraining
from makelm.training.sampling import Indices, Leg, Order, spread

# Of the positions to predict, 80% become the mask token and 10% a random one (Devlin et al., 2019).
_MASKED, _REPLACED = 0.8, 0.9
# Held-out masks depend on neither the seed nor the mask settings, so that all arms meet the same.
_HELD_OUT_PROBABILITY = 0.15
_TRAINING_RNG, _HELD_OUT_RNG = 1, 2


class MaskedRows:
    """Rows of `[CLS] tokens [SEP]`, cut from documents that a separator joins end to end."""

    def __init__(
        self,
        stream: TokenStream,
        tokenizer: TokenizerFiles,
        length: int,
        probability: float,
        max_predictions: int | None,
        seed: Sequence[int],
    ) -> None:
        first = tokenizer.bos_id if tokenizer.cls_id is None else tokenizer.cls_id
        last = tokenizer.end_of_document_id
        if first is None or last is None or tokenizer.mask_id is None:
            hint = "Use one that has, such as google-bert/bert-base-uncased."
            raise UserError(f"masked LM needs a tokenizer with start, end and mask tokens. {hint}")
        self._stream, self._seed = stream, seed
        self._first, self._last, self._mask = first, last, tokenizer.mask_id
        self._is_special = np.zeros(tokenizer.vocab_size, bool)
        self._is_special[list(tokenizer.special_ids - {tokenizer.unk_id})] = True
        self._ordinary = np.flatnonzero(~self._is_special)
        self.length = min(length, stream.num_tokens + 2)
        self.num_rows = stream.num_tokens // max(1, self.length - 2)
        self._num_scored = min(max(1, round(probability * self.length)), max_predictions or length)

    def collate(self, rows: Sequence[int], draws: Sequence[int] | None = None) -> Batch:
        """`draws` numbers each use of a row, and decides its mask. By default the row does."""
        return self.collate_at([row * (self.length - 2) for row in rows], draws or rows)

    def collate_at(self, starts: Sequence[int], draws: Sequence[int]) -> Batch:
        """The rows that start at these tokens."""
        input_ids = np.empty((len(starts), self.length), np.int64)
        input_ids[:, 0], input_ids[:, -1] = self._first, self._last
        for index, start in enumerate(starts):
            input_ids[index, 1:-1] = self._stream.read(start, self.length - 2)
        is_candidate = ~self._is_special[input_ids]
        counts = is_candidate.sum(1)
        ranks, chances, others = self._draw(counts.tolist(), draws)
        # The entries of the flattened `positions` in use: a row may offer too few.
        slots = np.flatnonzero(np.arange(self._num_scored) < counts[:, None])
        firsts = (counts.cumsum() - counts)[slots // self._num_scored]
        chosen, ids = np.flatnonzero(is_candidate)[firsts + ranks], input_ids.reshape(-1)
        positions, labels = np.zeros((len(starts), self._num_scored), np.int64), ids[chosen]
        positions.reshape(-1)[slots] = chosen % self.length
        ids[chosen] = np.where(
            chances < _MASKED, self._mask, np.where(chances < _REPLACED, others, labels)
        )
        arrays = {"input_ids": input_ids, "positions": positions, "slots": slots, "labels": labels}
        tensors = {name: torch.from_numpy(values) for name, values in arrays.items()}
        return Batch(tensors, len(labels), input_ids.size)

    def _draw(
        self, counts: list[int], draws: Sequence[int]
    ) -> tuple[Indices, NDArray[np.float64], Indices]:
        """For each scored position: which of its row's `count` candidates it is, the chance that
        decides its fate, and a random token. All but this is done for the whole batch at once."""
        ranks, chances, others = [], [], []
        for count, draw in zip(counts, draws, strict=True):
            random, size = np.random.default_rng([*self._seed, draw]), min(count, self._num_scored)
            ranks.append(random.permutation(count)[:size])
            chances.append(random.random(size))
            others.append(random.integers(len(self._ordinary), size=size))
        tokens = self._ordinary[np.concatenate(others)]
        return np.concatenate(ranks), np.concatenate(chances), tokens


class MaskedDataLoader(DataLoader):
    def __init__(
        self, rows: MaskedRows, batch_size: int, seed: int, earlier: Sequence[Leg] = ()
    ) -> None:
        self._rows, self._batch_size = rows, batch_size
        self._order = Order(rows.num_rows, seed, earlier)
        self.steps_per_epoch = rows.num_rows / batch_size
        self.tokens_per_step = batch_size * rows.length

    def samples(self, step: int) -> Sequence[int]:
        return range(step * self._batch_size, (step + 1) * self._batch_size)

    def collate(self, samples: Sequence[int]) -> Batch:
        rows = self._order.items(np.asarray(samples))
        return self._rows.collate(rows.tolist(), samples)


class WeightedDataLoader(DataLoader):
    """Each corpus has its share of the samples, and goes through its rows in its own order."""

    def __init__(
        self,
        rows: MaskedRows,
        corpus_tokens: Sequence[int],
        weights: Sequence[float],
        batch_size: int,
        order: DataOrder,
    ) -> None:
        """The corpora lie end to end in the stream of `rows`."""
        self._rows, self._batch_size, self._blend = rows, batch_size, Blend(weights)
        self._starts = [0, *accumulate(corpus_tokens)]
        self._num_rows = [tokens // (rows.length - 2) for tokens in corpus_tokens]
        seeds = corpus_seeds(order.seed, len(weights))
        self._orders = list(map(Order, self._num_rows, seeds, order.earlier))
        self.steps_per_epoch = sum(compress(self._num_rows, weights)) / batch_size
        self.tokens_per_step = batch_size * rows.length

    def samples(self, step: int) -> Sequence[int]:
        return range(step * self._batch_size, (step + 1) * self._batch_size)

    def collate(self, samples: Sequence[int]) -> Batch:
        corpora, draws = np.array([self._blend.locate(sample) for sample in samples]).T
        starts = np.empty(len(samples), np.int64)
        for corpus in set(corpora.tolist()):
            rows = self._orders[corpus].items(draws[corpora == corpus])
            starts[corpora == corpus] = self._starts[corpus] + rows * (self._rows.length - 2)
        return self._rows.collate_at(starts.tolist(), samples)

    def passes(self, steps: int) -> list[float]:
        counts = self._blend.counts(steps * self._batch_size)
        return [count / size for count, size in zip(counts, self._num_rows, strict=True)]


class MaskedLm(LossModule):
    fixed_shapes = True

    def __init__(self, model: HfModel) -> None:
        super().__init__(model)
        self.path = fast_path(model, EncoderPath)
        self.head_loss = HeadLoss(model.get_output_embeddings()) if self.path else None

    def flops(self, settings: Mlm) -> Flops | None:
        if not self.head_loss:
            return count_flops(self.model, settings.sequence_length)
        length = settings.sequence_length
        scored = min(round(settings.mask_probability * length), settings.max_predictions or length)
        return encoder_flops(shape_of(self.model.config), length, max(1, scored) / length)

    def targets(self, batch: Tensors) -> torch.Tensor:
        positions, slots = batch["positions"], batch["slots"]
        targets = torch.full_like(batch["input_ids"], -100)
        targets[slots // positions.shape[1], positions.flatten()[slots]] = batch["labels"]
        return targets

    def forward(self, batch: Tensors) -> Tensors:
        positions, slots = batch["positions"], batch["slots"]
        if self.path and self.head_loss:
            scored = self.path.masked_states(self.model, batch["input_ids"], positions, slots)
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
    # Nothing in a masked LM's folder says who trained it.
    is_from_hub = "repo" in context.input_results.get("model", {})
    order = pretraining_order(context, Sampling(MLM.name, _legs), may_be_ours=not is_from_hub)
    rows = MaskedRows(
        _stream(context, "train"), tokenizer, length, settings.mask_probability,
        settings.max_predictions, (_TRAINING_RNG, order.seed),
    )  # fmt: skip
    if rows.length < length:
        hint = "Add text, or lower 'sequence_length'."
        raise UserError(
            f"the corpus has {rows.length - 2} training tokens, less than one row. {hint}"
        )
    unseen = MaskedRows(
        _stream(context, "validation"),
        tokenizer,
        length,
        _HELD_OUT_PROBABILITY,
        None,
        (_HELD_OUT_RNG, 0),
    )
    held_out = HeldOut(
        "validation", spread(unseen.num_rows, settings.max_eval_examples), unseen.collate
    )
    seed_rng(seed)
    model = starting_model(settings, context.paths, tokenizer, causal=False)

    def save(weights: Tensors, folder: Path) -> None:
        save_model(model, weights, context.paths["tokenizer"], folder)

    if not settings.corpus_weights:
        pooled = MaskedDataLoader(rows, settings.batch_size, order.seed, *order.earlier)
        return run_pretraining(context, settings, MaskedLm(model), pooled, [held_out], save)
    sizes = _corpus_tokens(context, settings)
    feed = WeightedDataLoader(rows, sizes, settings.corpus_weights, settings.batch_size, order)
    result = run_pretraining(context, settings, MaskedLm(model), feed, [held_out], save)
    if result.get("status") == "ok":
        result["blend"] = [{"passes": passes} for passes in feed.passes(result["steps"])]
    return result


def _corpus_tokens(context: StepContext, settings: Mlm) -> list[int]:
    sizes = [open_stream(context, role).num_tokens for role in context.roles("corpus")]
    for name, size in zip(settings.corpus, sizes, strict=True):
        if size < settings.sequence_length - 2:
            hint = "Add text, or lower 'sequence_length'."
            raise UserError(f"'{name}' has {size:,} training tokens, less than one row. {hint}")
    return sizes


def _stream(context: StepContext, split: str) -> TokenStream:
    if split == "validation" and VALIDATION in context.paths:
        return open_stream(context, VALIDATION)
    folders = [context.paths[role] for role in context.roles("corpus")]
    return TokenStream([prefix for folder in folders for prefix in shard_prefixes(folder, split)])


def _legs(run: Manifest, seed: int, steps: int) -> list[Leg]:
    draws = steps * run.settings["batch_size"]
    if weights := run.settings.get("corpus_weights"):
        return list(map(Leg, corpus_seeds(seed, len(weights)), Blend(weights).counts(draws)))
    return [Leg(seed, draws)]
