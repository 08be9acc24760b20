"""`benchmark: ni`: Super-NaturalInstructions, tuned on and scored as Tk-Instruct does."""

from functools import partial
from typing import Any

from makelm.study.builder import Builder
from makelm.study.families import Family
from makelm.study.fan_out import Cell, Entry
from makelm.study.instructions import (
    ANSWERS_FILE,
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
from makelm.study.ni_inputs import has_validation, instances_input
from makelm.study.ni_settings import (
    BASELINES,
    XLINGUAL_TOKENIZER,
    NiAnswering,
    NiEvaluate,
    NiFinetune,
    NiTuning,
)
from makelm.study.runs import Model
from makelm.study.sources import find_models, plugin_inputs, tokenizer_input
from makelm.study.steps import Kind, Step, Stored
from makelm.study.sweep import Trial, require_same

TUNE = Kind(
    "ni_trial", "finetune", 1, "makelm.training.instructions.ni:tune", "finetune_ni",
    batched=True, distributed=True,
)  # fmt: skip
ANSWER = answers_kind("ni")
SCORE = Kind(
    "ni_score", "evaluate", 1, "makelm.evaluation.instructions.ni_scores:score", "evaluate_ni",
    batched=True,
)  # fmt: skip
_SAME_IN_A_GRID = (
    "dataset", "models", "track", "splits", "tasks", "validation_tasks", "metrics", "subset_seed",
    "max_eval_instances_per_task", "max_target_length", "max_new_tokens", "stop",
)  # fmt: skip


def _plan_tuning(builder: Builder, entry: Entry) -> list[Model]:
    made: ScoredModels = []
    arms = entry.arms(NiFinetune)
    for cells in arms:
        require_same(cells, _SAME_IN_A_GRID)
        first = cells[0]
        if (len(cells) > 1 or first.settings.early_stopping) and not has_validation(builder, first):
            raise first.error(
                "grid" if len(cells) > 1 else "early_stopping",
                "choosing by the test tasks would flatter their scores. Add 'validation_tasks': "
                "a few training tasks to set aside.",
            )
        models = _models(builder, first)
        if baseline := next((model for model in models if model.source is None), None):
            message = f"{baseline.name} has nothing to tune. Put it in an 'evaluate' entry."
            raise first.error("models", message)
        columns = metric_columns(first.settings, "test")
        made += tune_arm(builder, cells, models, partial(_add_trial, builder), columns)
    add_table(builder, [cells[0] for cells in arms], made, _TABLE)
    return [model for model, _ in made]


def _plan_scores(builder: Builder, entry: Entry) -> list[Model]:
    scored = []
    cells = entry.scored_cells(NiEvaluate)
    for cell in cells:
        columns = metric_columns(cell.settings, "test")
        scored += score_arm(builder, cell, _models(builder, cell), _add_scores, columns)
    add_table(builder, cells, scored, _TABLE)
    return []


def _models(builder: Builder, cell: Cell[Any]) -> list[Model]:
    models = []
    for index, written in enumerate(cell.settings.models):
        if written in BASELINES and written not in builder.entries:
            models.append(Model(written, None))
        else:
            models += find_models(builder, cell, ("models", index), written)
    return models


def _lengths(settings: NiAnswering, *, tuning: bool) -> dict[str, int]:
    answers = {"max_new_tokens": settings.max_new_tokens or 0}
    if tuning or not settings.max_new_tokens:
        answers["max_target_length"] = settings.max_target_length
    longest = max(answers, key=answers.__getitem__)
    return {"max_source_length": settings.max_source_length, longest: answers[longest]}


def _add_trial(builder: Builder, trial: Trial) -> tuple[Step, Step]:
    cell, settings = trial.cell, trial.cell.settings
    splits = ["train", *(["validation"] if has_validation(builder, cell) else [])]
    inputs = {
        **model_inputs(builder, trial.start),
        **{split: instances_input(builder, cell, split) for split in splits},
        **plugin_inputs(builder, cell),
    }
    lengths = {"virtual_tokens": settings.virtual_tokens, **_lengths(settings, tuning=True)}
    tuning = builder.add(
        TUNE, trial.name, NiTuning.pick(settings), inputs, extra={"seed": trial.seed},
        requirements=(text_requirement(builder, cell, trial.start, lengths, to_tune=True),),
    )  # fmt: skip
    model = tuned_model(builder, trial, tuning)
    return tuning, _add_scores(builder, cell, model, trial.name, tuning)


def _add_scores(
    builder: Builder, cell: Cell[Any], model: Model, name: str, tuning: Step | None = None
) -> Step:
    settings = cell.settings
    metrics, inputs = metric_inputs(builder, cell)
    inputs["test"] = test = instances_input(builder, cell, "test")
    if settings.track == "xlingual":
        inputs["tokenizer"] = tokenizer_input(builder, cell, ("track",), XLINGUAL_TOKENIZER)
    if model.source:
        inputs["answers"] = _add_answers(builder, cell, model, name, test).output(ANSWERS_FILE)
    if tuning:
        inputs["tuning"] = tuning.output()
    baseline = None if model.source else model.name
    chosen = {"track": settings.track, "baseline": baseline, "metrics": metrics}
    return builder.add(SCORE, f"scores of {name}", chosen, inputs)


def _add_answers(builder: Builder, cell: Cell[Any], model: Model, name: str, test: Stored) -> Step:
    settings: NiAnswering = cell.settings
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
        requirements=(text_requirement(builder, cell, model, lengths, to_tune=False),),
    )  # fmt: skip
    return builder.name_model(step, model)


def _caveat(_: Builder, cell: Cell[Any]) -> str | None:
    if cell.settings.track == "xlingual":
        return "On the cross-lingual track ROUGE counts GPT-2's tokens, unstemmed."
    return None


_TABLE = TableForm(
    "Each metric takes an instance's best reference, and is the mean over instances.",
    _caveat,
    ("predictions.jsonl", "predicted_examples.jsonl", "metrics.json"),
)
FAMILIES = [
    Family("finetune", NiFinetune, _plan_tuning),
    Family("evaluate", NiEvaluate, _plan_scores),
]
