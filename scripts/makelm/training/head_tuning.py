"""Tunes a model with a new head on labelled examples, and scores one that has its head."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from makelm.config.head_tuning import HeadTuning
from makelm.config.training import Precision
from makelm.data.tokenizers.loading import load_hf_tokenizer
from makelm.data.tokenizers.prompts import close_texts
from makelm.errors import UserError
from makelm.models.adapters import add_lora, save_tuned
from makelm.models.folders import AutoClass, HfModel, load_model, reset_head
from makelm.store.context import StepContext
from makelm.store.execute import mark_diverged
from makelm.training.continuation import seed_after
from makelm.training.engine import Engine
from makelm.training.engines import make_engine
from makelm.training.loop import Diverged, Loop, seed_rng
from makelm.training.objective import Batch, DataLoader, LossModule, Tensors
from makelm.training.sampling import Indices, LengthGrouped

Scores = list[dict[str, Any]]
IGNORED = -100
_EVAL_BATCH_SIZE = 64


@dataclass(frozen=True)
class Head:
    name: str
    auto_class: AutoClass
    peft_task: str
    loss_module: Callable[[HfModel], LossModule]


@dataclass(frozen=True)
class ModelInputs:
    """How a model takes its text."""

    folder: Path
    with_types: bool
    pad_id: int

    @classmethod
    def of(cls, folder: Path, config: Any) -> "ModelInputs":
        """Sets the padding id in `config`, by which a decoder's classifier finds the last token."""
        tokenizer = _tokenizer(folder := folder.resolve())
        has_types = getattr(config, "type_vocab_size", 0) > 1
        if getattr(config, "pad_token_id", None) not in range(len(tokenizer)):
            config.pad_token_id = tokenizer.pad_token_id
        with_types = has_types and "token_type_ids" in tokenizer.model_input_names
        return cls(folder, with_types, config.pad_token_id)

    @property
    def tokenizer(self) -> Any:
        return _tokenizer(self.folder)

    @property
    def names(self) -> list[str]:
        return ["input_ids", *(["token_type_ids"] if self.with_types else [])]


@functools.lru_cache(2)
def _tokenizer(model: Path) -> Any:
    tokenizer = load_hf_tokenizer(model)
    close_texts(tokenizer)
    if tokenizer.pad_token_id is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


class TokenRows(ABC):
    """Rows of token ids, padded only when a batch is drawn."""

    def __init__(self, inputs: ModelInputs) -> None:
        self.columns: dict[str, list[Indices]] = {name: [] for name in inputs.names}
        """Each has a value for each token."""
        self._padding = {"input_ids": inputs.pad_id, "labels": IGNORED}

    @functools.cached_property
    def lengths(self) -> Indices:
        return np.array([len(row) for row in self.columns["input_ids"]])

    @abstractmethod
    def collate(self, rows: Sequence[int], *, with_labels: bool = True) -> Batch: ...

    def padded(self, rows: Sequence[int]) -> tuple[Tensors, int]:
        """The columns with their attention mask, and the number of tokens."""
        lengths = self.lengths[list(rows)]
        used = np.arange(lengths.max()) < lengths[:, None]
        tensors = {"attention_mask": torch.from_numpy(used.astype(np.int64))}
        for name, column in self.columns.items():
            padded = np.full(used.shape, self._padding.get(name, 0), np.int64)
            padded[used] = np.concatenate([column[row] for row in rows])
            tensors[name] = torch.from_numpy(padded)
        return tensors, int(lengths.sum())

    def outputs(self, engine: Engine, rows: Indices, names: Sequence[str]) -> Tensors:
        """The loss module's outputs for `rows`, in that order. Batches go by length."""
        order = np.argsort(self.lengths[rows], kind="stable")
        collate = functools.partial(self.collate, with_labels=False)
        found = engine.collect(rows[order].tolist(), collate, names, _EVAL_BATCH_SIZE)
        if not all(values.isfinite().all() for values in found.values()):
            raise Diverged("its predictions were not finite")
        return {name: values[np.argsort(order)] for name, values in found.items()}


class LabelledDataLoader(DataLoader):
    def __init__(self, encoded: TokenRows, rows: Indices, batch_size: int, seed: int) -> None:
        self._encoded, self._rows = encoded, rows
        self._order = LengthGrouped(encoded.lengths[rows], batch_size, seed)
        self.steps_per_epoch = self._order.steps_per_epoch
        self.tokens_per_step = encoded.lengths[rows].sum() / self.steps_per_epoch

    def samples(self, step: int) -> Sequence[int]:
        return self._rows[self._order.batch(step)].tolist()  # type: ignore[no-any-return]

    def collate(self, samples: Sequence[int]) -> Batch:
        return self._encoded.collate(samples)


def tune_head(
    context: StepContext,
    settings: HeadTuning,
    config: Any,
    head: Head,
    *,
    outputs: Sequence[str],
    train: TokenRows,
    rows: Indices,
    score: Callable[[Engine], Scores],
    facts: dict[str, Any],
) -> dict[str, Any]:
    """One trial on `rows` of `train`. `outputs` names the head's, and `facts` join the result."""
    seed, names = context.settings["seed"], dict(enumerate(outputs))
    is_known = hasattr(config, "makelm_scoring") and names == config.id2label
    order = seed_after(context.paths["model"], seed) if is_known else seed
    config.id2label, config.label2id = names, {name: index for index, name in names.items()}
    # Travels with the model, so that test sets are read as its dev set was.
    config.makelm_scoring = settings.model_dump(include={"max_length", "precision"})
    seed_rng(seed)
    model, new = load_model(head.auto_class, context.paths["model"], config)
    new |= reset_head(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name in new or not settings.freeze_encoder
    parameters = sum(parameter.numel() for parameter in model.parameters())
    is_lora = settings.method == "lora"
    adapter = add_lora(model, settings.lora, head.peft_task, new) if is_lora else None
    engine = make_engine(context, head.loss_module(model), settings.precision, settings)
    loader = LabelledDataLoader(train, rows, settings.batch_size, order)
    try:
        state = Loop(context, settings, engine, loader).run()
        scores = score(engine)
    except Diverged as error:
        return mark_diverged(context, str(error)) if engine.is_rank_zero else {}
    weights = engine.weights()
    if engine.is_rank_zero:
        save_tuned(context, model, weights, adapter, merge=settings.lora.merge)
    return {
        "status": "ok",
        "scores": scores,
        "steps": state.step,
        "tokens": state.tokens,
        "parameters": parameters,
        **({"warnings": state.warnings} if state.warnings else {}),
        **facts,
    }


def run_tuned(
    context: StepContext,
    precision: Precision,
    config: Any,
    head: Head,
    run: Callable[[Engine], dict[str, Any]],
) -> dict[str, Any]:
    """A step's result, from `run` on the model as it is."""
    model, new = load_model(head.auto_class, context.paths["model"], config)
    if new:
        hint = "Put it in a 'finetune' entry."
        raise UserError(f"the model has no trained {head.name}: it lacks {min(new)}. {hint}")
    engine = make_engine(context, head.loss_module(model), precision)
    try:
        return {"status": "ok", **run(engine)}
    except Diverged as error:
        return mark_diverged(context, str(error)) if engine.is_rank_zero else {}
