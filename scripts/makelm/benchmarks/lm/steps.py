"""Scores a causal LM on a corpus, through a sliding window that predicts each token once."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM

from makelm.benchmarks.lm.spec import SPLIT, Lm
from makelm.data.token_ids import is_pair, open_stream
from makelm.data.token_stream import TokenSpan
from makelm.data.tokenizers.loading import TokenizerFiles, load_tokenizer
from makelm.errors import UserError
from makelm.metrics.scores import make_scores, write_examples
from makelm.models.folders import HfModel, load_model
from makelm.planning.model_checks import TRAINED_LENGTH
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext
from makelm.store.execute import mark_diverged
from makelm.training.causal_lm import CausalLm
from makelm.training.causal_rows import next_token_batch
from makelm.training.engine import Engine
from makelm.training.engines import make_engine
from makelm.training.objective import Batch
from makelm.training.sampling import Indices

log = logging.getLogger(__name__)

_BATCH_TOKENS = 4096
_BATCHES_PER_ROUND = 8
_HASHED_TOKENS = 1 << 20
_PROGRESS_SECONDS = 30
_LARGEST_EXPONENT = 700


class Windows:
    """The first window scores all its tokens, and each later one those that are new in it.

    The token `first` stands before the text. With `repeat_first` it begins every window, in place
    of the oldest token, and so the stride is at most one less than the window.
    """

    def __init__(
        self, text: TokenSpan, window: int, stride: int, first: int, repeat_first: bool
    ) -> None:
        self._text, self._first, self._repeat_first = text, first, repeat_first
        self._length = min(window, text.num_tokens)
        self.stride = min(stride, window - repeat_first)
        self.count = 1 + math.ceil((text.num_tokens - self._length) / self.stride)

    def scored_before(self, index: int) -> int:
        """How many tokens the windows before this one score."""
        if index == 0:
            return 0
        return min(self._text.num_tokens, self._length + (index - 1) * self.stride)

    def collate(self, indices: Sequence[int]) -> Batch:
        rows = np.full((len(indices), self._length + 1), self._first, np.int64)
        scored = np.zeros((len(indices), self._length), bool)
        for place, index in enumerate(indices):
            end = self.scored_before(index + 1)
            size = self._length + (index > 0 and not self._repeat_first)
            rows[place, -size:] = self._text.read(end - size, size)
            scored[place, self.scored_before(index) - end :] = True
        return next_token_batch(rows, scored)


def score(context: StepContext) -> dict[str, Any]:
    settings, folder = Lm.pick(context.settings), context.paths["model"]
    assert settings.window and settings.stride
    tokenizer = load_tokenizer(folder)
    text, ends, num_bytes = _read_corpus(context, settings, tokenizer)
    model, new = load_model(AutoModelForCausalLM, folder)
    objective = CausalLm(model)
    if new:
        raise UserError(f"{folder} has no trained {min(new)}. Score a model that predicts tokens.")
    bos = _expects_bos(model, tokenizer) if settings.bos is None else settings.bos
    first = tokenizer.bos_id if bos else tokenizer.end_of_document_id
    if first is None:
        role = "bos_token" if bos else "eos_token"
        raise UserError(f"{folder}: the tokenizer has no {role}. Name one in its settings file.")
    windows = Windows(text, settings.window, settings.stride, first, bos)
    engine = make_engine(context, objective, settings.precision)
    losses = _document_losses(context, engine, windows, ends, settings.window)
    if not engine.is_rank_zero:
        return {}
    loss = float(losses.sum()) / text.num_tokens
    if not loss < _LARGEST_EXPONENT:
        return mark_diverged(context, "the perplexity was not finite")
    targets = np.diff(ends, prepend=0).tolist()
    columns = {"index": range(len(ends)), "loss": losses.tolist(), "targets": targets}
    write_examples(context.folder, SPLIT, columns)
    protocol = {"window": settings.window, "stride": settings.stride}
    by_token = {"perplexity": math.exp(loss), "loss": loss}
    by_byte = {"bits_per_byte": float(losses.sum()) / math.log(2) / num_bytes}
    return {
        "status": "ok",
        "scores": [
            *make_scores(SPLIT, by_token, len(ends), digest_of([_digest(text), protocol])),
            *make_scores(SPLIT, by_byte, len(ends), digest_of([len(ends), num_bytes, protocol])),
        ],
        "window": settings.window,
        "stride": windows.stride,
        "bos": bos,
        "tokens": text.num_tokens,
        "bytes": num_bytes,
    }


def _read_corpus(
    context: StepContext, settings: Lm, tokenizer: TokenizerFiles
) -> tuple[TokenSpan, Indices, int]:
    """The tokens to score, where each document ends, and the size of their text in UTF-8."""
    split = "validation" if settings.holdout_fraction else "train"
    stream = open_stream(context, "corpus", split)
    ends = stream.document_ends()[: settings.max_examples]
    if is_pair(context, "corpus"):
        sizes = np.diff(ends, prepend=0).tolist()
        documents = (stream.read(end - size, size) for end, size in zip(ends, sizes, strict=True))
        num_bytes = sum(len(tokenizer.backend.decode(ids.tolist()).encode()) for ids in documents)
    else:
        num_bytes = context.input_results["corpus"][split]["bytes"]
    if not num_bytes:
        raise UserError(f"'{settings.dataset}' holds no text. Check the files that it names.")
    return TokenSpan(stream, 0, int(ends[-1])), ends, num_bytes


def _expects_bos(model: HfModel, tokenizer: TokenizerFiles) -> bool:
    """Our own pretraining never shows a model the start token, whatever its tokenizer adds."""
    adds_it = tokenizer.backend.encode("").ids[:1] == [tokenizer.bos_id]
    return adds_it and not hasattr(model.config, TRAINED_LENGTH)


def _document_losses(
    context: StepContext, engine: Engine, windows: Windows, ends: Indices, window: int
) -> NDArray[np.float64]:
    batch_size = context.resources.micro_batch_size or max(1, _BATCH_TOKENS // window)
    size = batch_size * engine.num_ranks * _BATCHES_PER_ROUND
    losses, reported = np.zeros(len(ends)), time.monotonic()
    for start in range(0, windows.count, size):
        indices = range(start, min(start + size, windows.count))
        rows = engine.collect(indices, windows.collate, ["token_loss"], batch_size)["token_loss"]
        each = rows[windows.collate(indices).tensors["scored"]].double().numpy()
        places = windows.scored_before(start) + np.arange(len(each))
        np.add.at(losses, ends.searchsorted(places, "right"), each)
        if engine.is_rank_zero and time.monotonic() - reported > _PROGRESS_SECONDS:
            log.info("%s: scored %d of %d windows", context.name, indices.stop, windows.count)
            reported = time.monotonic()
    return losses


def _digest(text: TokenSpan) -> str:
    digest = xxhash.xxh3_128()
    for start in range(0, text.num_tokens, _HASHED_TOKENS):
        digest.update(text.read(start, min(_HASHED_TOKENS, text.num_tokens - start)).tobytes())
    return digest.hexdigest()
