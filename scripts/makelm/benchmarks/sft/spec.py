"""`benchmark: sft`: tuning and scoring on a user's own prompts and answers."""

from functools import partial
from typing import Any

from makelm.benchmarks.sft.inputs import PREPARE, find_source, rows_input
from makelm.benchmarks.sft.settings import (
    SftAnswering,
    SftEvaluate,
    SftFinetune,
    SftLoss,
    SftTuning,
)
from makelm.metrics.metric import (
    LOSS,
    TEXT_OVERLAP,
)
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config, Entry
from makelm.planning.idle_settings import Idle
from makelm.planning.instructions import (
    ANSWERS_FILE,
    DEFAULT_NEW_TOKENS,
    Columns,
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
from makelm.planning.sources import listed_models, plugin_inputs
from makelm.planning.specs import (
    BenchmarkSpec,
    ExampleTexts,
    Section,
)
from makelm.planning.steps import Requirement, Reuse, Step, StepType
from makelm.planning.sweep import Trial, require_same

_TRAINING, _WORK = "makelm.benchmarks.sft.steps", "makelm.benchmarks.sft.inputs"
TUNE = StepType(
    "sft_trial", "finetune", 1, f"{_TRAINING}:tune", "finetune_sft", batched=True, distributed=True,
    work=f"{_WORK}:count_tuning",
    # Validation rows are only scored, unless early stopping would decide otherwise by them.
    reuse=Reuse(
        model_defaults=("dropout", "max_length"), roles=("validation",),
        amend="makelm.benchmarks.sft.steps:revalidate",
    ),
)  # fmt: skip
LOSS_STEP = StepType(
    "sft_loss", "evaluate", 1, f"{_TRAINING}:measure_loss", "evaluate_sft", batched=True,
    distributed=True, work=f"{_WORK}:count_answers",
)  # fmt: skip
ANSWER = answers_step_type("sft_answers", "makelm.benchmarks.sft.steps", f"{_WORK}:count_answers")
SCORE = StepType(
    "sft_score", "evaluate", 1, "makelm.benchmarks.sft.scores:score", "score_sft",
    batched=True,
)  # fmt: skip
_SAME_IN_A_GRID = (
    "dataset", "models", "validation", "test", "holdout_fraction", "max_eval_examples", "metrics",
    "subset_seed", "prompt_template", "max_length", "max_new_tokens", "stop",
)  # fmt: skip
_SHORTEST_PROMPT = 8


def _plan_tuning(builder: Builder, entry: Entry) -> list[Model]:
    made: ScoredModels = []
    arms = entry.arms(SftFinetune)
    for configs in arms:
        first = configs[0]
        has_own_validation = find_source(builder, first, "validation")
        require_same(configs, _SAME_IN_A_GRID + (() if has_own_validation else ("train",)))
        models, columns = listed_models(builder, first), _columns(builder, first)
        made += tune_arm(builder, configs, models, partial(_add_trial, builder), columns)
    add_table(builder, [configs[0] for configs in arms], made, _TABLE)
    return [model for model, _ in made]


def _plan_scores(builder: Builder, entry: Entry) -> list[Model]:
    scored = []
    configs = entry.scored_configs(SftEvaluate)
    for config in configs:
        models, columns = listed_models(builder, config), _columns(builder, config)
        scored += score_arm(builder, config, models, _add_evaluation, columns)
    add_table(builder, configs, scored, _TABLE)
    return []


def _answered_split(builder: Builder, config: Config[Any]) -> str:
    return "test" if find_source(builder, config, "test") else "validation"


def _loss_split(builder: Builder, config: Config[Any]) -> str:
    """A model that is scored as it is may be given test rows alone."""
    has_rows = any(find_source(builder, config, split) for split in ("train", "validation"))
    return "validation" if has_rows else _answered_split(builder, config)


def _is_divided(builder: Builder, config: Config[Any]) -> bool:
    """Whether the validation rows are taken from the training rows."""
    has_own = find_source(builder, config, "validation")
    return not has_own and bool(find_source(builder, config, "train"))


def _columns(builder: Builder, config: Config[Any]) -> Columns:
    answered = metric_columns(config.settings, _answered_split(builder, config))
    return [(_loss_split(builder, config), "loss"), *answered]


def _fits(
    builder: Builder, config: Config[Any], model: Model, *, to_tune: bool
) -> tuple[Requirement, ...]:
    settings = config.settings
    virtual = {"virtual_tokens": settings.virtual_tokens if to_tune else 0}
    new_tokens = settings.max_new_tokens or DEFAULT_NEW_TOKENS
    return tuple(
        text_requirement(builder, config, model, virtual | lengths, to_tune=to_tune)
        for lengths in (
            {"max_length": settings.max_length or 0, "answer": 0},
            {"a prompt of": _SHORTEST_PROMPT, "max_new_tokens": new_tokens},
        )
    )


def _add_trial(builder: Builder, trial: Trial) -> tuple[Step, Step]:
    config, name = trial.config, trial.name
    inputs = {
        **model_inputs(builder, trial.start),
        **{split: rows_input(builder, config, split) for split in ("train", "validation")},
        **plugin_inputs(builder, config),
    }
    tuning = builder.add(
        TUNE, name, SftTuning.pick(config.settings), inputs, extra={"seed": trial.seed},
        requirements=_fits(builder, config, trial.start, to_tune=True),
    )  # fmt: skip
    return tuning, _add_scores(builder, config, tuned_model(builder, trial, tuning), name, tuning)


def _add_evaluation(builder: Builder, config: Config[Any], model: Model, name: str) -> Step:
    split = _loss_split(builder, config)
    loss = builder.add(
        LOSS_STEP, f"loss of {name}", SftLoss.pick(config.settings),
        {"rows": rows_input(builder, config, split), **model_inputs(builder, model)},
        extra={"split": split}, requirements=_fits(builder, config, model, to_tune=False),
    )  # fmt: skip
    return _add_scores(builder, config, model, name, builder.name_model(loss, model))


def _add_scores(builder: Builder, config: Config[Any], model: Model, name: str, loss: Step) -> Step:
    """`loss` is the step that measured it: the tuning, if there is one."""
    split, settings = _answered_split(builder, config), SftAnswering.pick(config.settings)
    rows = rows_input(builder, config, split)
    used = {"max_new_tokens": settings.max_new_tokens or DEFAULT_NEW_TOKENS}
    answers = builder.add(
        ANSWER, f"answers of {name}", settings.model_copy(update=used),
        {"test": rows, **model_inputs(builder, model)},
        requirements=_fits(builder, config, model, to_tune=False),
    )  # fmt: skip
    metrics, inputs = metric_inputs(builder, config)
    inputs |= {
        "test": rows,
        "answers": builder.name_model(answers, model).output(ANSWERS_FILE),
        "tuning" if loss.kind == TUNE else "loss": loss.output(),
    }
    return builder.add(SCORE, f"scores of {name}", {"split": split, "metrics": metrics}, inputs)


def _caveat(builder: Builder, config: Config[Any]) -> str | None:
    if getattr(config.settings, "early_stopping", None) and not find_source(
        builder, config, "test"
    ):
        return "The kept weights were chosen on these rows. For a fair score, add 'test'."
    return None


_TABLE = TableForm(
    "Loss: mean cross-entropy of the answers' tokens, in nats. Answers are decoded greedily. "
    "Exact match keeps signs and symbols; ROUGE sees only words and digits.",
    _caveat,
    ("predictions.jsonl",),
)
_IDLE = (
    Idle("holdout_fraction", "no rows are set aside", lambda *given: not _is_divided(*given)),
    Idle(
        "subset_seed",
        "no subset is drawn",
        lambda builder, config: (
            not (
                _is_divided(builder, config)
                or config.settings.max_eval_examples
                or getattr(config.settings, "max_train_examples", None)
            )
        ),
    ),
)
_IDLE_TRAIN = Idle(
    "train", "nothing is trained, or set aside", lambda *given: not _is_divided(*given)
)
SPEC = BenchmarkSpec(
    sections={
        "finetune": Section(SftFinetune, _plan_tuning, _IDLE),
        "evaluate": Section(SftEvaluate, _plan_scores, (*_IDLE, _IDLE_TRAIN)),
    },
    step_types=(PREPARE, TUNE, LOSS_STEP, ANSWER, SCORE),
    metrics=(LOSS, *TEXT_OVERLAP),
    example_texts=ExampleTexts(
        "test", "makelm.data.instructions.rows:texts_of", "makelm.data.instructions.rows:describe"
    ),
)
