"""GLUE's steps: tune a model on a task, score a tuned one, and predict a test set."""

from typing import Any

import numpy as np
from transformers import AutoModelForSequenceClassification

from makelm.errors import UserError
from makelm.evaluation.glue.subsets import train_and_holdout
from makelm.evaluation.glue.task_data import TaskData
from makelm.files import write_json
from makelm.models.adapters import add_lora, save_tuned
from makelm.models.folders import HfModel, load_config, load_model, reset_head
from makelm.store.context import StepContext
from makelm.store.execute import mark_diverged
from makelm.study.glue_inputs import map_outputs, output_labels
from makelm.study.glue_settings import Scoring, Tuning
from makelm.training.classification import Classifier, LabelledFeed
from makelm.training.engines import make_engine
from makelm.training.loop import Diverged, Loop, seed_draws


def tune(context: StepContext) -> dict[str, Any]:
    settings, seed = Tuning.pick(context.settings), context.settings["seed"]
    config = load_config(context.paths["model"], dropout=settings.dropout)
    data = TaskData(context, config, settings.max_length)
    train = data.encoded("train")
    assert train.labels is not None
    classes = train.labels if data.labels else np.zeros(len(train.labels), np.int64)
    examples, holdout = train_and_holdout(classes, settings)
    seed_draws(seed)
    model, new = _with_new_head(context, config, data.labels, settings)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    adapter = add_lora(model, settings.lora, "SEQ_CLS", new) if settings.method == "lora" else None
    engine = make_engine(context, Classifier(model), settings.precision, settings)
    try:
        state = Loop(
            context, settings, engine, LabelledFeed(train, examples, settings.batch_size, seed)
        ).run()
        scores = data.score_dev(engine, settings)
        if len(holdout):
            scores += data.score(engine, "holdout", "train", holdout)
    except Diverged as error:
        return mark_diverged(context, str(error)) if engine.is_leader else {}
    weights = engine.weights()
    if engine.is_leader:
        save_tuned(context, model, weights, adapter, merge=settings.lora.merge)
    return {
        "status": "ok",
        "scores": scores,
        "steps": state.step,
        "tokens": state.tokens,
        "parameters": parameters,
        "train_examples": len(examples),
        "official_train": data.is_official("train", len(examples) + len(holdout)),
    }


def score(context: StepContext) -> dict[str, Any]:
    settings = Scoring.pick(context.settings)
    config = load_config(context.paths["model"])
    data = TaskData(context, config, settings.max_length)
    outputs = output_labels(config.to_dict(), context.settings["label_names"])
    data.output_labels = map_outputs(outputs, data.labels, context.settings["task"])
    engine = make_engine(context, Classifier(_tuned(context, config)), settings.precision)
    try:
        return {"status": "ok", "scores": data.score_dev(engine, settings)}
    except Diverged as error:
        return mark_diverged(context, str(error)) if engine.is_leader else {}


def predict(context: StepContext) -> dict[str, Any]:
    config = load_config(context.paths["model"])
    settings = Scoring.pick(config.makelm_scoring)
    data = TaskData(context, config, settings.max_length)
    engine = make_engine(context, Classifier(_tuned(context, config)), settings.precision)
    splits = [
        split
        for split in context.settings["splits"]
        if split in context.input_results["task"]["rows"]
    ]
    try:
        predictions = {split: data.predict(engine, split) for split in splits}
    except Diverged as error:
        return mark_diverged(context, str(error)) if engine.is_leader else {}
    if engine.is_leader:
        write_json(context.folder / "predictions.json", predictions)
    return {"status": "ok"}


def _with_new_head(
    context: StepContext, config: Any, labels: list[str] | None, settings: Tuning
) -> tuple[HfModel, set[str]]:
    """The model, and the names of its new weights."""
    names = labels or ["score"]
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}
    config.problem_type = "single_label_classification" if labels else "regression"
    # Travels with the model, so that test sets are read as the selected cell read its dev set.
    config.makelm_scoring = settings.model_dump(include={"max_length", "precision"})
    model, new = load_model(AutoModelForSequenceClassification, context.paths["model"], config)
    new |= reset_head(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name in new or not settings.freeze_encoder
    return model, new


def _tuned(context: StepContext, config: Any) -> HfModel:
    model, new = load_model(AutoModelForSequenceClassification, context.paths["model"], config)
    if new:
        cure = "Put it in a 'finetune' entry."
        raise UserError(f"the model has no trained classifier: it lacks {min(new)}. {cure}")
    return model
