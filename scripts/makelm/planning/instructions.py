"""The steps that `ni` and `sft` share: tune, answer, score.

Answering is a step of its own, so that jobs can share it, and so that neither other test examples
nor another metric repeat the tuning. A run is the last of the three.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from makelm.config.instructions import TEXT_METRICS, Scored
from makelm.errors import UserError
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config, Entry
from makelm.planning.model_checks import FP16_WARNING, check_room
from makelm.planning.runs import Model, Table, file_name
from makelm.planning.sources import (
    dataset_notes,
    download_step_type,
    hub_input,
    local_input,
    module_inputs,
)
from makelm.planning.steps import Input, Requirement, Step, StepType, Stored
from makelm.planning.sweep import (
    VALIDATION_LOSS,
    Trial,
    add_score,
    by_replicates,
    joined_arm,
    sweep,
)
from makelm.planning.vae_models import is_vae

HUB_METRIC = download_step_type(
    "hub_metric", "makelm.data.download.metric:download_metric", "download_metric"
)
DEFAULT_NEW_TOKENS = 128
ANSWERS_FILE = "answers.json"
Columns = list[tuple[str, str]]
AddTrial = Callable[[Trial], tuple[Step, Step]]
"""Gives the step that tunes, and the one that scores what it made."""
AddScores = Callable[[Builder, Config[Any], Model, str], Step]
"""Gives the step that scores a model as it is. The text is the run's name."""
ScoredModels = list[tuple[Model, Stored]]
"""Each model with the folder of its scores."""


@dataclass(frozen=True)
class TableForm:
    note: str
    """How the scores are made."""
    caveat: Callable[[Builder, Config[Any]], str | None]
    """A further note, if an arm needs one."""
    files: tuple[str, ...]
    """Those of a scoring step that go to `results/predictions`."""


def answers_step_type(name: str, module: str, work: str) -> StepType:
    return StepType(
        name, "evaluate", 1, f"{module}:answer", "generate_answers", batched=True, distributed=True,
        part_function=f"{module}:answer_part", part_rule="generate_answers", work=work,
    )  # fmt: skip


def metric_columns(settings: Scored, split: str) -> Columns:
    names = (*TEXT_METRICS, *(metric.column for metric in settings.metrics))
    return [(split, name) for name in names]


def metric_inputs(builder: Builder, config: Config[Any]) -> tuple[list[Any], dict[str, Input]]:
    """The further metrics as a scoring step's setting, and their code as its inputs."""
    settings: Scored = config.settings
    inputs: dict[str, Input] = {}
    for index, metric in enumerate(settings.metrics):
        field, role = ("metrics", index), f"metric.{index}"
        if metric.name.endswith(".py"):
            script = inputs[role] = local_input(builder, metric.name, config.place(*field))
            inputs |= module_inputs(builder, script, role, config.place(*field))
        else:
            name = metric.name if "/" in metric.name else f"evaluate-metric/{metric.name}"
            inputs[role] = hub_input(builder, config, field, name, HUB_METRIC)
    return [{**metric.keyed(), "name": metric.stem} for metric in settings.metrics], inputs


def model_inputs(builder: Builder, model: Model) -> dict[str, Input]:
    """An adapter needs the model beneath it too."""
    assert model.source
    base = builder.memo.get(("base", model.source))
    return {"model": model.source, **({"base": base} if base else {})}


def text_requirement(
    builder: Builder, config: Config[Any], model: Model, lengths: dict[str, int], *, to_tune: bool
) -> Requirement:
    """That `model` writes text and has room for `lengths`. Refuses now what is known already."""
    place = f"{config.place('models')}: {model.name}"
    if model.sort in ("masked LM", "classifier") or is_vae(model):
        raise UserError(f"{place} answers no prompts. Use a causal LM or an encoder-decoder.")
    try:
        check_room(builder.memo.get(("positions", model.source)), lengths, is_encoder_decoder=False)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    if config.settings.precision == "fp16" and "t5" in model.name.lower():
        builder.warn(f"{config.place('precision')}: {FP16_WARNING}")
    arguments = {"lengths": [list(pair) for pair in lengths.items()], "to_tune": to_tune}
    return Requirement("model", "makelm.planning.model_checks:writes_text", place, arguments)


def tuned_model(builder: Builder, trial: Trial, tuning: Step) -> Model:
    """The model that a tuning step makes, under the name of the one it started from."""
    tuning = builder.name_model(tuning, trial.start)
    model = replace(trial.start, source=tuning.output("model"))
    _inherit(builder, model, trial.start, [trial.config])
    return model


def tune_arm(
    builder: Builder,
    configs: Sequence[Config[Any]],
    models: Sequence[Model],
    add_trial: AddTrial,
    columns: Columns,
) -> ScoredModels:
    """Add the runs of one arm, and return its selected models."""
    tunings: dict[str, Step] = {}

    def add_run(trial: Trial) -> Step:
        tuning, scores = add_trial(trial)
        tunings[scores.key] = tuning
        return scores

    made = []
    for starts in by_replicates(models):
        selected = sweep(
            builder,
            configs,
            starts,
            add_run,
            task="all",
            columns=columns,
            criterion=VALIDATION_LOSS,
        )
        seeds = configs[0].entry.fan_out.seeds
        for model, start in zip(selected, (one for one in starts for _ in seeds), strict=True):
            assert isinstance(model.source, Stored)
            scores = replace(model.source, subpath=model.source.subpath.removesuffix("model"))
            # Without a grid, what starts from the model need not wait for its scores.
            tuning = tunings.get(scores.key)
            final = replace(
                model, task=None, source=tuning.output("model") if tuning else model.source
            )
            _inherit(builder, final, start, configs)
            made.append((final, scores))
    return made


def score_arm(
    builder: Builder,
    config: Config[Any],
    models: Sequence[Model],
    add_scores: AddScores,
    columns: Columns,
) -> ScoredModels:
    """Add the runs of one arm that scores `models` as they are."""
    scored = []
    for model in models:
        add_step = partial(add_scores, builder, config, model)
        add_score(builder, config, model, add_step, task="all", columns=columns)
        arm = {"start_model": model.name, **joined_arm(model, config)}
        scored.append((replace(model, arm=arm), builder.runs[-1].step))
    return scored


def add_table(
    builder: Builder, configs: Sequence[Config[Any]], scored: ScoredModels, form: TableForm
) -> None:
    """`configurations` has one configuration of each of the entry's arms."""
    entry = configs[0].entry
    datasets = [config.settings.dataset for config in configs if config.settings.dataset]
    notes = [form.note, *dataset_notes(builder, datasets)]
    notes += dict.fromkeys(filter(None, (form.caveat(builder, config) for config in configs)))
    family, files = configs[0].settings.benchmark, _prediction_files(entry, scored, form.files)
    builder.tables.append(Table(entry.name, entry.section, family, tuple(notes), files))


def _prediction_files(
    entry: Entry, scored: ScoredModels, names: Sequence[str]
) -> dict[str, Stored]:
    """Each run's files `names`, under `results/predictions` and whatever tells the runs apart."""
    labels = [{**model.arm, **model.seeds} for model, _ in scored]
    axes = dict.fromkeys(axis for label in labels for axis in label)
    varied = [axis for axis in axes if len({repr(label.get(axis)) for label in labels}) > 1]
    files: dict[str, Stored] = {}
    for label, (_, folder) in zip(labels, scored, strict=True):
        title = file_name(entry.name, {axis: label.get(axis) for axis in varied})[:200]
        if f"predictions/{title}.{names[0]}" in files:
            title += f"-{len(files)}"
        for name in names:
            files[f"predictions/{title}.{name}"] = replace(folder, subpath=folder.subpath + name)
    return files


def _inherit(builder: Builder, model: Model, start: Model, configs: Sequence[Config[Any]]) -> None:
    settings = [config.settings for config in configs]
    if any(one.saves_adapter for one in settings):
        builder.memo["base", model.source] = start.source
    if positions := builder.memo.get(("positions", start.source)):
        virtual = max(one.virtual_tokens for one in settings)
        builder.memo["positions", model.source] = positions - virtual
