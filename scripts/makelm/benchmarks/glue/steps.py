"""GLUE's steps: tune a model on a task, score a tuned one, and predict a test set."""

from typing import Any

import numpy as np
from transformers import AutoModelForSequenceClassification

from makelm.benchmarks.glue.classification import Classifier
from makelm.benchmarks.glue.inputs import map_outputs
from makelm.benchmarks.glue.settings import Tuning
from makelm.benchmarks.glue.task_data import TaskData
from makelm.config.head_tuning import Scoring
from makelm.errors import UserError
from makelm.files import write_json
from makelm.models.folders import load_config
from makelm.planning.label_names import output_labels
from makelm.store.context import StepContext
from makelm.training.engine import Engine
from makelm.training.head_tuning import Head, Scores, run_tuned, tune_head
from makelm.training.subsets import train_and_holdout

_HEAD = Head("classifier", AutoModelForSequenceClassification, "SEQ_CLS", Classifier)
_ONE_LABEL, _MULTI_LABEL = "single_label_classification", "multi_label_classification"


def tune(context: StepContext) -> dict[str, Any]:
    settings = Tuning.pick(context.settings)
    config = load_config(context.paths["model"], dropout=settings.dropout)
    data = TaskData(context, config, settings.max_length)
    train = data.encoded("train")
    assert train.labels is not None
    if data.labels and not data.is_multi_label:
        config.problem_type, classes = _ONE_LABEL, train.labels
    else:
        config.problem_type = _MULTI_LABEL if data.labels else "regression"
        classes = np.zeros(len(train.labels), np.int64)
    examples, holdout = train_and_holdout(classes, settings)

    def score(engine: Engine) -> Scores:
        scores = data.score_dev(engine, settings)
        return scores + (data.score(engine, "holdout", "train", holdout) if len(holdout) else [])

    facts = {
        "train_examples": len(examples),
        "official_train": data.is_official("train", len(examples) + len(holdout)),
    }
    return tune_head(
        context, settings, config, _HEAD,
        outputs=data.labels or ["score"], train=train, rows=examples, score=score, facts=facts,
    )  # fmt: skip


def score(context: StepContext) -> dict[str, Any]:
    settings = Scoring.pick(context.settings)
    config = load_config(context.paths["model"])
    data = TaskData(context, config, settings.max_length)
    if data.is_multi_label and config.problem_type == _ONE_LABEL:
        hint = "Put it in a 'finetune' entry."
        raise UserError(f"the model gives one class, and the task is 'multi_label'. {hint}")
    outputs = output_labels(config.to_dict(), context.settings["label_names"])
    data.output_labels = map_outputs(outputs, data.labels, context.settings["task"])
    return run_tuned(
        context, settings.precision, config, _HEAD,
        lambda engine: {"scores": data.score_dev(engine, settings)},
    )  # fmt: skip


def predict(context: StepContext) -> dict[str, Any]:
    config = load_config(context.paths["model"])
    settings = Scoring.pick(config.makelm_scoring)
    data = TaskData(context, config, settings.max_length)
    splits = [
        split
        for split in context.settings["splits"]
        if split in context.input_results["task"]["rows"]
    ]

    def write_predictions(engine: Engine) -> dict[str, Any]:
        predictions = {split: data.predict(engine, split)["prediction"] for split in splits}
        if engine.is_rank_zero:
            write_json(context.folder / "predictions.json", predictions)
        return {}

    return run_tuned(context, settings.precision, config, _HEAD, write_predictions)
