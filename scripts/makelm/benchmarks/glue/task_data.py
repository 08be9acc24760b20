"""A prepared task as one model sees it, and its scores."""

import functools
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from makelm.benchmarks.glue.classification import Encoded
from makelm.benchmarks.glue.examples import load_examples
from makelm.config.head_tuning import Scoring
from makelm.data.tokenizers.lost_text import LostText, count_lost_text_of, report_lost_text
from makelm.errors import UserError
from makelm.metrics.aggregates import compute_metrics
from makelm.metrics.scores import make_scores, write_examples
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext
from makelm.training.engine import Engine
from makelm.training.head_tuning import ModelInputs
from makelm.training.sampling import Indices
from makelm.training.subsets import dev_examples

log = logging.getLogger(__name__)

# Trials that share a process mostly share a model and a task: two models' splits stay encoded.
_CACHED_SPLITS = 6


class TaskData:
    def __init__(self, context: StepContext, config: Any, max_length: int) -> None:
        self._context, self._max_length = context, max_length
        self._facts = context.input_results["task"]
        self._inputs = ModelInputs.of(context.paths["model"], config)
        self.is_multi_label: bool = self._facts.get("multi_label", False)
        self.labels: list[str] | None = self._facts["labels"]
        self.output_labels: list[int] | None = (
            list(range(len(self.labels))) if self.labels else None
        )
        """For each of the model's outputs, the task's label id."""

    def encoded(self, split: str) -> Encoded:
        if split not in self._facts["rows"]:
            raise UserError(f"the task has no {split} split. Add its file to the dataset.")
        task = self._context.paths["task"]
        return _encode(task, split, self._inputs, self._max_length)

    def predict(
        self, engine: Engine, split: str, examples: Indices | None = None
    ) -> dict[str, list[Any]]:
        """Each example's `prediction` and, for classes, its `probabilities` by label id."""
        encoded = self.encoded(split)
        rows = np.arange(len(encoded.lengths)) if examples is None else examples
        logits = encoded.outputs(engine, rows, ["logits"])["logits"]
        if self.output_labels is None:
            return {"prediction": logits[:, 0].tolist()}
        shares = logits.double().sigmoid() if self.is_multi_label else logits.double().softmax(-1)
        by_label = shares.new_zeros(len(shares), len(self.labels or ()))
        by_label.index_add_(1, torch.tensor(self.output_labels), shares)
        best = [self.output_labels[output] for output in logits.argmax(-1).tolist()]
        return {
            "prediction": (by_label > 0.5).tolist() if self.is_multi_label else best,
            "probabilities": by_label.round(decimals=6).tolist(),
        }

    def score_dev(self, engine: Engine, settings: Scoring) -> list[dict[str, Any]]:
        return [
            score
            for split in self._context.settings["splits"]
            for score in self.score(
                engine, split, split, dev_examples(self._facts["rows"][split], settings)
            )
        ]

    def score(
        self, engine: Engine, name: str, split: str, examples: Indices
    ) -> list[dict[str, Any]]:
        """Scores of some of a split's examples, reported as the split `name`."""
        labels = self.encoded(split).labels
        assert labels is not None
        gold, predicted = labels[examples], self.predict(engine, split, examples)
        predictions = predicted["prediction"]
        values = compute_metrics(self._context.settings["metrics"], gold, predictions)
        if engine.is_rank_zero:
            columns = {"index": examples.tolist(), "label": gold.tolist(), **predicted}
            write_examples(self._context.folder, name, columns)
            if name == split:
                lost = _lost_text(self._context.paths["task"], split, self._inputs)
                report_lost_text(self._context, lost, f"the {split} texts")
            shown = ", ".join(f"{metric} {value:.2f}" for metric, value in values.items())
            log.info("%s: %s %s", self._context.name, name, shown)
        fingerprint = digest_of([self._facts["fingerprints"][split], examples.tolist()])
        return make_scores(
            name, values, len(examples), fingerprint,
            official=self.is_official(split, len(examples)),
            constant=all(one == predictions[0] for one in predictions),
        )  # fmt: skip

    def is_official(self, split: str, num_examples: int) -> bool:
        return bool(self._facts["official"][split] and num_examples == self._facts["rows"][split])


@functools.lru_cache(_CACHED_SPLITS)
def _lost_text(task: Path, split: str, inputs: ModelInputs) -> LostText:
    examples = load_examples(task, split)
    return count_lost_text_of(inputs.tokenizer, [*examples.first, *(examples.second or ())])


@functools.lru_cache(_CACHED_SPLITS)
def _encode(task: Path, split: str, inputs: ModelInputs, max_length: int) -> Encoded:
    return Encoded(load_examples(task, split), inputs, max_length)
