"""Tasks with an output for each token, whose long examples go through in overlapping windows."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from makelm.config.head_tuning import HeadTuning, WindowScoring
from makelm.data.labelled.prepared import Example, load_split
from makelm.data.tokenizers.lost_text import count_lost_text, report_lost_text
from makelm.errors import UserError
from makelm.metrics.aggregates import aggregate
from makelm.metrics.metric import Metric
from makelm.metrics.scores import make_scores, write_examples
from makelm.models.folders import load_config
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext
from makelm.training.engine import Engine
from makelm.training.head_tuning import Head, ModelInputs, Scores, TokenRows, run_tuned, tune_head
from makelm.training.sampling import Indices
from makelm.training.subsets import dev_examples, train_and_holdout

log = logging.getLogger(__name__)

Columns = dict[str, list[Any]]
_TOKENIZE_AT_ONCE = 1024


def window_starts(num_tokens: int, room: int, overlap: int) -> range:
    """As the tokenizers library cuts a text: the last window is the first that reaches its end."""
    return range(0, num_tokens - overlap, room - overlap) if num_tokens > room else range(1)


class WindowedTask(ABC):
    """A prepared task as one model sees it. A benchmark says how to encode and judge examples."""

    head: Head
    metrics: Sequence[Metric]

    def __init__(self, context: StepContext, settings: WindowScoring) -> None:
        self.context, self.settings = context, settings
        self.facts = context.input_results["task"]
        folder = context.paths["model"]
        self.config = load_config(folder, dropout=getattr(settings, "dropout", None))
        self.inputs = ModelInputs.of(folder, self.config)
        if not hasattr(tokenizer := self.inputs.tokenizer, "backend_tokenizer"):
            raise UserError(
                f"{folder}: {type(tokenizer).__name__} doesn't tell where in a text its tokens "
                "lie. Use a model that has a tokenizer.json."
            )
        # A copy, since `transformers` leaves its last call's truncation in the shared one.
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()

    @abstractmethod
    def texts(self, example: Example) -> list[str]: ...

    @abstractmethod
    def training_rows(self, examples: list[Example]) -> TokenRows: ...

    @abstractmethod
    def judge(self, engine: Engine, split: str, examples: list[Example]) -> Columns:
        """Each example's `prediction`, and the columns that the metrics take."""

    def is_constant(self, predictions: list[Any]) -> bool:
        return len(set(predictions)) == 1

    def encodings(self, texts: Sequence[Any]) -> Iterator[Encoding]:
        """Of whole texts or pairs, with the model's special tokens."""
        for start in range(0, len(texts), _TOKENIZE_AT_ONCE):
            yield from self.backend.encode_batch(texts[start : start + _TOKENIZE_AT_ONCE])

    def tune(self, outputs: Sequence[str]) -> dict[str, Any]:
        settings = self.settings
        assert isinstance(settings, HeadTuning)
        classes = np.zeros(self.facts["rows"]["train"], np.int64)
        chosen, holdout = train_and_holdout(classes, settings)
        train = self.training_rows(self._examples("train", chosen))

        def score(engine: Engine) -> Scores:
            held_out = self._score(engine, "holdout", "train", holdout) if len(holdout) else []
            return self._score_splits(engine) + held_out

        self.config.problem_type = None  # A classifier's would not fit the new head.
        return tune_head(
            self.context, settings, self.config, self.head, outputs=outputs, train=train,
            rows=np.arange(len(train.lengths)), score=score, facts={"train_examples": len(chosen)},
        )  # fmt: skip

    def evaluate(self) -> dict[str, Any]:
        return run_tuned(
            self.context, self.settings.precision, self.config, self.head,
            lambda engine: {"scores": self._score_splits(engine)},
        )  # fmt: skip

    def _examples(self, split: str, chosen: Indices) -> list[Example]:
        examples = load_split(self.context.paths["task"], split)
        return [examples[index] for index in chosen]

    def _score_splits(self, engine: Engine) -> Scores:
        sizes = self.facts["rows"]
        return [
            score
            for split in ("validation", "test")
            if split in sizes
            for score in self._score(
                engine, split, split, dev_examples(sizes[split], self.settings)
            )
        ]

    def _score(self, engine: Engine, name: str, split: str, chosen: Indices) -> Scores:
        """Scores of some of a split's examples, reported as the split `name`."""
        examples = self._examples(split, chosen)
        columns = {"index": chosen.tolist(), **self.judge(engine, split, examples)}
        values = {metric.name: aggregate(metric, columns) for metric in self.metrics}
        # A share of nothing, such as the precision of no predictions, is 0.
        values = {metric: 0.0 if math.isnan(one) else one for metric, one in values.items()}
        if engine.is_rank_zero:
            write_examples(self.context.folder, name, columns)
            if name == split:
                texts = (text for example in examples for text in self.texts(example))
                lost = count_lost_text(self.backend, texts)
                report_lost_text(self.context, lost, f"the {split} texts")
            shown = ", ".join(f"{metric} {value:.2f}" for metric, value in values.items())
            log.info("%s: %s %s", self.context.name, name, shown)
        fingerprint = digest_of([self.facts["fingerprints"][split], chosen.tolist()])
        constant = self.is_constant(columns["prediction"])
        return make_scores(name, values, len(chosen), fingerprint, constant=constant)
