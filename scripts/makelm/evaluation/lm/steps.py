"""The step that scores one causal LM on one corpus."""

import logging
import math
import time
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray
from transformers import AutoModelForCausalLM

from makelm.data.splits import Part
from makelm.data.token_ids import is_pair, open_stream
from makelm.data.tokenizer_files import TokenizerFiles, load_tokenizer
from makelm.errors import UserError
from makelm.evaluation.lm.windows import Windows
from makelm.models.folders import HfModel, load_model
from makelm.store.context import StepContext
from makelm.store.execute import mark_diverged
from makelm.study.entries.clm import TRAINED_LENGTH
from makelm.study.entries.lm import SPLIT, Lm
from makelm.study.steps import digest_of
from makelm.training.causal_lm import CausalLm
from makelm.training.engine import Engine
from makelm.training.engines import make_engine
from makelm.training.sampling import Indices
from makelm.training.scores import make_scores, write_examples

log = logging.getLogger(__name__)

_BATCH_TOKENS = 4096
_BATCHES_PER_ROUND = 8
_HASHED_TOKENS = 1 << 20
_PROGRESS_SECONDS = 30
_LARGEST_EXPONENT = 700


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
    if not engine.is_leader:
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
) -> tuple[Part, Indices, int]:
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
    return Part(stream, 0, int(ends[-1])), ends, num_bytes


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
        if engine.is_leader and time.monotonic() - reported > _PROGRESS_SECONDS:
            log.info("%s: scored %d of %d windows", context.name, indices.stop, windows.count)
            reported = time.monotonic()
    return losses


def _digest(text: Part) -> str:
    digest = xxhash.xxh3_128()
    for start in range(0, text.num_tokens, _HASHED_TOKENS):
        digest.update(text.read(start, min(_HASHED_TOKENS, text.num_tokens - start)).tobytes())
    return digest.hexdigest()
