"""What every pretraining objective shares: its settings, and the steps from text to shards."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, model_validator

from makelm.errors import UserError
from makelm.study.architecture import Architecture
from makelm.study.bpe_files import AnyTokenizer, BpeFiles, add_bpe_files
from makelm.study.builder import Builder
from makelm.study.checks import check_length, position_offset
from makelm.study.document import Address
from makelm.study.fan_out import Cell, Entry
from makelm.study.leaks import leak_notes
from makelm.study.runs import Model, Table
from makelm.study.schema import Distinct
from makelm.study.settings import InvalidSetting, Keying, OneOrMore
from makelm.study.size_axis import check_size_axis
from makelm.study.sources import (
    corpus_input,
    dataset_notes,
    find_dataset,
    find_models,
    model_requirement,
    plugin_inputs,
    tokenizer_input,
)
from makelm.study.steps import Input, Kind, Requirement, Step, Stored
from makelm.study.sweep import VALIDATION_LOSS, Trial, by_replicates, require_same, sweep
from makelm.study.tokenizers import TrainedTokenizer
from makelm.study.training import Share, Training

TRAIN_TOKENIZER = Kind(
    "tokenizer", "preprocess", 1, "makelm.data.corpus.train_tokenizer:train_tokenizer",
    "train_tokenizer",
)  # fmt: skip
SHARDS = Kind(
    "shards", "preprocess", 1, "makelm.data.corpus.shards:merge_shards", "merge_shards",
    part_function="makelm.data.corpus.shards:tokenize_pieces", part_rule="tokenize_pieces",
)  # fmt: skip
DEFAULT_POSITIONS = 512

AddCorpus = Callable[[Builder, Cell[Any], int, Input], dict[str, Input]]
"""Gives the inputs for the cell's corpus of this number, with this tokenizer."""


class Pretraining(Training):
    corpus: Annotated[OneOrMore[str], Distinct, Keying.NEVER]
    """The datasets to train on, pooled."""
    tokenizer: Annotated[AnyTokenizer | None, Keying.NEVER] = None
    """A hub name, a folder, `{train: ...}` or `{vocab_file: ..., merge_file: ...}`. Left out when
    continuing from a checkpoint."""
    model: Architecture
    """A size, or a group of settings."""
    sequence_length: Annotated[int, Field(ge=4)] = 128
    """Tokens in one example."""
    holdout_fraction: Share = 0.02
    """The share of documents kept out of training, chosen by a hash of their text."""
    max_eval_examples: PositiveInt = 512
    """Held-out examples to score, spread evenly over the held-out text."""
    eval_interval: Annotated[PositiveInt | None, Keying.NEVER] = None
    """Updates between held-out scores. By default a quarter of the run, and at most 1,000."""
    snapshots: Annotated[OneOrMore[PositiveInt], Distinct] | None = None
    """Steps at which to save the model too. Other entries use them as `NAME/snapshots`."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if not self.model.from_scratch and self.tokenizer:
            raise InvalidSetting("tokenizer", "the checkpoint brings its own. Remove this one")
        if self.model.from_scratch and not self.tokenizer:
            raise ValueError("add a 'tokenizer': a hub name, a folder, or {train: wordpiece}")
        if self.sequence_length > (self.model.max_positions or self.sequence_length):
            raise InvalidSetting("model.max_positions", f"use {self.sequence_length} or more")
        if self.snapshots and not self.steps:
            raise InvalidSetting("snapshots", "snapshots need a budget in 'steps'")
        if self.snapshots and self.steps and max(self.snapshots) >= self.steps:
            raise InvalidSetting("snapshots", f"list only steps before the last, {self.steps}")
        return self

    @property
    def positions(self) -> int:
        """The size of the position table of a model built from scratch."""
        longest = self.model.max_positions or max(DEFAULT_POSITIONS, self.sequence_length)
        return longest + position_offset(self.model.type)


def plan_pretraining(
    builder: Builder,
    entry: Entry,
    settings: type[Pretraining],
    add_trial: Callable[[Builder, Trial], Step],
    *,
    family: str,
    notes: Sequence[str],
    columns: Sequence[tuple[str, str]] = (("validation", "loss"),),
    scored_on: Sequence[str] = (),
) -> list[Model]:
    """`scored_on` names the objective's own settings that change its held-out score's meaning."""
    models: list[Model] = []
    corpora: list[str] = []
    leaks: list[str] = []
    shared = ("corpus", "tokenizer", "sequence_length", "holdout_fraction", "max_eval_examples")
    for cells in entry.arms(settings):
        require_same(cells, (*shared, "snapshots", *scored_on))
        first = cells[0]
        for cell in cells:
            check_size_axis(builder, cell)
            _warn_of_long_warmup(builder, cell)
        for starts in by_replicates(_starts(builder, cells)):
            leaks += leak_notes(builder, first, starts, first.settings.corpus)
            finals = sweep(
                builder, cells, starts, lambda trial: add_trial(builder, trial),
                task="+".join(first.settings.corpus), columns=columns, criterion=VALIDATION_LOSS,
            )  # fmt: skip
            for final in finals:
                models += [
                    _snapshot(final, step) for step in sorted(first.settings.snapshots or [])
                ]
                models.append(final)
                _remember_limit(builder, final, cells)
        corpora += first.settings.corpus
    sentences = (*notes, *dict.fromkeys(leaks), *dataset_notes(builder, corpora))
    builder.tables.append(Table(entry.name, "pretrain", family, sentences))
    return models


def add_pretraining(
    builder: Builder,
    trial: Trial,
    kind: Kind,
    *,
    tokenizer_check: str = "makelm.study.checks:has_tokenizer",
    add_corpus: AddCorpus | None = None,
) -> Step:
    """A trial with the inputs `tokenizer`, `corpus.N`, and `model` where it continues from one."""
    cell, start = trial.cell, trial.start
    settings: Pretraining = cell.settings
    inputs = plugin_inputs(builder, cell)
    requirements = []
    if start.source:
        inputs["model"] = inputs["tokenizer"] = start.source
        requirements.append(
            model_requirement(cell, start, "sequence_length", settings.sequence_length)
        )
        check_known_limit(builder, cell, start, "sequence_length")
    else:
        inputs["tokenizer"] = add_tokenizer(builder, cell)
    place = cell.place("model", "checkpoint") if start.source else cell.place("tokenizer")
    requirements.append(Requirement("tokenizer", tokenizer_check, place))
    for index in range(len(settings.corpus)):
        inputs |= (add_corpus or _add_hashed_split)(builder, cell, index, inputs["tokenizer"])
    return builder.add(
        kind,
        trial.name,
        settings,
        inputs,
        extra={"seed": trial.seed},
        requirements=tuple(requirements),
    )


def add_tokenizer(builder: Builder, cell: Cell[Any], field: str = "tokenizer") -> Input:
    choice = getattr(cell.settings, field)
    if isinstance(choice, BpeFiles):
        return add_bpe_files(builder, cell, field, choice)
    if not isinstance(choice, TrainedTokenizer):
        return tokenizer_input(builder, cell, (field,), choice)
    names = cell.settings.corpus
    inputs = {
        f"corpus.{index}": corpus_input(builder, cell, ("corpus", index), name)
        for index, name in enumerate(names)
    }
    settings = {
        "tokenizer": choice.keyed(),
        "corpora": [builder.study.datasets[name].reading() for name in names],
    }
    title = f"{choice.train} of {choice.vocab_size} on {'+'.join(names)}"
    return builder.add(TRAIN_TOKENIZER, title, settings, inputs).output()


def add_dataset_shards(
    builder: Builder, cell: Cell[Any], field: Address, name: str, tokenizer: Input, **settings: Any
) -> Stored:
    """The token shards of the dataset that `field` names. `settings` go over the dataset's own."""
    dataset = find_dataset(builder, cell, field, name)
    inputs = {"corpus": corpus_input(builder, cell, field, name), "tokenizer": tokenizer}
    settings = dataset.reading() | {"deduplicate": dataset.deduplicate} | settings
    settings["append_eod"] = True
    return builder.add(SHARDS, name, settings, inputs).output()


def check_known_limit(builder: Builder, cell: Cell[Any], model: Model, field: str) -> None:
    """Refuse a length that a model of this study won't take, before that model is trained."""
    limit = builder.memo.get(("positions", model.source))
    try:
        check_length(getattr(cell.settings, field), limit or getattr(cell.settings, field))
    except UserError as error:
        raise cell.error(field, f"{model.name}: {error}") from None


def _add_hashed_split(
    builder: Builder, cell: Cell[Any], index: int, tokenizer: Input
) -> dict[str, Input]:
    shards = add_dataset_shards(
        builder, cell, ("corpus", index), cell.settings.corpus[index], tokenizer,
        holdout_fraction=cell.settings.holdout_fraction,
    )  # fmt: skip
    return {f"corpus.{index}": shards}


def _warn_of_long_warmup(builder: Builder, cell: Cell[Any]) -> None:
    """A budget in epochs has no known length yet. For it the training loop warns."""
    settings: Pretraining = cell.settings
    schedule = settings.schedule
    by_tokens = -(-(settings.tokens or 0) // (settings.batch_size * settings.sequence_length))
    steps, warmup = settings.steps or by_tokens, schedule.warmup_steps
    if warmup is None:
        warmup = round(schedule.warmup_fraction * (schedule.decay_steps or steps))
    if 0 < steps < warmup:
        builder.warn(
            f"{cell.place('schedule')}: warmup takes {warmup:,} updates and the run only "
            f"{steps:,}, so it ends at {steps / warmup:.1%} of the learning rate. "
            "Train longer, or shorten the warmup."
        )


def _remember_limit(builder: Builder, model: Model, cells: Sequence[Cell[Any]]) -> None:
    if cells[0].settings.model.from_scratch:
        builder.memo["positions", model.source] = min(
            cell.settings.positions - position_offset(cell.settings.model.type) for cell in cells
        )


def _starts(builder: Builder, cells: Sequence[Cell[Any]]) -> list[Model]:
    checkpoint = cells[0].settings.model.checkpoint
    for cell in cells:
        if cell.settings.model.checkpoint != checkpoint:
            raise cell.error("model.checkpoint", "compare checkpoints in 'matrix', not in 'grid'.")
    if checkpoint:
        return find_models(builder, cells[0], ("model", "checkpoint"), checkpoint)
    return [Model(cells[0].entry.name, None)]


def _snapshot(final: Model, step: int) -> Model:
    assert isinstance(final.source, Stored)
    subpath = f"{final.source.subpath.removesuffix('model')}snapshot-{step}"
    return replace(final, source=replace(final.source, subpath=subpath), snapshot=step)
