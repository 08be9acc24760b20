"""Tunes and scores a model that marks an answer's first and last token (Devlin et al., 2019)."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from tokenizers import Encoding
from torch.nn import functional
from transformers import AutoModelForQuestionAnswering

from makelm.benchmarks.qa import questions
from makelm.benchmarks.qa.scores import answer_scores
from makelm.benchmarks.qa.spec import METRICS, Scoring, Tuning
from makelm.data.labelled.prepared import Example
from makelm.errors import UserError
from makelm.metrics.aggregates import Array
from makelm.models.fast_paths import EncoderPath, fast_path, padding_mask
from makelm.spelling import quoted
from makelm.store.context import StepContext
from makelm.training.engine import Engine
from makelm.training.head_tuning import Head, ModelInputs, TokenRows
from makelm.training.objective import Batch, LossModule, Tensors
from makelm.training.windowed_tasks import Columns, WindowedTask, window_starts

# Far below any logit, and finite even when two are added.
_NEVER = -1e30
_FAULTS = {
    "cut": "are cut short to leave room for their passage. Raise 'max_length'",
    "no window": "have an answer that fits no window, and are not trained on. Raise 'max_length'",
    "long": "have only answers that are longer than the model may give. Raise "
    "'max_answer_length', and 'stride' to as much",
}


class SpanFinder(LossModule):
    def __init__(self, model: Any, max_answer_length: int) -> None:
        super().__init__(model)
        self.path, self._longest = fast_path(model, EncoderPath), max_answer_length

    def forward(self, batch: Tensors) -> Tensors:
        inputs = {name: batch[name] for name in ("input_ids", "token_type_ids") if name in batch}
        used = batch["attention_mask"]
        if self.path:
            logits = self.path.token_logits(self.model, inputs | {"attention_mask": used})
        else:
            outputs = self.model(**inputs, attention_mask=padding_mask(self.model, used))
            logits = torch.stack([outputs.start_logits, outputs.end_logits], -1)
        # With padding in the softmax, a row's loss would depend on the others in its batch.
        logits = torch.where(used[..., None] > 0, logits.float(), _NEVER)
        if "span" in batch:
            return {"loss": functional.cross_entropy(logits, batch["span"], reduction="sum") / 2}
        return self._best_spans(logits, batch["passage"], batch["null"])

    def _best_spans(
        self, logits: torch.Tensor, passage: torch.Tensor, null: torch.Tensor
    ) -> Tensors:
        """Of all spans within each row's `passage`, which is its first place and its end."""
        places = torch.arange(logits.shape[1], device=logits.device)
        is_inside = (places >= passage[:, :1]) & (places < passage[:, 1:])
        starts, ends = torch.where(is_inside[..., None], logits, _NEVER).unbind(-1)
        longest = min(self._longest, len(places))
        following = functional.pad(ends, (0, longest - 1), value=_NEVER).unfold(1, longest, 1)
        score, best = (starts[..., None] + following).flatten(1).max(1)
        first = best // longest
        return {
            "best": torch.stack([first, first + best % longest], 1),
            "score": score,
            "null_score": logits[torch.arange(len(null), device=null.device), null].sum(1),
        }


@dataclass(frozen=True)
class Window:
    example: int
    passage: tuple[int, int]
    """The first place and the end of the passage's tokens in the row."""
    offsets: Array
    """Those tokens' first character and end in the context."""
    null: int
    """The place that stands for no answer: [CLS], or else the first."""
    span: tuple[int, int]
    """The answer's first and last place, or `null` twice if it is not whole in the window."""


class Windows(TokenRows):
    """Each row has the question, and a stretch of the passage."""

    def __init__(self, inputs: ModelInputs, settings: Scoring) -> None:
        super().__init__(inputs)
        self._settings, self._cls_id = settings, inputs.tokenizer.cls_token_id
        self.windows: list[Window] = []
        self.faults: Counter[str] = Counter()

    def add(self, index: int, example: Example, encoding: Encoding, *, to_train: bool) -> None:
        texts = np.array([-1 if text is None else text for text in encoding.sequence_ids])
        passage = np.flatnonzero(texts == 1)
        if not len(passage):
            context = quoted(example["context"])
            raise UserError(f"the tokenizer keeps nothing of the context {context}. Use another.")
        frame, overlap = self._frame(texts), self._settings.overlap
        room, before = self._settings.max_length - len(frame), int((frame < passage[0]).sum())
        offsets = np.array(encoding.offsets, np.int32)[passage]
        starts, spans = list(window_starts(len(passage), room, overlap)), _spans(example, offsets)
        first, last = spans[0] if to_train and spans else (-1, -1)
        if to_train and spans:
            if not 0 <= last - first < room:
                self.faults["no window"] += 1
                return
            if not any(start <= first and last < start + room for start in starts):
                starts.append(max(0, (first + last + 1 - room) // 2))  # One around the answer.
        elif spans:
            self.faults["long"] += not any(self._can_give(span, starts, room) for span in spans)
        values = {"input_ids": encoding.ids, "token_type_ids": encoding.type_ids}
        tokens = {name: np.array(values[name], np.int32) for name in self.columns}
        for start in starts:
            part = slice(start, start + room)
            kept = np.concatenate([frame[:before], passage[part], frame[before:]])
            for name, column in self.columns.items():
                column.append(tokens[name][kept])
            null = int(np.argmax((tokens["input_ids"][kept] == self._cls_id) & (texts[kept] < 0)))
            is_whole, shift = start <= first and last < start + room, before - start
            span = (first + shift, last + shift) if is_whole else (null, null)
            places = (before, before + len(passage[part]))
            self.windows.append(Window(index, places, offsets[part], null, span))

    def _frame(self, texts: Array) -> Array:
        """The places of what every window holds: the special tokens and the question."""
        question, special = np.flatnonzero(texts == 0), np.flatnonzero(texts < 0)
        if len(texts) > self._settings.max_length:
            # The question may take half of what the overlap leaves, so that windows advance.
            most = (self._settings.max_length - len(special) - self._settings.overlap) // 2
            self.faults["cut"] += len(question) > most
            question = question[:most]
        return np.sort(np.concatenate([special, question]))

    def _can_give(self, span: tuple[int, int], starts: list[int], room: int) -> bool:
        first, last = span
        is_seen = any(start <= first and last < start + room for start in starts)
        return is_seen and last - first < self._settings.max_answer_length

    def collate(self, rows: Sequence[int], *, with_labels: bool = True) -> Batch:
        tensors, num_tokens = self.padded(rows)
        for name in ("span",) if with_labels else ("passage", "null"):
            tensors[name] = torch.tensor([getattr(self.windows[row], name) for row in rows])
        return Batch(tensors, len(rows), num_tokens)

    def predict(self, engine: Engine) -> Iterator[tuple[slice, float]]:
        """For each example its best span's characters, and by how much no answer beats that."""
        rows = np.arange(len(self.windows))
        found = self.outputs(engine, rows, ["best", "score", "null_score"])
        best, scores, null_scores = (values.tolist() for values in found.values())
        for _, group in groupby(rows.tolist(), lambda row: self.windows[row].example):
            own = list(group)
            row = max(own, key=scores.__getitem__)
            window = self.windows[row]
            first, last = (place - window.passage[0] for place in best[row])
            # Windows that lack the answer rightly say so. The least sure of them decides.
            margin = min(null_scores[other] for other in own) - scores[row]
            yield slice(window.offsets[first, 0], window.offsets[last, 1]), margin


def _spans(example: Example, offsets: Array) -> list[tuple[int, int]]:
    """Each answer's first and last token in the passage."""
    spans = []
    for text, start in zip(example["answers"], example["answer_starts"], strict=True):
        begin, end = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
        first = np.searchsorted(offsets[:, 1], begin, side="right")
        spans.append((int(first), int(np.searchsorted(offsets[:, 0], end)) - 1))
    return spans


class QuestionAnswering(WindowedTask):
    settings: Scoring
    metrics = METRICS

    def __init__(self, context: StepContext, settings: Scoring) -> None:
        super().__init__(context, settings)
        self.head = Head(
            "span head", AutoModelForQuestionAnswering, "QUESTION_ANS",
            lambda model: SpanFinder(model, settings.max_answer_length),
        )  # fmt: skip

    def texts(self, example: Example) -> list[str]:
        return questions.texts(example)

    def training_rows(self, examples: list[Example]) -> Windows:
        windows = self._windows(examples, "training", to_train=True)
        if not windows.windows:
            raise UserError("no training answer fits into a window. Raise 'max_length'.")
        return windows

    def judge(self, engine: Engine, split: str, examples: list[Example]) -> Columns:
        is_v2 = self.facts["unanswerable"][split] > 0
        windows = self._windows(examples, "held-out" if split == "train" else split, to_train=False)
        columns: Columns = {"passage": [], "prediction": [], "exact_match": [], "f1": []}
        passages: dict[str, int] = {}
        for example, (span, margin) in zip(examples, windows.predict(engine), strict=True):
            abstains = is_v2 and margin > self.settings.no_answer_threshold
            prediction = "" if abstains else example["context"][span].strip()
            passage = passages.setdefault(example["context"], len(passages))
            scores = answer_scores(prediction, example["answers"], is_v2=is_v2)
            for column, value in zip(columns.values(), (passage, prediction, *scores), strict=True):
                column.append(value)
        return columns

    def _windows(self, examples: list[Example], name: str, *, to_train: bool) -> Windows:
        windows = Windows(self.inputs, self.settings)
        encodings = self.encodings([tuple(self.texts(example)) for example in examples])
        for index, (example, encoding) in enumerate(zip(examples, encodings, strict=True)):
            windows.add(index, example, encoding, to_train=to_train)
        for fault, count in (+windows.faults).items():
            self.context.warn(f"{count:,} of {len(examples):,} {name} questions {_FAULTS[fault]}.")
        return windows


def tune(context: StepContext) -> dict[str, Any]:
    task = QuestionAnswering(context, Tuning.pick(context.settings))
    if task.config.is_encoder_decoder:
        hint = "Use an encoder or a causal LM, or have it write its answers under 'benchmark: sft'."
        raise UserError(f"an encoder-decoder can't be tuned to mark spans. {hint}")
    return task.tune(["start", "end"])


def score(context: StepContext) -> dict[str, Any]:
    return QuestionAnswering(context, Scoring.pick(context.settings)).evaluate()
