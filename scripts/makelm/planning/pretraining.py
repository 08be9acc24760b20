"""What every pretraining objective shares: its settings, and the steps from text to shards."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, WrapValidator, model_validator

from makelm.config.amounts import Amount, Count
from makelm.config.architecture import Architecture
from makelm.config.datasets import TrainedTokenizer
from makelm.config.document import Address
from makelm.config.schema import Distinct
from makelm.config.settings import InvalidSetting, Keying, OneOrMore, Settings
from makelm.config.training import Share, Training
from makelm.errors import UserError
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config, Entry
from makelm.planning.model_checks import check_length, position_offset
from makelm.planning.pretraining_checks import (
    check_head_scale,
    check_size_axis,
    leak_notes,
    warn_of_many_passes,
    warn_of_unused_router_loss,
)
from makelm.planning.runs import Model, Table
from makelm.planning.sources import (
    cleaned_corpus,
    code_inputs,
    corpus_with_reading,
    dataset_notes,
    find_models,
    local_input,
    model_requirement,
    plugin_inputs,
    tokenizer_input,
)
from makelm.planning.steps import Input, Requirement, Step, StepType, Stored
from makelm.planning.sweep import VALIDATION_LOSS, Trial, by_replicates, require_same, sweep
from makelm.planning.trunks import has_trunk
from makelm.registry import plugin_reference
from makelm.spelling import quoted

COPY_TOKENIZER = StepType(
    "bpe_files", "preprocess", 1, "makelm.data.tokenizers.loading:copy_tokenizer",
    "copy_tokenizer", light=True,
)  # fmt: skip
TRAIN_TOKENIZER = StepType(
    "tokenizer", "preprocess", 1, "makelm.data.corpus.tokenizer_training:train_tokenizer",
    "train_tokenizer", work="makelm.cost.work:count_tokenizer",
)  # fmt: skip
SHARDS = StepType(
    "shards", "preprocess", 1, "makelm.data.corpus.shards:merge_shards", "merge_shards",
    part_function="makelm.data.corpus.shards:tokenize_pieces", part_rule="tokenize_pieces",
    work="makelm.cost.work:count_shards",
)  # fmt: skip
DEFAULT_POSITIONS = 512

AddCorpus = Callable[[Builder, Config[Any], int, Input], dict[str, Input]]
"""Gives the inputs for the configuration's corpus of this number, with this tokenizer."""


class BpeFiles(Settings):
    vocab_file: str
    """The JSON file that maps tokens to ids, such as `gpt2-vocab.json`."""
    merge_file: str
    """The list of merges, such as `gpt2-merges.txt`."""


def _by_its_keys(value: Any, validate: Any) -> Any:
    # Deciding here keeps the union's other branches out of error messages.
    if not isinstance(value, dict):
        try:
            return validate(value)
        except ValueError:
            hint = "Name one, or train one, as in {train: bpe}"
            raise ValueError(f"{quoted(value)} is no tokenizer. {hint}") from None
    are_files = any(str(key).endswith("file") for key in value)
    return (BpeFiles if are_files else TrainedTokenizer).model_validate(value)


AnyTokenizer = Annotated[str | TrainedTokenizer | BpeFiles, WrapValidator(_by_its_keys)]


def add_bpe_files(builder: Builder, config: Config[Any], field: str, files: BpeFiles) -> Stored:
    inputs = {
        role: local_input(builder, written, config.place(field, role)) for role, written in files
    }
    return builder.add(COPY_TOKENIZER, files.vocab_file, {}, inputs).output()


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
    flops: Amount | None = None
    """The budget in the model's FLOPs, forward and backward, as `runs.csv` counts them."""
    tokens_per_parameter: PositiveFloat | None = None
    """The budget in tokens for each of the model's parameters, embeddings included."""
    snapshots: Annotated[OneOrMore[Count], Distinct] | None = None
    """Steps at which to save the model too. Other entries use them as `NAME/snapshots`."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if not self.model.from_scratch and self.tokenizer:
            raise InvalidSetting("tokenizer", "the checkpoint brings its own. Remove this one")
        if self.model.from_scratch and not self.tokenizer:
            raise ValueError("add a 'tokenizer': a hub name, a folder, or {train: wordpiece}")
        if self.sequence_length > (self.model.max_positions or self.sequence_length):
            raise InvalidSetting("model.max_positions", f"use {self.sequence_length} or more")
        if self.snapshots and self.hours:
            raise InvalidSetting("snapshots", "a budget in hours has no known steps. Use another")
        if self.snapshots and (last := self.planned_steps) and max(self.snapshots) >= last:
            raise InvalidSetting("snapshots", f"list only steps before the last, {last}")
        return self

    @property
    def planned_steps(self) -> int | None:
        """None where it takes the data or the model to tell."""
        by_tokens = self.tokens and -(-self.tokens // (self.batch_size * self.sequence_length))
        return self.steps or by_tokens

    @property
    def usual_length(self) -> int:
        """Tokens in an example, as far as planning can guess."""
        return self.sequence_length

    @property
    def positions(self) -> int:
        """The size of the position table of a model built from scratch."""
        longest = self.model.max_positions or max(DEFAULT_POSITIONS, self.sequence_length)
        return longest + position_offset(self.model.type)


def plan_pretraining(
    builder: Builder,
    entry: Entry,
    settings: type[Any],
    add_trial: Callable[[Builder, Trial], Step],
    *,
    notes: Sequence[str],
    columns: Sequence[tuple[str, str]] = (("validation", "loss"),),
    scored_on: Sequence[str] = (),
) -> list[Model]:
    """`scored_on` names the objective's own settings that change its held-out score's meaning."""
    models: list[Model] = []
    corpora: list[str] = []
    leaks: list[str] = []
    shared = ("corpus", "tokenizer", "sequence_length", "holdout_fraction", "max_eval_examples")
    arms = entry.arms(settings)
    for configs in arms:
        require_same(configs, (*shared, "snapshots", *scored_on))
        first = configs[0]
        for config in configs:
            if config.settings.flops and plugin_reference(entry.raw["objective"]):
                raise config.error("flops", "your own loss's FLOPs are unknown. Use 'tokens'.")
            check_size_axis(builder, config)
            warn_of_unused_router_loss(builder, config)
            _warn_of_long_warmup(builder, config)
        validation = getattr(first.settings, "validation_corpus", None)
        scored = [validation] if validation else first.settings.corpus
        for starts in by_replicates(_starts(builder, configs)):
            leaks += leak_notes(builder, first, starts, scored)
            finals = sweep(
                builder, configs, starts, lambda trial: add_trial(builder, trial),
                task="+".join(scored), columns=columns, criterion=VALIDATION_LOSS,
            )  # fmt: skip
            for final in finals:
                early = (_snapshot(final, step) for step in sorted(first.settings.snapshots or []))
                for model in (*early, final):
                    models.append(model)
                    builder.memo["trained length", model.source] = first.settings.sequence_length
                _remember_limit(builder, final, configs)
        for config in configs:
            warn_of_many_passes(builder, config)
        corpora += [*first.settings.corpus, *scored]
    if models and builder.steps[builder.runs[-1].step.key].kind.shares_trunk:
        _warn_of_unshared_trunks(builder, [configs[0] for configs in arms])
    sentences = (*notes, *dict.fromkeys(leaks), *dataset_notes(builder, corpora))
    builder.tables.append(Table(entry.name, "pretrain", first.settings.objective, sentences))
    return models


def add_pretraining(
    builder: Builder,
    trial: Trial,
    kind: StepType,
    *,
    tokenizer_check: str = "makelm.planning.model_checks:has_tokenizer",
    add_corpus: AddCorpus | None = None,
) -> Step:
    """A trial with the inputs `tokenizer`, `corpus.N`, and `model` where it continues from one."""
    config, start = trial.config, trial.start
    settings: Pretraining = config.settings
    check_head_scale(config, kind)
    inputs = plugin_inputs(builder, config)
    if plugin := plugin_reference(settings.model.type):
        inputs |= code_inputs(builder, *plugin, "architecture", config.place("model", "type"))
    requirements = []
    if start.source:
        inputs["model"] = inputs["tokenizer"] = start.source
        requirements.append(
            model_requirement(config, start, "sequence_length", settings.sequence_length)
        )
        check_known_limit(builder, config, start, "sequence_length")
    else:
        inputs["tokenizer"] = add_tokenizer(builder, config)
    place = config.place("model", "checkpoint") if start.source else config.place("tokenizer")
    requirements.append(Requirement("tokenizer", tokenizer_check, place))
    for index in range(len(settings.corpus)):
        inputs |= (add_corpus or add_hashed_split)(builder, config, index, inputs["tokenizer"])
    return builder.add(
        kind,
        trial.name,
        settings,
        inputs,
        extra={"seed": trial.seed},
        requirements=tuple(requirements),
    )


def add_tokenizer(builder: Builder, config: Config[Any], field: str = "tokenizer") -> Input:
    choice = getattr(config.settings, field)
    if isinstance(choice, BpeFiles):
        return add_bpe_files(builder, config, field, choice)
    if not isinstance(choice, TrainedTokenizer):
        return tokenizer_input(builder, config, (field,), choice)
    names = choice.corpus or config.settings.corpus
    place = (field, "corpus") if choice.corpus else ("corpus",)
    corpora = [cleaned_corpus(builder, config, (*place, n), name) for n, name in enumerate(names)]
    inputs = {f"corpus.{index}": text for index, (text, _) in enumerate(corpora)}
    settings = {"tokenizer": choice.keyed(), "corpora": [reading for _, reading in corpora]}
    title = f"{choice.train} of {choice.vocab_size} on {'+'.join(names)}"
    return builder.add(TRAIN_TOKENIZER, title, settings, inputs).output()


def add_dataset_shards(
    builder: Builder,
    config: Config[Any],
    field: Address,
    name: str,
    tokenizer: Input,
    **settings: Any,
) -> Stored:
    """The token shards of the dataset that `field` names. `settings` go over the dataset's own."""
    corpus, reading = corpus_with_reading(builder, config, field, name)
    settings = reading | settings | {"append_eod": True}
    return builder.add(SHARDS, name, settings, {"corpus": corpus, "tokenizer": tokenizer}).output()


def check_known_limit(builder: Builder, config: Config[Any], model: Model, field: str) -> None:
    """Refuse a length that a model of this study won't take, before that model is trained."""
    limit = builder.memo.get(("positions", model.source))
    try:
        check_length(getattr(config.settings, field), limit or getattr(config.settings, field))
    except UserError as error:
        raise config.error(field, f"{model.name}: {error}") from None


def add_hashed_split(
    builder: Builder, config: Config[Any], index: int, tokenizer: Input
) -> dict[str, Input]:
    shards = add_dataset_shards(
        builder, config, ("corpus", index), config.settings.corpus[index], tokenizer,
        holdout_fraction=config.settings.holdout_fraction,
    )  # fmt: skip
    return {f"corpus.{index}": shards}


def _warn_of_long_warmup(builder: Builder, config: Config[Any]) -> None:
    """A budget in epochs has no known length yet. For it the training loop warns."""
    settings: Pretraining = config.settings
    schedule = settings.schedule
    by_tokens = -(-(settings.tokens or 0) // (settings.batch_size * settings.sequence_length))
    steps, warmup = settings.steps or by_tokens, schedule.warmup_steps
    if warmup is None:
        warmup = round(schedule.warmup_fraction * (schedule.decay_steps or steps))
    if 0 < steps < warmup:
        builder.warn(
            f"{config.place('schedule')}: warmup takes {warmup:,} updates and the run only "
            f"{steps:,}, so it ends at {steps / warmup:.1%} of the learning rate. "
            "Train longer, or shorten the warmup."
        )


def _warn_of_unshared_trunks(builder: Builder, configs: Sequence[Config[Any]]) -> None:
    budgets: dict[str, set[float]] = {}
    for config in configs:
        settings: Pretraining = config.settings
        schedule, unit = settings.schedule, settings.budget
        if schedule.kind != "wsd" or has_trunk(schedule) or schedule.decay_steps or settings.hours:
            continue
        alike = budgets.setdefault(settings.model_dump_json(exclude={unit}), set())
        alike.add(getattr(settings, unit))
        if len(alike) > 1:
            builder.warn(
                f"{config.place('schedule')}: warmup is a share of the budget, so each budget "
                "trains from the start. With 'warmup_steps' they would share a trunk."
            )


def _remember_limit(builder: Builder, model: Model, configs: Sequence[Config[Any]]) -> None:
    if configs[0].settings.model.from_scratch:
        builder.memo["positions", model.source] = min(
            config.settings.positions - position_offset(config.settings.model.type)
            for config in configs
        )


def _starts(builder: Builder, configs: Sequence[Config[Any]]) -> list[Model]:
    checkpoint = configs[0].settings.model.checkpoint
    for config in configs:
        if config.settings.model.checkpoint != checkpoint:
            raise config.error(
                "model.checkpoint", "compare checkpoints in 'matrix', not in 'grid'."
            )
    if checkpoint:
        return find_models(builder, configs[0], ("model", "checkpoint"), checkpoint)
    return [Model(configs[0].entry.name, None)]


def _snapshot(final: Model, step: int) -> Model:
    assert isinstance(final.source, Stored)
    subpath = f"{final.source.subpath.removesuffix('model')}snapshot-{step}"
    return replace(final, source=replace(final.source, subpath=subpath), snapshot=step)
