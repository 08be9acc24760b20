"""Classification and regression of one text or a pair."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from makelm.data.labelled.examples import Examples
from makelm.models.bert import encode_at, has_fast_path
from makelm.training.engine import Engine
from makelm.training.objective import Batch, Feed, Objective, Tensors
from makelm.training.sampling import Indices, LengthGrouped

_EVAL_BATCH_SIZE = 64
_TOKENIZE_AT_ONCE = 4096


class Classifier(Objective):
    def forward(self, batch: Tensors) -> Tensors:
        inputs = {name: values for name, values in batch.items() if name != "labels"}
        if has_fast_path(self.model.config):
            first = inputs["input_ids"].new_zeros(len(inputs["input_ids"]), 1)
            pooled = self.model.bert.pooler(encode_at(self.model.bert, first, **inputs))
            logits = self.model.classifier(self.model.dropout(pooled)).float()
        else:
            logits = self.model(**inputs).logits.float()
        labels = batch.get("labels")
        if labels is None:
            return {"logits": logits}
        if labels.is_floating_point():
            loss = functional.mse_loss(logits[:, 0], labels.float(), reduction="sum")
        else:
            loss = functional.cross_entropy(logits, labels, reduction="sum")
        return {"loss": loss, "logits": logits}


class Encoded:
    """A split's examples as token ids, padded only when a batch is drawn."""

    def __init__(
        self, examples: Examples, tokenizer: Any, max_length: int, *, with_types: bool, pad_id: int
    ) -> None:
        self.labels = None if examples.labels is None else np.asarray(examples.labels)
        self._pad_id = pad_id
        names = ["input_ids", *(["token_type_ids"] if with_types else [])]
        self._rows: dict[str, list[Indices]] = {name: [] for name in names}
        for start in range(0, len(examples), _TOKENIZE_AT_ONCE):
            part = slice(start, start + _TOKENIZE_AT_ONCE)
            encoded = tokenizer(
                examples.first[part], examples.second[part] if examples.second else None,
                truncation=True, max_length=max_length, return_token_type_ids=with_types,
                return_attention_mask=False,
            )  # fmt: skip
            for name in names:
                # A tokenizer without special tokens makes nothing of an empty text.
                filler = [self._pad_id if name == "input_ids" else 0]
                self._rows[name] += [np.asarray(row or filler, np.int32) for row in encoded[name]]
        self.lengths = np.array([len(row) for row in self._rows["input_ids"]])

    def collate(self, examples: Sequence[int], *, with_labels: bool = True) -> Batch:
        lengths = self.lengths[list(examples)]
        used = np.arange(lengths.max()) < lengths[:, None]
        tensors = {"attention_mask": torch.from_numpy(used.astype(np.int64))}
        for name, rows in self._rows.items():
            padded = np.full(used.shape, self._pad_id if name == "input_ids" else 0, np.int64)
            padded[used] = np.concatenate([rows[example] for example in examples])
            tensors[name] = torch.from_numpy(padded)
        if with_labels and self.labels is not None:
            labels = torch.from_numpy(self.labels[list(examples)])
            tensors["labels"] = labels.float() if labels.is_floating_point() else labels
        return Batch(tensors, len(examples), int(lengths.sum()))

    def logits(self, engine: Engine, examples: Indices) -> torch.Tensor:
        """The model's outputs for `examples`, in that order."""
        order = np.argsort(self.lengths[examples], kind="stable")
        rows = engine.collect(
            examples[order].tolist(),
            lambda part: self.collate(part, with_labels=False),
            ["logits"],
            _EVAL_BATCH_SIZE,
        )
        return rows["logits"][np.argsort(order)]


class LabelledFeed(Feed):
    def __init__(self, encoded: Encoded, examples: Indices, batch_size: int, seed: int) -> None:
        self._encoded, self._examples = encoded, examples
        self._order = LengthGrouped(encoded.lengths[examples], batch_size, seed)
        self.steps_per_epoch = self._order.steps_per_epoch
        self.tokens_per_step = encoded.lengths[examples].sum() / self.steps_per_epoch

    def samples(self, step: int) -> Sequence[int]:
        return self._examples[self._order.batch(step)].tolist()  # type: ignore[no-any-return]

    def collate(self, samples: Sequence[int]) -> Batch:
        return self._encoded.collate(samples)
