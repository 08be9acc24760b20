"""A prepared task as one model sees it, and its scores."""

import functools
import logging
from pathlib import Path
from typing import Any

import numpy as np

from makelm.data.labelled.examples import load_examples
from makelm.data.tokenizer_files import load_hf_tokenizer
from makelm.errors import UserError
from makelm.evaluation.glue.metrics import compute_metrics
from makelm.evaluation.glue.subsets import Indices, dev_examples
from makelm.store.context import StepContext
from makelm.study.glue_settings import Scoring
from makelm.study.steps import digest_of
from makelm.training.classification import Encoded
from makelm.training.engine import Engine
from makelm.training.loop import Diverged
from makelm.training.scores import make_scores, write_examples

log = logging.getLogger(__name__)

# Trials that share a process mostly share a model and a task: two models' splits stay encoded.
_CACHED_SPLITS = 6


class TaskData:
    def __init__(self, context: StepContext, config: Any, max_length: int) -> None:
        """Sets the padding id in `config`, by which a decoder's classifier finds the last token."""
        self._context, self._max_length = context, max_length
        self._facts = context.input_results["task"]
        self._model = context.paths["model"].resolve()
        tokenizer = _tokenizer(self._model)
        self._with_types = (
            "token_type_ids" in tokenizer.model_input_names
            and getattr(config, "type_vocab_size", 0) > 1
        )
        if getattr(config, "pad_token_id", None) not in range(len(tokenizer)):
            config.pad_token_id = tokenizer.pad_token_id
        self._pad_id: int = config.pad_token_id
        self.labels: list[str] | None = self._facts["labels"]
        self.output_labels: list[int] | None = (
            list(range(len(self.labels))) if self.labels else None
        )
        """For each of the model's outputs, the task's label id."""

    def encoded(self, split: str) -> Encoded:
        if split not in self._facts["rows"]:
            raise UserError(f"the task has no {split} split. Add its file to the dataset.")
        task = self._context.paths["task"]
        return _encode(task, split, self._model, self._max_length, self._with_types, self._pad_id)

    def predict(self, engine: Engine, split: str, examples: Indices | None = None) -> list[Any]:
        encoded = self.encoded(split)
        logits = encoded.logits(
            engine, np.arange(len(encoded.lengths)) if examples is None else examples
        )
        if not logits.isfinite().all():
            raise Diverged("its predictions were not finite")
        if self.output_labels is None:
            return logits[:, 0].tolist()
        return [self.output_labels[output] for output in logits.argmax(-1).tolist()]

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
        gold, predictions = labels[examples], self.predict(engine, split, examples)
        values = compute_metrics(self._context.settings["metrics"], gold, predictions)
        if engine.is_leader:
            columns = {
                "index": examples.tolist(),
                "label": gold.tolist(),
                "prediction": predictions,
            }
            write_examples(self._context.folder, name, columns)
            shown = ", ".join(f"{metric} {value:.2f}" for metric, value in values.items())
            log.info("%s: %s %s", self._context.name, name, shown)
        fingerprint = digest_of([self._facts["fingerprints"][split], examples.tolist()])
        return make_scores(
            name, values, len(examples), fingerprint,
            official=self.is_official(split, len(examples)), constant=len(set(predictions)) == 1,
        )  # fmt: skip

    def is_official(self, split: str, num_examples: int) -> bool:
        return bool(self._facts["official"][split] and num_examples == self._facts["rows"][split])


@functools.lru_cache(2)
def _tokenizer(model: Path) -> Any:
    tokenizer = load_hf_tokenizer(model)
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@functools.lru_cache(_CACHED_SPLITS)
def _encode(
    task: Path, split: str, model: Path, max_length: int, with_types: bool, pad_id: int
) -> Encoded:
    return Encoded(
        load_examples(task, split),
        _tokenizer(model),
        max_length,
        with_types=with_types,
        pad_id=pad_id,
    )
