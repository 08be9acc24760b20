"""Classification and regression of one text or a pair."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from makelm.benchmarks.glue.examples import Examples
from makelm.models.fast_paths import EncoderPath, fast_path, padding_mask
from makelm.training.head_tuning import ModelInputs, TokenRows
from makelm.training.objective import Batch, LossModule, Tensors

_TOKENIZE_AT_ONCE = 4096


class Classifier(LossModule):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.path = fast_path(model, EncoderPath)

    def forward(self, batch: Tensors) -> Tensors:
        inputs = {name: values for name, values in batch.items() if name != "labels"}
        if self.path:
            logits = self.path.classify(self.model, inputs).float()
        else:
            inputs["attention_mask"] = padding_mask(self.model, inputs["attention_mask"])
            logits = self.model(**inputs).logits.float()
        labels = batch.get("labels")
        if labels is None:
            return {"logits": logits}
        if labels.ndim == 2:
            each = functional.binary_cross_entropy_with_logits(
                logits, labels.float(), reduction="none"
            )
            loss = each.mean(1).sum()
        elif labels.is_floating_point():
            loss = functional.mse_loss(logits[:, 0], labels.float(), reduction="sum")
        else:
            loss = functional.cross_entropy(logits, labels, reduction="sum")
        return {"loss": loss, "logits": logits}


class Encoded(TokenRows):
    """A row for each of a split's examples."""

    def __init__(self, examples: Examples, inputs: ModelInputs, max_length: int) -> None:
        super().__init__(inputs)
        self.labels = None if examples.labels is None else np.asarray(examples.labels)
        for start in range(0, len(examples), _TOKENIZE_AT_ONCE):
            part = slice(start, start + _TOKENIZE_AT_ONCE)
            encoded = inputs.tokenizer(
                examples.first[part], examples.second[part] if examples.second else None,
                truncation=True, max_length=max_length, return_token_type_ids=inputs.with_types,
                return_attention_mask=False,
            )  # fmt: skip
            for name, column in self.columns.items():
                # A tokenizer without special tokens makes nothing of an empty text.
                filler = [inputs.pad_id if name == "input_ids" else 0]
                column += [np.asarray(row or filler, np.int32) for row in encoded[name]]

    def collate(self, rows: Sequence[int], *, with_labels: bool = True) -> Batch:
        tensors, num_tokens = self.padded(rows)
        if with_labels and self.labels is not None:
            labels = torch.from_numpy(self.labels[list(rows)])
            tensors["labels"] = labels.float() if labels.is_floating_point() else labels
        return Batch(tensors, len(rows), num_tokens)
