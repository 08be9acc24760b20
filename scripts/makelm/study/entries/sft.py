"""`benchmark: sft`: tuning and scoring on a user's own prompts and answers."""

from functools import partial
from typing import Any

from makelm.study.builder import Builder
from makelm.study.families import Family
from makelm.study.fan_out import Cell, Entry
from makelm.study.instructions import (
    ANSWERS_FILE,
    DEFAULT_NEW_TOKENS,
    Columns,
    ScoredModels,
    TableForm,
    add_table,
    answers_kind,
    metric_columns,
    metric_inputs,
    model_inputs,
    score_arm,
    text_requirement,
    tune_arm,
    tuned_model,
)
from makelm.study.runs import Model
from makelm.study.sft_inputs import find_source, rows_input
from makelm.study.sft_settings import SftAnswering, SftEvaluate, SftFinetune, SftLoss, SftTuning
from makelm.study.sources import listed_models, plugin_inputs
from makelm.study.steps import Kind, Requirement, Step
from makelm.study.sweep import Trial, require_same

_TRAINING = "makelm.training.instructions.sft"
TUNE = Kind(
    "sft_trial", "finetune", 1, f"{_TRAINING}:tune", "finetune_sft", batched=True, distributed=True
)
LOSS = Kind(
    "sft_loss", "evaluate", 1, f"{_TRAINING}:measure_loss", "evaluate_sft", batched=True,
    distributed=True,
)  # fmt: skip
ANSWER = answers_kind("sft")
SCORE = Kind(
    "sft_score", "evaluate", 1, "makelm.evaluation.instructions.sft_scores:score", "score_sft",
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
    for cells in arms:
        first = cells[0]
        has_own_validation = find_source(builder, first, "validation")
        require_same(cells, _SAME_IN_A_GRID + (() if has_own_validation else ("train",)))
        models, columns = listed_models(builder, first), _columns(builder, first)
        made += tune_arm(builder, cells, models, partial(_add_trial, builder), columns)
    add_table(builder, [cells[0] for cells in arms], made, _TABLE)
    return [model for model, _ in made]


def _plan_scores(builder: Builder, entry: Entry) -> list[Model]:
    scored = []
    cells = entry.scored_cells(SftEvaluate)
    for cell in cells:
        models, columns = listed_models(builder, cell), _columns(builder, cell)
        scored += score_arm(builder, cell, models, _add_evaluation, columns)
    add_table(builder, cells, scored, _TABLE)
    return []


def _answered_split(builder: Builder, cell: Cell[Any]) -> str:
    return "test" if find_source(builder, cell, "test") else "validation"


def _loss_split(builder: Builder, cell: Cell[Any]) -> str:
    """A model that is scored as it is may be given test rows alone."""
    has_rows = any(find_source(builder, cell, split) for split in ("train", "validation"))
    return "validation" if has_rows else _answered_split(builder, cell)


def _columns(builder: Builder, cell: Cell[Any]) -> Columns:
    answered = metric_columns(cell.settings, _answered_split(builder, cell))
    return [(_loss_split(builder, cell), "loss"), *answered]


def _fits(
    builder: Builder, cell: Cell[Any], model: Model, *, to_tune: bool
) -> tuple[Requirement, ...]:
    settings = cell.settings
    virtual = {"virtual_tokens": settings.virtual_tokens if to_tune else 0}
    new_tokens = settings.max_new_tokens or DEFAULT_NEW_TOKENS
    return tuple(
        text_requirement(builder, cell, model, virtual | lengths, to_tune=to_tune)
        for lengths in (
            {"max_length": settings.max_length or 0, "answer": 0},
            {"a prompt of": _SHORTEST_PROMPT, "max_new_tokens": new_tokens},
        )
    )


def _add_trial(builder: Builder, trial: Trial) -> tuple[Step, Step]:
    cell, name = trial.cell, trial.name
    inputs = {
        **model_inputs(builder, trial.start),
        **{split: rows_input(builder, cell, split) for split in ("train", "validation")},
        **plugin_inputs(builder, cell),
    }
    tuning = builder.add(
        TUNE, name, SftTuning.pick(cell.settings), inputs, extra={"seed": trial.seed},
        requirements=_fits(builder, cell, trial.start, to_tune=True),
    )  # fmt: skip
    return tuning, _add_scores(builder, cell, tuned_model(builder, trial, tuning), name, tuning)


def _add_evaluation(builder: Builder, cell: Cell[Any], model: Model, name: str) -> Step:
    split = _loss_split(builder, cell)
    loss = builder.add(
        LOSS, f"loss of {name}", SftLoss.pick(cell.settings),
        {"rows": rows_input(builder, cell, split), **model_inputs(builder, model)},
        extra={"split": split}, requirements=_fits(builder, cell, model, to_tune=False),
    )  # fmt: skip
    return _add_scores(builder, cell, model, name, builder.name_model(loss, model))


def _add_scores(builder: Builder, cell: Cell[Any], model: Model, name: str, loss: Step) -> Step:
    """`loss` is the step that measured it: the tuning, if there is one."""
    split, settings = _answered_split(builder, cell), SftAnswering.pick(cell.settings)
    rows = rows_input(builder, cell, split)
    used = {"max_new_tokens": settings.max_new_tokens or DEFAULT_NEW_TOKENS}
    answers = builder.add(
        ANSWER, f"answers of {name}", settings.model_copy(update=used),
        {"test": rows, **model_inputs(builder, model)},
        requirements=_fits(builder, cell, model, to_tune=False),
    )  # fmt: skip
    metrics, inputs = metric_inputs(builder, cell)
    inputs |= {
        "test": rows,
        "answers": builder.name_model(answers, model).output(ANSWERS_FILE),
        "tuning" if loss.kind == TUNE else "loss": loss.output(),
    }
    return builder.add(SCORE, f"scores of {name}", {"split": split, "metrics": metrics}, inputs)


def _caveat(builder: Builder, cell: Cell[Any]) -> str | None:
    if getattr(cell.settings, "early_stopping", None) and not find_source(builder, cell, "test"):
        return "The kept weights were chosen on these rows. For a fair score, add 'test'."
    return None


_TABLE = TableForm(
    "Loss: mean cross-entropy of the answers' tokens, in nats. Answers are decoded greedily.",
    _caveat,
    ("predictions.jsonl",),
)
FAMILIES = [
    Family("finetune", SftFinetune, _plan_tuning),
    Family("evaluate", SftEvaluate, _plan_scores),
]
