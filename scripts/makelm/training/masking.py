"""Full rows of a token stream, masked anew each time that they are drawn."""

from collections.abc import Sequence

import numpy as np
import torch

from makelm.data.token_stream import TokenStream
from makelm.data.tokenizer_files import TokenizerFiles
from makelm.errors import UserError
from makelm.training.objective import Batch, Feed
from makelm.training.sampling import Indices, shuffled

# Of the positions to predict, 80% become the mask token and 10% a random one (Devlin et al., 2019).
_MASKED, _REPLACED = 0.8, 0.9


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
            cure = "Use one that has, such as google-bert/bert-base-uncased."
            raise UserError(f"masked LM needs a tokenizer with start, end and mask tokens. {cure}")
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
        body = self.length - 2
        input_ids = np.empty((len(rows), self.length), np.int64)
        input_ids[:, 0], input_ids[:, -1] = self._first, self._last
        positions = np.zeros((len(rows), self._num_scored), np.int64)
        slots, labels = [], []
        for index, (row, draw) in enumerate(zip(rows, draws or rows, strict=True)):
            input_ids[index, 1:-1] = self._stream.read(row * body, body)
            chosen, originals = self._mask_row(input_ids[index], draw)
            positions[index, : len(chosen)] = chosen
            slots.append(index * self._num_scored + np.arange(len(chosen)))
            labels.append(originals)
        arrays = {
            "input_ids": input_ids,
            "positions": positions,
            # The entries of the flattened `positions` in use: a row may offer too few.
            "slots": np.concatenate(slots),
            "labels": np.concatenate(labels),
        }
        tensors = {name: torch.from_numpy(values) for name, values in arrays.items()}
        return Batch(tensors, len(arrays["labels"]), input_ids.size)

    def _mask_row(self, ids: Indices, draw: int) -> tuple[Indices, Indices]:
        random = np.random.default_rng([*self._seed, draw])
        chosen = random.permutation(np.flatnonzero(~self._is_special[ids]))[: self._num_scored]
        originals, chance = ids[chosen], random.random(len(chosen))
        others = self._ordinary[random.integers(len(self._ordinary), size=len(chosen))]
        ids[chosen] = np.where(
            chance < _MASKED, self._mask, np.where(chance < _REPLACED, others, originals)
        )
        return chosen, originals


class MaskedFeed(Feed):
    def __init__(self, rows: MaskedRows, batch_size: int, seed: int) -> None:
        self._rows, self._batch_size, self._seed = rows, batch_size, seed
        self.steps_per_epoch = rows.num_rows / batch_size
        self.tokens_per_step = batch_size * rows.length

    def samples(self, step: int) -> Sequence[int]:
        return range(step * self._batch_size, (step + 1) * self._batch_size)

    def collate(self, samples: Sequence[int]) -> Batch:
        rows = shuffled(np.asarray(samples), self._rows.num_rows, self._seed)
        return self._rows.collate(rows.tolist(), samples)
