"""`benchmark: lm`: perplexity and bits per byte of causal LMs on a corpus."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from makelm.errors import UserError
from makelm.study.builder import Builder
from makelm.study.checks import read_config
from makelm.study.entries.clm import CLM, TRAINED_LENGTH
from makelm.study.families import Family
from makelm.study.fan_out import Cell, Entry
from makelm.study.leaks import leak_notes, pretrainings_of
from makelm.study.pretraining import check_known_limit
from makelm.study.runs import Model, Table
from makelm.study.schema import Distinct
from makelm.study.settings import InvalidSetting, Keying, OneOrMore, Settings
from makelm.study.sources import dataset_notes, find_dataset, listed_models, model_requirement
from makelm.study.steps import Kind, Local, Step
from makelm.study.sweep import add_score
from makelm.study.token_ids import add_token_ids
from makelm.study.training import Precision, Share

SCORE = Kind(
    "lm", "evaluate", 1, "makelm.evaluation.lm.steps:score", "evaluate_lm",
    batched=True, distributed=True,
)  # fmt: skip
SPLIT = "test"
_LONGEST_USUAL_WINDOW = 1024


class Lm(Settings):
    benchmark: Literal["lm"]
    """Predict every token of a corpus once, through a sliding window."""
    dataset: Annotated[str, Keying.NEVER]
    """The corpus: text, or a Megatron pair made with the models' tokenizer."""
    models: Annotated[OneOrMore[str], Distinct, Keying.NEVER]
    """Causal LMs: entries, `hf://namespace/name`, or folders."""
    window: Annotated[int, Field(ge=2)] | None = None
    """The most tokens that a model sees at once. By default the shortest length that one of the
    models is known to be trained on, and at most 1,024."""
    stride: PositiveInt | None = None
    """How far the window moves, which is how many new tokens it scores. By default half of it."""
    bos: bool | None = None
    """Begin every window with the start token. By default for a model from elsewhere whose
    tokenizer begins texts with it, as Llama's does."""
    max_examples: PositiveInt | None = None
    """Score only the first so many documents."""
    holdout_fraction: Share | None = None
    """Score only the documents that pretraining with this `holdout_fraction` keeps out."""
    precision: Precision = "auto"
    """`auto` is fp32 on a CPU, and on a GPU bf16 or else fp16."""

    @model_validator(mode="after")
    def _picks_documents_one_way(self) -> Self:
        if self.max_examples and self.holdout_fraction:
            raise InvalidSetting("max_examples", "give this or 'holdout_fraction', not both")
        return self


def _plan(builder: Builder, entry: Entry) -> list[Model]:
    protocols, datasets, leaks = [], [], []
    for cell in entry.scored_cells(Lm):
        models = listed_models(builder, cell)
        settings = _with_window(builder, cell, models)
        columns = [(SPLIT, "perplexity"), (SPLIT, "bits_per_byte")]
        for model in models:
            add_step = partial(_add_step, builder, cell, settings, model)
            add_score(builder, cell, model, add_step, task=settings.dataset, columns=columns)
        protocols.append(f"a window of {settings.window} tokens and a stride of {settings.stride}")
        datasets.append(settings.dataset)
        leaks += leak_notes(builder, cell, models, [settings.dataset])
    notes = (
        f"Each token is predicted once, with {', or '.join(dict.fromkeys(protocols))}.",
        "Perplexity is per token of the model's own tokenizer. Across tokenizers, compare bits "
        "per byte.",
        *dict.fromkeys(leaks),
        *dataset_notes(builder, datasets),
    )
    builder.tables.append(Table(entry.name, "evaluate", "lm", notes))
    return []


def _with_window(builder: Builder, cell: Cell[Lm], models: list[Model]) -> Lm:
    """One window for all models, since a longer one lowers perplexity."""
    lengths = [(model, _trained_length(builder, cell, model)) for model in models]
    known = [length for _, length in lengths if length]
    window = cell.settings.window or min([*known, _LONGEST_USUAL_WINDOW])
    stride = cell.settings.stride or window // 2
    if stride > window:
        raise cell.error("stride", f"it would skip text. Use the window, {window}, or less.")
    for model, length in lengths:
        if cell.settings.window:
            check_known_limit(builder, cell, model, "window")
        if length and window > length:
            builder.warn(
                f"{cell.place('window')}: {model.name} was trained on {length} tokens at a time, "
                f"and will do badly beyond them. Use 'window: {length}', unless that is meant."
            )
    return cell.settings.model_copy(update={"window": window, "stride": stride})


def _trained_length(builder: Builder, cell: Cell[Lm], model: Model) -> int | None:
    if model.source is None:
        raise cell.error("models", f"'{model.name}' has no weights, and so no perplexity.")
    if origin := _pretraining_of(builder, model):
        if origin.kind != CLM:
            cure = "Score models of 'objective: clm' here."
            raise cell.error("models", f"'{model.name}' is no causal LM. {cure}")
        return int(origin.settings["sequence_length"])
    if not isinstance(model.source, Local):
        return None
    try:
        config = read_config(Path(model.source.root))
    except UserError as error:
        raise cell.error("models", f"{model.name}: {error}") from None
    names = (TRAINED_LENGTH, "max_position_embeddings", "n_positions")
    return next((int(config[name]) for name in names if config.get(name)), None)


def _pretraining_of(builder: Builder, model: Model) -> Step | None:
    """The study's last pretraining step on the way to this model."""
    return next(pretrainings_of(builder, model), None)


def _add_step(builder: Builder, cell: Cell[Lm], settings: Lm, model: Model, name: str) -> Step:
    assert model.source and settings.window
    dataset = find_dataset(builder, cell, ("dataset",), settings.dataset)
    if dataset.megatron and settings.holdout_fraction:
        raise cell.error("holdout_fraction", "Megatron data has no text to hash. Remove this.")
    chosen: dict[str, Any] = {"holdout_fraction": settings.holdout_fraction or 0.0}
    if cap := settings.max_examples:
        chosen["max_documents"] = min(cap, dataset.max_documents or cap)
    # Through the tokenizer that they started with, an entry's models share one set of shards.
    origin = _pretraining_of(builder, model)
    tokenizer = origin.inputs["tokenizer"] if origin else model.source
    corpus = add_token_ids(
        builder, cell, ("dataset",), settings.dataset, tokenizer, "corpus", **chosen
    )
    requirement = model_requirement(cell, model, "window", settings.window)
    return builder.add(
        SCORE, name, settings, {"model": model.source, **corpus}, requirements=(requirement,)
    )


FAMILIES = [Family("evaluate", Lm, _plan)]
