"""Warns of pretraining that would mislead: leaks, many passes, or a size that a label hides."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from makelm.config.architecture import SHAPE
from makelm.config.datasets import SOURCES, Dataset
from makelm.errors import UserError
from makelm.planning.architectures import architecture_of
from makelm.planning.builder import Builder
from makelm.planning.corpus_files import corpus_format
from makelm.planning.fan_out import Config, Override
from makelm.planning.runs import Model
from makelm.planning.sources import corpus_input
from makelm.planning.steps import Local, Step, StepType, Stored
from makelm.planning.sweep import SELECT
from makelm.registry import plugin_reference

# Muennighoff et al. 2023 find four passes nearly as good as new text, and later ones worth less.
MANY_PASSES = 10
LEAKED = "was trained on a part of"
"""How the report knows the note of a leak."""
_BYTES_PER_TOKEN, _BYTES_PER_ID = 4, 2
_COMPRESSION = 3
_ROUTER_LOSS = ("output_router_logits", "router_aux_loss_coef", "router_z_loss_coef")
_SAME_TEXT = (*SOURCES, "subset", "split", "text_column")


def warn_of_many_passes(builder: Builder, config: Config[Any]) -> None:
    """Call once its steps have been added. It goes by the size of local files; the table has
    the true count, for every corpus."""
    settings = config.settings
    budget = settings.tokens or (settings.steps or 0) * settings.batch_size * settings.usual_length
    sizes = [_tokens(builder, config, index) for index in range(len(settings.corpus))]
    if weights := getattr(settings, "corpus_weights", None):
        shares = [budget * weight / sum(weights) for weight in weights]
        streams = list(zip(settings.corpus, shares, sizes, strict=True))
    else:
        streams = [("+".join(settings.corpus), budget, sum(sizes) if all(sizes) else 0)]
    for name, tokens, size in streams:
        if size and tokens >= MANY_PASSES * size:
            builder.warn(
                f"{config.place('tokens' if settings.tokens else 'steps')}: the run may make some "
                f"{tokens / size:,.0f} passes over '{name}', and learn it by heart. That is a "
                "rough guess from its size; the table will have the count. Add text or train less, "
                "or give the budget in 'epochs'."
            )


def _tokens(builder: Builder, config: Config[Any], index: int) -> float:
    """Zero for a corpus that is not at hand."""
    name = config.settings.corpus[index]
    if pair := builder.memo.get(("megatron", name)):
        return float(pair.size_bytes / _BYTES_PER_ID)
    is_local = builder.study.datasets[name].path
    source = corpus_input(builder, config, ("corpus", index), name) if is_local else None
    if not isinstance(source, Local):
        return 0
    form = corpus_format(Path(source.files[0]))
    is_packed = "+" in form or form == "parquet"
    return source.size_bytes * (_COMPRESSION if is_packed else 1) / _BYTES_PER_TOKEN


def pretrainings_of(builder: Builder, model: Model) -> Iterator[Step]:
    """The study's pretraining steps on the way to this model, the last one first."""
    source = model.source
    while isinstance(source, Stored):
        step = builder.steps[source.key]
        if step.kind.stage == "pretrain":
            yield step
        source = step.parents[0] if step.kind == SELECT else step.inputs.get("model")


def leak_notes(
    builder: Builder, config: Config[Any], models: Iterable[Model], names: Iterable[str]
) -> list[str]:
    """Sentences for a table that scores `models` on these datasets. Also warns."""
    datasets = builder.study.datasets
    notes: dict[str, None] = {}
    steps = [(model, step) for model in models for step in pretrainings_of(builder, model)]
    for name in (name for name in names if name in datasets):
        for model, step in steps:
            trained_on = (datasets[corpus] for corpus in step.settings["corpus"])
            if any(_leaks(step, other, config, datasets[name]) for other in trained_on):
                note = f"{model.name} {LEAKED} '{name}' that is scored here."
                notes[note] = None
                builder.warn(
                    f"{config.place('holdout_fraction')}: {note} Score other text, or set this "
                    f"key to hold out the same part as '{step.entry}' does."
                )
            elif any(
                _may_rewrite(datasets[one], datasets[name]) for one in step.settings["corpus"]
            ):
                note = (
                    f"{model.name} was trained on '{name}' under other filters. A document that "
                    "one of them rewrites may be both trained on and scored here."
                )
                notes[note] = None
                builder.warn(f"{config.place('holdout_fraction')}: {note} Score other text.")
    return list(notes)


def is_same_text(first: Dataset, second: Dataset) -> bool:
    return all(getattr(first, name) == getattr(second, name) for name in _SAME_TEXT)


def _may_rewrite(trained_on: Dataset, scored: Dataset) -> bool:
    """Documents are held out by a hash of their text, which a filter may change on one side."""
    first, second = (
        [one for one in dataset.filters if one.plugin or one.kind == "c4"]
        for dataset in (trained_on, scored)
    )
    return is_same_text(trained_on, scored) and first != second


def _leaks(step: Step, trained_on: Dataset, config: Config[Any], scored: Dataset) -> bool:
    if not is_same_text(trained_on, scored):
        return False
    if getattr(config.settings, "validation_corpus", None):
        return True  # It is scored whole.
    split = getattr(config.settings, "split", None)
    if trained_on.documents != scored.documents or step.settings.get("split") != split:
        return True
    # A smaller held-out part lies within a larger one.
    return bool((config.settings.holdout_fraction or 1) > step.settings["holdout_fraction"])


def check_size_axis(builder: Builder, config: Config[Any]) -> None:
    """An explicit shape wins over a preset. Set by an axis it shows in the label, else not."""
    base = config.entry.base
    fixed, varied = _model_fields(base), _model_fields(config.overrides[len(base) :])
    hidden = [name for name in SHAPE if fixed.get(name) is not None and name not in varied]
    if not (varied.get("size") and hidden):
        return
    # Not the configuration's place, which may be the axis.
    place = config.entry.document.place((*config.entry.address, "model", hidden[0]))
    names = " and ".join(f"'{name}'" for name in hidden)
    if {"layers", "hidden_size"} <= set(hidden):
        message = f"the entry's {names} override every size of the axis. Remove them, or the axis."
        raise UserError(f"{place}: {message}")
    builder.warn(
        f"{place}: every size of the axis gets the entry's {names}, so "
        "its models are not the presets that their labels name."
    )


def check_head_scale(config: Config[Any], kind: StepType) -> None:
    """For a model that planning doesn't know, the optimizer refuses it as the step starts."""
    model, spec = config.settings.model, architecture_of(config.settings.model.type)
    is_known = model.from_scratch and spec.head == kind.produces
    if config.settings.optimizer.head_scale != 1 and is_known and spec.ties_head(model.config):
        problem = f"{model.type}'s head is tied to its embeddings"
        raise config.error("optimizer.head_scale", f"{problem}. Use 'embedding_scale' instead.")


def warn_of_unused_router_loss(builder: Builder, config: Config[Any]) -> None:
    """An objective of the user's own may add it."""
    fields = config.settings.model.config or {}
    for name in (name for name in _ROUTER_LOSS if fields.get(name)):
        if not plugin_reference(config.entry.raw["objective"]):
            builder.warn(
                f"{config.place('model', 'config', name)}: '{name}' has no effect, since only the "
                "logits are trained on. Add the router's loss in an objective of your own."
            )


def _model_fields(overrides: Iterable[Override]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for override in overrides:
        match override.field, override.value:
            case ("model", name), value:
                fields[name] = value
            case ("model",), str(size):
                fields["size"] = size
            case ("model",), dict(group):
                fields |= group
    return fields
