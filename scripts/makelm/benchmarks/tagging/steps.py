"""Tunes and scores a tagger. A word has the tag of its first token (Devlin et al., 2019)."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from tokenizers import Encoding
from torch.nn import functional
from transformers import AutoModelForTokenClassification

from makelm.benchmarks.tagging import sentences
from makelm.benchmarks.tagging.entities import entities, entity_types, is_entity_tag
from makelm.benchmarks.tagging.spec import METRICS, Scoring, Tuning
from makelm.config.head_tuning import WindowScoring
from makelm.data.labelled.prepared import Example
from makelm.errors import UserError, name_some
from makelm.metrics.aggregates import Array
from makelm.models.fast_paths import EncoderPath, fast_path, padding_mask
from makelm.planning.label_names import output_labels
from makelm.store.context import StepContext
from makelm.training.engine import Engine
from makelm.training.head_tuning import IGNORED, Head, ModelInputs, TokenRows
from makelm.training.objective import Batch, LossModule, Tensors
from makelm.training.windowed_tasks import Columns, WindowedTask, window_starts


class Tagger(LossModule):
    def __init__(self, model: Any, max_length: int) -> None:
        super().__init__(model)
        self.path, self._max_length = fast_path(model, EncoderPath), max_length

    def forward(self, batch: Tensors) -> Tensors:
        inputs = {name: values for name, values in batch.items() if name != "labels"}
        if self.path:
            logits = self.path.token_logits(self.model, inputs).float()
        else:
            inputs["attention_mask"] = padding_mask(self.model, inputs["attention_mask"])
            logits = self.model(**inputs).logits.float()
        if "labels" in batch:
            labels = batch["labels"].flatten()
            return {"loss": functional.cross_entropy(logits.flatten(0, 1), labels, reduction="sum")}
        best, tags = logits.max(-1)
        # All batches must give rows of one width. `best` shows a model that has diverged.
        return {
            "tags": functional.pad(tags.int(), (0, self._max_length - tags.shape[1])),
            "best": torch.where(batch["attention_mask"] > 0, best, 0).sum(1),
        }


class Windows(TokenRows):
    """Each word is tagged in one window: that in which it has most context on its shorter side."""

    def __init__(self, inputs: ModelInputs, settings: WindowScoring) -> None:
        super().__init__(inputs)
        self.columns["labels"] = []
        self._settings = settings
        unknown = inputs.tokenizer.unk_token_id
        self._unknown_id = inputs.pad_id if unknown is None else unknown

    def add(self, words: list[str], labels: list[int], encoding: Encoding, indent: int) -> None:
        """`encoding` is of `indent` spaces, and then the words with a space between each two."""
        before, ids, after, firsts = self._tokens(words, encoding, indent)
        room = self._settings.max_length - len(before) - len(after)
        starts = np.array(window_starts(len(ids), room, self._settings.overlap))
        # The window whose middle is nearest. Without overlap, that is the one that holds the word.
        borders = starts[1:] + self._settings.overlap / 2
        owners = np.searchsorted(borders, firsts, side="right")
        for window in np.unique(owners):
            start, own = starts[window], owners == window
            row = np.concatenate([before, ids[start : start + room], after])
            targets = np.full(len(row), IGNORED, np.int32)
            targets[firsts[own] - start + len(before)] = np.asarray(labels)[own]
            values = {"input_ids": row, "token_type_ids": np.zeros_like(row), "labels": targets}
            for name, column in self.columns.items():
                column.append(values[name])

    def _tokens(self, words: list[str], encoding: Encoding, indent: int) -> tuple[Array, ...]:
        """The ids before the text, of it and after it, and the place of each word's first token."""
        ids = np.array(encoding.ids, np.int32)
        inner = np.flatnonzero([text is not None for text in encoding.sequence_ids])
        first, end = (inner[0], inner[-1] + 1) if len(inner) else (min(1, len(ids)),) * 2
        spans = np.array(encoding.offsets[first:end], np.int64).reshape(-1, 2)
        # The space before a word belongs to it, and may be a token of its own.
        word_ends = np.cumsum([len(word) + 1 for word in words]) - 1 + indent
        owners = np.searchsorted(word_ends, np.maximum(spans[:, 0], spans[:, 1] - 1), side="right")
        owners = np.minimum(owners, len(words) - 1)
        # A word of which the tokenizer keeps nothing still needs a tag.
        lost = np.setdiff1d(np.arange(len(words)), owners)
        places = np.searchsorted(owners, lost)
        text = np.insert(ids[first:end], places, self._unknown_id)
        firsts = np.searchsorted(np.insert(owners, places, lost), np.arange(len(words)))
        return ids[:first], text, ids[end:], firsts

    def collate(self, rows: Sequence[int], *, with_labels: bool = True) -> Batch:
        tensors, num_tokens = self.padded(rows)
        num_targets = int((tensors["labels"] != IGNORED).sum())
        if not with_labels:
            del tensors["labels"]
        return Batch(tensors, num_targets, num_tokens)

    def predict(self, engine: Engine) -> Iterator[int]:
        """The best output for each word, in the order in which the words were added."""
        tags = self.outputs(engine, np.arange(len(self.lengths)), ["tags", "best"])["tags"].numpy()
        for row, labels in zip(tags, self.columns["labels"], strict=True):
            yield from row[np.flatnonzero(labels != IGNORED)].tolist()


class Tagging(WindowedTask):
    def __init__(self, context: StepContext, settings: WindowScoring) -> None:
        super().__init__(context, settings)
        self.head = Head(
            "tagging head", AutoModelForTokenClassification, "TOKEN_CLS",
            lambda model: Tagger(model, settings.max_length),
        )  # fmt: skip
        self.metrics = METRICS[self.facts["level"]]
        self.tags: list[str] = self.facts["labels"]
        """What each of the model's outputs means."""

    def texts(self, example: Example) -> list[str]:
        return sentences.texts(example)

    def training_rows(self, examples: list[Example]) -> Windows:
        ids = {tag: index for index, tag in enumerate(self.tags)}
        return self._windows(examples, [[ids[tag] for tag in one["tags"]] for one in examples])

    def judge(self, engine: Engine, split: str, examples: list[Example]) -> Columns:
        outputs = self._windows(examples, [[0] * len(one["words"]) for one in examples]).predict(
            engine
        )
        predictions = [[self.tags[next(outputs)] for _ in one["words"]] for one in examples]
        pairs = list(zip((one["tags"] for one in examples), predictions, strict=True))
        if self.facts["level"] == "word":
            return {
                "prediction": predictions,
                "correct_words": [sum(map(str.__eq__, *pair)) for pair in pairs],
                "num_words": list(map(len, predictions)),
            }
        found = [(entities(gold), entities(predicted)) for gold, predicted in pairs]
        return {
            "prediction": predictions,
            "correct_entities": [len(true & predicted) for true, predicted in found],
            "true_entities": [len(true) for true, _ in found],
            "predicted_entities": [len(predicted) for _, predicted in found],
            "true_and_predicted": [len(true) + len(predicted) for true, predicted in found],
        }

    def is_constant(self, predictions: list[Any]) -> bool:
        return len({tag for tags in predictions for tag in tags}) == 1

    def _windows(self, examples: list[Example], labels: list[list[int]]) -> Windows:
        # Byte-level BPE knows a word by the space before it, which it doesn't add to the first.
        indent = int("Ġ" in "".join(self.backend.encode(" a").tokens))
        encodings = self.encodings([" " * indent + self.texts(one)[0] for one in examples])
        windows = Windows(self.inputs, self.settings)
        for example, ids, encoding in zip(examples, labels, encodings, strict=True):
            windows.add(example["words"], ids, encoding, indent)
        return windows


def tune(context: StepContext) -> dict[str, Any]:
    task = Tagging(context, Tuning.pick(context.settings))
    return task.tune(task.tags)


def score(context: StepContext) -> dict[str, Any]:
    settings = Scoring.pick(context.settings)
    task = Tagging(context, settings)
    task.tags = output_labels(task.config.to_dict(), settings.label_names)
    _check_tags(context, task.tags, task.facts["scored_tags"], task.facts["level"])
    return task.evaluate()


def _check_tags(context: StepContext, own: list[str], wanted: list[str], level: str) -> None:
    """A model that calls a person PER, where the file says person, would score 0 unexplained."""
    known, needed = set(own), set(wanted)
    if level == "entity":
        known = entity_types(own) if all(map(is_entity_tag, own)) else set()
        needed = entity_types(wanted)
    hint = "List the file's tag for each of the model's outputs under 'label_names'."
    if not known & needed:
        raise UserError(
            f"the model's tags ({name_some(own, 20)}) are not the file's "
            f"({name_some(wanted, 20)}). {hint}"
        )
    if lacking := sorted(needed - known):
        context.warn(f"The model has no output for {name_some(lacking)}, and so misses those.")
