"""`benchmark: lm`: perplexity and bits per byte of causal LMs on a corpus."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from makelm.config.schema import Distinct
from makelm.config.settings import InvalidSetting, Keying, OneOrMore, Settings
from makelm.config.training import Precision, Share
from makelm.cost.nodes import Node
from makelm.cost.work import BYTES_PER_SCORED_EXAMPLE, Work, WorkCounter
from makelm.errors import UserError
from makelm.metrics.metric import (
    BITS_PER_BYTE,
    LOSS,
    PERPLEXITY,
)
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config, Entry
from makelm.planning.flops import decoder_flops
from makelm.planning.model_checks import TRAINED_LENGTH, read_config
from makelm.planning.pretraining import check_known_limit
from makelm.planning.pretraining_checks import leak_notes, pretrainings_of
from makelm.planning.runs import Model, Table
from makelm.planning.sources import dataset_notes, find_dataset, listed_models, model_requirement
from makelm.planning.specs import (
    BenchmarkSpec,
    ExampleTexts,
    Section,
)
from makelm.planning.steps import Local, Step, StepType
from makelm.planning.sweep import add_score
from makelm.planning.token_ids import add_token_ids

SCORE = StepType(
    "lm", "evaluate", 1, "makelm.benchmarks.lm.steps:score", "evaluate_lm",
    batched=True, distributed=True, work=f"{__name__}:count_work",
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
    for config in entry.scored_configs(Lm):
        models = listed_models(builder, config)
        settings = _with_window(builder, config, models)
        columns = [(SPLIT, "perplexity"), (SPLIT, "bits_per_byte")]
        for model in models:
            add_step = partial(_add_step, builder, config, settings, model)
            add_score(builder, config, model, add_step, task=settings.dataset, columns=columns)
        protocols.append(f"a window of {settings.window} tokens and a stride of {settings.stride}")
        datasets.append(settings.dataset)
        leaks += leak_notes(builder, config, models, [settings.dataset])
    notes = (
        f"Each token is predicted once, with {', or '.join(dict.fromkeys(protocols))}.",
        "Perplexity is per token of the model's own tokenizer. Across tokenizers, compare bits "
        "per byte.",
        *dict.fromkeys(leaks),
        *dataset_notes(builder, datasets),
    )
    builder.tables.append(Table(entry.name, "evaluate", "lm", notes))
    return []


def _with_window(builder: Builder, config: Config[Lm], models: list[Model]) -> Lm:
    """One window for all models, since a longer one lowers perplexity."""
    lengths = [(model, _trained_length(builder, config, model)) for model in models]
    known = [length for _, length in lengths if length]
    window = config.settings.window or min([*known, _LONGEST_USUAL_WINDOW])
    stride = config.settings.stride or window // 2
    if stride > window:
        raise config.error("stride", f"it would skip text. Use the window, {window}, or less.")
    for model, length in lengths:
        if config.settings.window:
            check_known_limit(builder, config, model, "window")
        if length and window > length:
            builder.warn(
                f"{config.place('window')}: {model.name} was trained on {length} tokens at a time, "
                f"and will do badly beyond them. Use 'window: {length}', unless that is meant."
            )
    return config.settings.model_copy(update={"window": window, "stride": stride})


def _trained_length(builder: Builder, config: Config[Lm], model: Model) -> int | None:
    if model.source is None:
        raise config.error("models", f"'{model.name}' has no weights, and so no perplexity.")
    if origin := _pretraining_of(builder, model):
        if origin.kind.produces != "causal LM":
            hint = "Score models of 'objective: clm' here."
            raise config.error("models", f"'{model.name}' is not a causal LM. {hint}")
        return int(origin.settings["sequence_length"])
    if not isinstance(model.source, Local):
        return None
    try:
        saved = read_config(Path(model.source.root))
    except UserError as error:
        raise config.error("models", f"{model.name}: {error}") from None
    names = (TRAINED_LENGTH, "max_position_embeddings", "n_positions")
    return next((int(saved[name]) for name in names if saved.get(name)), None)


def _pretraining_of(builder: Builder, model: Model) -> Step | None:
    """The study's last pretraining step on the way to this model."""
    return next(pretrainings_of(builder, model), None)


def _add_step(builder: Builder, config: Config[Lm], settings: Lm, model: Model, name: str) -> Step:
    assert model.source and settings.window
    dataset = find_dataset(builder, config, ("dataset",), settings.dataset)
    if dataset.megatron and settings.holdout_fraction:
        raise config.error("holdout_fraction", "Megatron data has no text to hash. Remove this.")
    chosen: dict[str, Any] = {"holdout_fraction": settings.holdout_fraction or 0.0}
    if cap := settings.max_examples:
        chosen["max_documents"] = min(cap, dataset.max_documents or cap)
    # Through the tokenizer that they started with, an entry's models share one set of shards.
    origin = _pretraining_of(builder, model)
    tokenizer = origin.inputs["tokenizer"] if origin else model.source
    corpus = add_token_ids(
        builder, config, ("dataset",), settings.dataset, tokenizer, "corpus", **chosen
    )
    requirement = model_requirement(config, model, "window", settings.window)
    return builder.add(
        SCORE, name, settings, {"model": model.source, **corpus}, requirements=(requirement,)
    )


def count_work(counter: WorkCounter, node: Node) -> Work:
    settings = node.settings
    text = counter.corpora(node, "validation" if settings["holdout_fraction"] else "train")
    windows = text.tokens / settings["stride"]
    each = decoder_flops(counter.models.of(node).shapes[0], settings["window"])
    flops = windows * settings["window"] * each.layers + text.tokens * each.head
    return Work(BYTES_PER_SCORED_EXAMPLE * windows, scoring_flops=flops)


SPEC = BenchmarkSpec(
    sections={"evaluate": Section(Lm, _plan)},
    step_types=(SCORE,),
    metrics=(PERPLEXITY, BITS_PER_BYTE, LOSS),
    example_texts=ExampleTexts("corpus"),
    reads_corpus=True,
)
