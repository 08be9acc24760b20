"""`benchmark: ni`: Super-NaturalInstructions, tuned on and scored as Tk-Instruct does."""

from dataclasses import replace
from functools import partial
from typing import Any

from makelm.benchmarks.ni.inputs import DOWNLOAD, PREPARE, has_validation, instances_input
from makelm.benchmarks.ni.settings import (
    BASELINES,
    XLINGUAL_TOKENIZER,
    NiAnswering,
    NiEvaluate,
    NiFinetune,
    NiTuning,
)
from makelm.benchmarks.ni.tasks import PUBLISHED_ROUGE_L, SCORED_INSTANCES
from makelm.metrics.metric import (
    LOSS,
    TEXT_OVERLAP,
)
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config, Entry
from makelm.planning.idle_settings import Idle, idle_when
from makelm.planning.instructions import (
    ANSWERS_FILE,
    ScoredModels,
    TableForm,
    add_table,
    answers_step_type,
    metric_columns,
    metric_inputs,
    model_inputs,
    score_arm,
    text_requirement,
    tune_arm,
    tuned_model,
)
from makelm.planning.runs import Model
from makelm.planning.sources import find_models, plugin_inputs, tokenizer_input
from makelm.planning.specs import (
    BenchmarkSpec,
    ExampleTexts,
    Published,
    Section,
)
from makelm.planning.steps import Reuse, Step, StepType, Stored
from makelm.planning.sweep import Trial, require_same

_WORK = "makelm.benchmarks.ni.inputs"
TUNE = StepType(
    "ni_trial", "finetune", 1, "makelm.benchmarks.ni.steps:tune", "finetune_ni",
    batched=True, distributed=True, work=f"{_WORK}:count_tuning",
    reuse=Reuse(model_defaults=("dropout",)),
)  # fmt: skip
ANSWER = answers_step_type("ni_answers", "makelm.benchmarks.ni.steps", f"{_WORK}:count_answers")
SCORE = StepType(
    "ni_score", "evaluate", 1, "makelm.benchmarks.ni.scores:score", "evaluate_ni",
    batched=True, work=f"{_WORK}:count_scores",
)  # fmt: skip
_SAME_IN_A_GRID = (
    "dataset", "models", "track", "splits", "tasks", "validation_tasks", "metrics", "subset_seed",
    "max_eval_instances_per_task", "max_target_length", "max_new_tokens", "stop",
)  # fmt: skip


def _plan_tuning(builder: Builder, entry: Entry) -> list[Model]:
    made: ScoredModels = []
    arms = entry.arms(NiFinetune)
    for configs in arms:
        require_same(configs, _SAME_IN_A_GRID)
        first = configs[0]
        if (len(configs) > 1 or first.settings.early_stopping) and not has_validation(
            builder, first
        ):
            raise first.error(
                "grid" if len(configs) > 1 else "early_stopping",
                "choosing by the test tasks would flatter their scores. Add 'validation_tasks': "
                "a few training tasks to set aside.",
            )
        models = _models(builder, first)
        if baseline := next((model for model in models if model.source is None), None):
            message = f"{baseline.name} has nothing to tune. Put it in an 'evaluate' entry."
            raise first.error("models", message)
        columns = metric_columns(first.settings, "test")
        made += tune_arm(builder, configs, models, partial(_add_trial, builder), columns)
    add_table(builder, [configs[0] for configs in arms], made, _TABLE)
    return [model for model, _ in made]


def _plan_scores(builder: Builder, entry: Entry) -> list[Model]:
    scored = []
    configs = entry.scored_configs(NiEvaluate)
    for config in configs:
        columns = metric_columns(config.settings, "test")
        scored += score_arm(builder, config, _models(builder, config), _add_scores, columns)
    add_table(builder, configs, scored, _TABLE)
    return []


def _models(builder: Builder, config: Config[Any]) -> list[Model]:
    models = []
    for index, written in enumerate(config.settings.models):
        if written in BASELINES and written not in builder.entries:
            models.append(Model(written, None))
        else:
            models += find_models(builder, config, ("models", index), written)
    return models


def _lengths(settings: NiAnswering, *, tuning: bool) -> dict[str, int]:
    answers = {"max_new_tokens": settings.max_new_tokens or 0}
    if tuning or not settings.max_new_tokens:
        answers["max_target_length"] = settings.max_target_length
    longest = max(answers, key=answers.__getitem__)
    return {"max_source_length": settings.max_source_length, longest: answers[longest]}


def _add_trial(builder: Builder, trial: Trial) -> tuple[Step, Step]:
    config, settings = trial.config, trial.config.settings
    splits = ["train", *(["validation"] if has_validation(builder, config) else [])]
    inputs = {
        **model_inputs(builder, trial.start),
        **{split: instances_input(builder, config, split) for split in splits},
        **plugin_inputs(builder, config),
    }
    lengths = {"virtual_tokens": settings.virtual_tokens, **_lengths(settings, tuning=True)}
    tuning = builder.add(
        TUNE, trial.name, NiTuning.pick(settings), inputs, extra={"seed": trial.seed},
        requirements=(text_requirement(builder, config, trial.start, lengths, to_tune=True),),
    )  # fmt: skip
    model = tuned_model(builder, trial, tuning)
    return tuning, _add_scores(builder, config, model, trial.name, tuning)


def _add_scores(
    builder: Builder, config: Config[Any], model: Model, name: str, tuning: Step | None = None
) -> Step:
    settings = config.settings
    metrics, inputs = metric_inputs(builder, config)
    inputs["test"] = test = instances_input(builder, config, "test")
    if settings.track == "xlingual":
        inputs["tokenizer"] = tokenizer_input(builder, config, ("track",), XLINGUAL_TOKENIZER)
    if model.source:
        inputs["answers"] = _add_answers(builder, config, model, name, test).output(ANSWERS_FILE)
    if tuning:
        inputs["tuning"] = tuning.output()
    baseline = None if model.source else model.name
    chosen = {"track": settings.track, "baseline": baseline, "metrics": metrics}
    return builder.add(SCORE, f"scores of {name}", chosen, inputs)


def _add_answers(
    builder: Builder, config: Config[Any], model: Model, name: str, test: Stored
) -> Step:
    settings: NiAnswering = config.settings
    new_tokens = settings.max_new_tokens or settings.max_target_length
    used = {
        "encoding": settings.encoding.model_copy(update={"tk_instruct": False}),
        "max_new_tokens": new_tokens,
        "max_target_length": NiAnswering.model_fields["max_target_length"].default,
    }
    lengths = _lengths(settings, tuning=False)
    step = builder.add(
        ANSWER, f"answers of {name}", NiAnswering.pick(settings).model_copy(update=used),
        {"test": test, **model_inputs(builder, model)},
        requirements=(text_requirement(builder, config, model, lengths, to_tune=False),),
    )  # fmt: skip
    return builder.name_model(step, model)


def _caveat(_: Builder, config: Config[Any]) -> str | None:
    if config.settings.track == "xlingual":
        return "On the cross-lingual track ROUGE counts GPT-2's tokens, unstemmed."
    return None


_TABLE = TableForm(
    "Each metric takes an instance's best reference, and is the mean over instances.",
    _caveat,
    ("predictions.jsonl", "predicted_examples.jsonl", "metrics.json"),
)


def _shows_no_examples(settings: NiAnswering) -> bool:
    return not (settings.encoding.num_pos_examples or settings.encoding.num_neg_examples)


_IDLE = (idle_when("encoding.add_explanation", "no examples are shown", _shows_no_examples),)
_IDLE_IN_TUNING = (
    Idle(
        "eval_interval",
        "there are no 'validation_tasks'",
        lambda *config: not has_validation(*config),
    ),
)
_IDLE_IN_SCORING = (
    idle_when("max_target_length", "'max_new_tokens' replaces it", lambda one: one.max_new_tokens),
    idle_when(
        "subset_seed",
        "no subset is drawn",
        lambda one: (one.max_eval_instances_per_task or SCORED_INSTANCES) >= SCORED_INSTANCES,
    ),
)
SPEC = BenchmarkSpec(
    sections={
        "finetune": Section(NiFinetune, _plan_tuning, (*_IDLE, *_IDLE_IN_TUNING)),
        "evaluate": Section(NiEvaluate, _plan_scores, (*_IDLE, *_IDLE_IN_SCORING)),
    },
    step_types=(DOWNLOAD, PREPARE, TUNE, ANSWER, SCORE),
    metrics=(LOSS, *(replace(metric, group="task") for metric in TEXT_OVERLAP)),
    published=Published(
        "Published rows are from the README of github.com/yizhongw/Tk-Instruct.",
        "test",
        "rougeL",
        PUBLISHED_ROUGE_L,
    ),
    example_texts=ExampleTexts(
        "test", "makelm.benchmarks.ni.instances:texts_of", "makelm.benchmarks.ni.instances:describe"
    ),
)
