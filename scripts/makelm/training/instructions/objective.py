"""The loss on answers, for causal LMs and encoder-decoders, with rows padded or packed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from makelm.data.instructions.codec import Codec, Example
from makelm.models.attention import Packing
from makelm.models.fast_paths import CausalPath, additive, fast_path, has_own_code, padding_mask
from makelm.models.folders import HfModel
from makelm.models.probes import logits_of, refuse_looking_ahead
from makelm.models.text_models import embed, model_input
from makelm.training.objective import Batch, DataLoader, LossModule, Tensors
from makelm.training.sampling import spread

Row = Sequence[Example]
"""The examples that share one row of a batch."""

_SAMPLE_FOR_LENGTH = 128


def pack(examples: Sequence[Example], size: int | None) -> list[list[Example]]:
    """Longest first, each into the first row that has room. Without `size`, a row for each."""
    rows: list[list[Example]] = []
    room: list[int] = []
    for example in sorted(examples, key=len, reverse=True):
        fitting = (place for place, left in enumerate(room) if left >= len(example))
        place = next(fitting, len(rows)) if size else len(rows)
        if place == len(rows):
            rows.append([])
            room.append(size or 0)
        rows[place].append(example)
        room[place] -= len(example)
    return rows


def collate(rows: Sequence[Row], *, packed: bool) -> Batch:
    """Segments number a row's examples from 1, and its padding 0."""
    columns: dict[str, Callable[[Example, int], np.ndarray]] = {
        "input_ids": lambda example, _: example.tokens[:-1],
        "labels": lambda example, _: example.tokens[1:],
        "scored": lambda example, _: example.scored[1:],
    }
    if packed:
        columns["segments"] = lambda example, number: np.full(len(example.tokens) - 1, number)
        columns["positions"] = lambda example, _: np.arange(len(example.tokens) - 1)
    if len(rows[0][0].source):
        columns["source"] = lambda example, _: example.source
        columns["source_segments"] = lambda example, number: np.full(len(example.source), number)
    tensors = {}
    for name, column in columns.items():
        joined = [
            np.concatenate([column(example, number) for number, example in enumerate(row, 1)])
            for row in rows
        ]
        padded = np.zeros(
            (len(rows), max(map(len, joined))), bool if name == "scored" else np.int64
        )
        for place, values in enumerate(joined):
            padded[place, : len(values)] = values
        tensors[name] = torch.from_numpy(padded)
    # Indexing by the mask itself would make the host wait for a GPU.
    tensors["slots"] = tensors["scored"].flatten().nonzero()[:, 0]
    if packed:
        tensors["bounds"] = _bounds(tensors["segments"])
    num_tokens = sum(len(example) for row in rows for example in row)
    return Batch(tensors, len(tensors["slots"]), num_tokens)


def _bounds(segments: torch.Tensor) -> torch.Tensor:
    """Where each segment starts in the flattened rows, and where the last one ends."""
    starts = segments.diff(prepend=segments[:, :1] - 1).flatten().nonzero()[:, 0]
    return torch.cat([starts, torch.tensor([segments.numel()])]).int()


class AnswerDataLoader(DataLoader):
    """Each epoch has every example once, in a new order. A sample is one row of one update.

    Updates are not grouped by length, since that would also group them by task.
    """

    def __init__(
        self,
        example: Callable[[int, int], Example],
        count: int,
        batch_size: int,
        seed: int,
        pack_size: int | None,
    ) -> None:
        """`example` takes an example's number and the epoch."""
        self._example, self._batch_size, self._pack_size = example, batch_size, pack_size
        self._order = functools.lru_cache(1)(
            lambda epoch: np.random.default_rng([seed, epoch]).permutation(count)
        )
        self.rows = functools.lru_cache(1)(self._make_rows)
        self.steps_per_epoch = self._steps = math.ceil(count / batch_size)
        lengths = [len(example(number, 0)) for number in spread(count, _SAMPLE_FOR_LENGTH)]
        self.mean_length = sum(lengths) / len(lengths)
        self.tokens_per_step = self.mean_length * count / self._steps

    def samples(self, step: int) -> Sequence[int]:
        first = step * self._batch_size
        return list(range(first, first + len(self.rows(step))))

    def collate(self, samples: Sequence[int]) -> Batch:
        places = (divmod(sample, self._batch_size) for sample in samples)
        return collate([self.rows(step)[row] for step, row in places], packed=bool(self._pack_size))

    def _make_rows(self, step: int) -> list[list[Example]]:
        epoch, place = divmod(step, self._steps)
        numbers = self._order(epoch)[place * self._batch_size : (place + 1) * self._batch_size]
        return pack([self._example(int(number), epoch) for number in numbers], self._pack_size)


class Answering(LossModule):
    """Takes the batches of `collate`. The output layer runs only where an answer is predicted."""

    def __init__(self, model: HfModel) -> None:
        super().__init__(model)
        self.path = fast_path(model, CausalPath)

    def forward(self, batch: Tensors) -> Tensors:
        scored, slots = batch["scored"], batch["slots"]
        # On a CPU, transformers' forward pass is as fast, and has other dropout masks.
        path = self.path if slots.is_cuda else None
        logits = self._fast_logits(path, batch) if path else self._stock_logits(batch)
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

    def _fast_logits(self, path: CausalPath, batch: Tensors) -> Tensor:
        """transformers would wait for the GPU to look for packed rows, and then mask densely."""
        body, packing = self.model.base_model, None
        if "segments" in batch:
            packing = Packing(batch["positions"], batch["segments"], batch["bounds"])
        states = path.add_positions(body, embed(self.model, batch["input_ids"]), packing)
        for block in path.blocks(body):
            states = path.run_block(body, block, states, packing)
        scored = path.final_norm(body)(states.flatten(0, 1).index_select(0, batch["slots"]))
        logits: Tensor = self.model.get_output_embeddings()(scored)
        return logits

    def _stock_logits(self, batch: Tensors) -> Tensor:
        inputs = self._with_encoder(batch) if "source" in batch else self._causal(batch)
        if has_own_code(self.model):  # Its output layer may be anything.
            return logits_of(self.model, **inputs).flatten(0, 1).index_select(0, batch["slots"])

        def only_scored(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            return arguments[0].flatten(0, 1).index_select(0, batch["slots"])[None]

        with self.model.get_output_embeddings().register_forward_pre_hook(only_scored):
            logits: Tensor = self.model(**inputs, use_cache=False).logits[0]
        return logits

    def _causal(self, batch: Tensors) -> dict[str, Any]:
        # Padding comes last, so it needs no mask. Where positions restart, transformers makes one.
        places = {"position_ids": batch["positions"]} if "positions" in batch else {}
        return {**model_input(self.model, batch["input_ids"]), **places}

    def _with_encoder(self, batch: Tensors) -> dict[str, Any]:
        model, ids = self.model, {"decoder_input_ids": batch["input_ids"]}
        source, theirs = model_input(model, batch["source"]), batch["source_segments"]
        if "segments" not in batch:
            return {**source, **ids, "attention_mask": padding_mask(model, theirs)}
        own = batch["segments"]
        among_sources = additive(model, _within(theirs, theirs))
        return ids | {
            "encoder_outputs": model.get_encoder()(**source, attention_mask=among_sources),
            "attention_mask": additive(model, _within(own, theirs)),
            "decoder_attention_mask": additive(model, _within(own, own).tril()),
        }


def _within(queries: Tensor, keys: Tensor) -> Tensor:
    """Keeps each segment to itself. Padding may look anywhere."""
    return (queries[:, :, None] == keys[:, None]) | (queries[:, :, None] == 0)


def require_causal(model: HfModel) -> None:
    if not model.config.is_encoder_decoder and not fast_path(model, CausalPath):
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
