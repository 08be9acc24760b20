"""Plans the tuning of a new head, and the scoring of models that have one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from makelm.config.head_tuning import TRAINING_SUBSETS, HeadTuning, ScoredFiles, Scoring
from makelm.config.settings import Settings
from makelm.errors import UserError
from makelm.planning.builder import Builder
from makelm.planning.encodings import add_reading
from makelm.planning.fan_out import Config, Entry
from makelm.planning.idle_settings import idle_when
from makelm.planning.model_checks import read_config, saved_as
from makelm.planning.pretraining import check_known_limit
from makelm.planning.runs import Model, Table
from makelm.planning.sources import (
    by_suffix,
    listed_models,
    local_input,
    model_requirement,
    plugin_inputs,
)
from makelm.planning.specs import Section
from makelm.planning.steps import Input, Requirement, Step, StepType, Stored
from makelm.planning.sweep import (
    Criterion,
    Trial,
    add_score,
    by_replicates,
    require_same,
    sweep,
    told_apart,
)
from makelm.planning.vae_models import half_of, is_vae

SAME_EXAMPLES = ("max_eval_examples", "subset_seed", "select_on", "holdout_fraction")
"""Settings that a grid can't vary, since they decide what its configurations are scored on."""
_SCORED_SPLITS = ("validation", "test")


def _draws_nothing(settings: Scoring) -> bool:
    given, caps = vars(settings), ("max_eval_examples", *TRAINING_SUBSETS)
    return given.get("select_on") != "holdout" and not any(map(given.get, caps))


IDLE_SUBSETS = (
    idle_when("subset_seed", "no subset is drawn", _draws_nothing),
    idle_when(
        "holdout_fraction", "it is for 'select_on: holdout'", lambda given: given.select_on == "dev"
    ),
)


def starting_model(builder: Builder, trial: Trial, notes: list[str]) -> Input:
    """What the head goes on. Adds to the table's `notes`."""
    config, start = trial.config, trial.start
    check_known_limit(builder, config, start, "max_length")
    if is_vae(start):
        notes.append("Of a VAE only the encoder is used, with a head on its pooled output.")
        return half_of(builder, config, ("models",), start, "encoder")
    assert start.source
    return start.source


def add_tuning(
    builder: Builder,
    step_type: StepType,
    trial: Trial,
    settings: HeadTuning,
    inputs: Mapping[str, Input],
    extra: Mapping[str, Any],
) -> Step:
    fits = model_requirement(trial.config, trial.start, "max_length", settings.max_length)
    return builder.add(
        step_type, trial.name, settings, {**inputs, **plugin_inputs(builder, trial.config)},
        extra={"seed": trial.seed, **extra}, requirements=(fits,),
    )  # fmt: skip


def refuse_pretrained(builder: Builder, config: Config[Any], model: Model, head: str) -> None:
    """Before that model is trained, when no file of it can be looked at."""
    source = builder.entries.get(model.name.partition("/")[0])
    if (source and source.section == "pretrain") or is_vae(model):
        hint = "Put it in a 'finetune' entry."
        raise config.error("models", f"'{model.name}' has no {head} yet. {hint}")


def has_head(folder: Path, class_suffix: str, head: str) -> None:
    classes = saved_as(read_config(folder))
    if classes and not any(class_suffix in name for name in classes):
        raise UserError(f"it is a {classes[0]}, with no {head}. Put it in a 'finetune' entry.")


@dataclass(frozen=True, kw_only=True)
class FileBenchmark:
    """Plans a benchmark whose entries name one task's `train`, `validation` and `test` files."""

    name: str
    head: str
    """What messages call it."""
    class_suffix: str
    """Of transformers' classes that have this head."""
    prepare: StepType
    reading: tuple[str, ...] = ()
    """The settings that `prepare` takes."""
    tune: StepType
    tuning: type[HeadTuning]
    score: StepType
    scoring: type[Scoring]
    metrics: Callable[[Any], tuple[str, ...]]
    """Those that the table shows, from the entry's settings. The first one selects."""
    note: Callable[[Any], str]

    def sections(self, finetune: type[Settings], evaluate: type[Settings]) -> dict[str, Section]:
        return {
            "finetune": Section(finetune, partial(self._plan_sweeps, finetune), IDLE_SUBSETS),
            "evaluate": Section(evaluate, partial(self._plan_scores, evaluate), IDLE_SUBSETS),
        }

    def _plan_sweeps(self, settings: type[Settings], builder: Builder, entry: Entry) -> list[Model]:
        made: list[Model] = []
        notes: list[str] = []

        def add_trial(trial: Trial) -> Step:
            model, task = starting_model(builder, trial, notes), self._task(builder, trial.config)
            tuning, inputs = self.tuning.pick(trial.config.settings), {"model": model, "task": task}
            return add_tuning(builder, self.tune, trial, tuning, inputs, {})

        for configs in entry.arms(settings):
            require_same(configs, (*ScoredFiles.model_fields, *self.reading, *SAME_EXAMPLES))
            given: Any = configs[0].settings
            split = "holdout" if given.select_on == "holdout" else "validation"
            criterion = Criterion(split, self.metrics(given)[0], maximize=True)
            models = [
                told_apart(one, configs[0].grid) for one in listed_models(builder, configs[0])
            ]
            for starts in by_replicates(models):
                made += sweep(
                    builder, configs, starts, add_trial,
                    task="all", columns=self._columns(given), criterion=criterion,
                )  # fmt: skip
            notes.append(self.note(given))
        builder.tables.append(Table(entry.name, "finetune", self.name, tuple(dict.fromkeys(notes))))
        return made

    def _plan_scores(self, settings: type[Settings], builder: Builder, entry: Entry) -> list[Model]:
        notes = []
        for config in entry.scored_configs(settings):
            for model in listed_models(builder, config):
                add_step = partial(self._add_scoring, builder, config, model)
                columns = self._columns(config.settings)
                add_score(builder, config, model, add_step, task="all", columns=columns)
            notes.append(self.note(config.settings))
        builder.tables.append(Table(entry.name, "evaluate", self.name, tuple(dict.fromkeys(notes))))
        return []

    def _add_scoring(self, builder: Builder, config: Config[Any], model: Model, name: str) -> Step:
        refuse_pretrained(builder, config, model, self.head)
        head = {"class_suffix": self.class_suffix, "head": self.head}
        place = f"{config.place('models')}: {model.name}"
        requirements = (
            model_requirement(config, model, "max_length", config.settings.max_length),
            Requirement("model", f"{__name__}:has_head", place, head),
        )
        assert model.source
        inputs = {"model": model.source, "task": self._task(builder, config)}
        settings = self.scoring.pick(config.settings)
        return builder.add(self.score, name, settings, inputs, requirements=requirements)

    def _task(self, builder: Builder, config: Config[Any]) -> Stored:
        given = vars(config.settings)
        inputs = {
            split: local_input(builder, given[split], config.place(split), tag=by_suffix)
            for split in ("train", *_SCORED_SPLITS)
            if given.get(split) is not None
        }
        reading = {name: given[name] for name in self.reading if given[name] is not None}
        name = f"examples of {config.entry.name}"
        return add_reading(builder, self.prepare, name, reading, inputs, given["encoding"])

    def _columns(self, settings: Any) -> list[tuple[str, str]]:
        splits = [split for split in _SCORED_SPLITS if getattr(settings, split) is not None]
        return [(split, metric) for split in splits for metric in self.metrics(settings)]
