"""Scores a model with a user's benchmark, or trains one with a user's loss."""

import json
import logging
import math
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from makelm.data.labelled.records import read_named_rows
from makelm.data.tokenizers.loading import load_hf_tokenizer
from makelm.errors import UserError, suggest
from makelm.metrics.aggregates import OF_PREDICTIONS, aggregate
from makelm.metrics.metric import Metric
from makelm.metrics.scores import make_scores, write_examples
from makelm.models.folders import load_model
from makelm.models.head_loss import fp32_heads
from makelm.own_code import base
from makelm.own_code.base import Benchmark
from makelm.own_code.specs import SPLIT, own_class
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext
from makelm.training.engines import make_engine
from makelm.training.objective import LossModule, Tensors

log = logging.getLogger(__name__)

Rows = dict[str, dict[str, Any]]
"""By their places in the file."""


def score(context: StepContext) -> dict[str, Any]:
    settings, folder = context.settings, context.paths["model"]
    benchmark, rows = open_benchmark(settings, context.paths["benchmark"], context.paths["rows"])
    model, new = load_model(auto_class(benchmark), folder, base=context.paths.get("base"))
    if new:
        hint = f"Score another model, or change 'model_class' from {benchmark.model_class}."
        raise UserError(f"the model has no trained {min(new)}. {hint}")
    engine = make_engine(context, LossModule(model.eval()), settings["precision"])
    tokenizer, items, size = load_hf_tokenizer(folder), list(rows.items()), settings["batch_size"]
    own = {}
    with torch.no_grad(), engine.kernels(), engine.autocast(), fp32_heads(engine.objective):
        for start in range(0, len(items), size)[engine.rank :: engine.num_ranks]:
            # A benchmark that samples then draws the same for every model, on any ranks.
            for seed in (torch.manual_seed, random.seed, np.random.seed):
                seed(start)
            own[start] = score_rows(benchmark, model, tokenizer, dict(items[start : start + size]))
    engine.record_peak_memory()
    batches = {start: batch for part in engine.gather(own) for start, batch in part.items()}
    if engine.rank:
        return {}
    scored = [values for start in sorted(batches) for values in batches[start]]
    columns: dict[str, list[Any]] = {"index": list(range(len(rows)))}
    if all("id" in row for row in rows.values()):
        columns["id"] = [row["id"] for row in rows.values()]
    names = dict.fromkeys(name for values in scored for name in values)
    columns |= {name: [values.get(name) for values in scored] for name in names}
    write_examples(context.folder, SPLIT, columns)
    examples = json.dumps(list(rows.values()), default=str)
    scores = []
    for metric in benchmark.metrics:
        # A perplexity compares only where the tokenizers cut the text alike.
        counts = columns[metric.inputs[1]] if metric.aggregate == "exp_ratio" else None
        value = {metric.name: _score_of(metric, columns)}
        scores += make_scores(SPLIT, value, len(rows), digest_of([examples, counts]))
    log.info("%s: %s", context.name, ", ".join(f"{s['metric']} {s['value']:.4g}" for s in scores))
    return {"status": "ok", "scores": scores}


def open_benchmark(settings: dict[str, Any], code: Path, data: Path) -> tuple[Benchmark, Rows]:
    benchmark = own_class(code, settings["plugin"], Benchmark).pick(settings)
    rows = read_named_rows(data, benchmark.columns, settings["rows_encoding"])
    return benchmark, dict(list(rows.items())[: settings["max_examples"]])


def auto_class(benchmark: Benchmark) -> Any:
    known = [name for name in dir(transformers) if name.startswith("AutoModel")]
    if (name := benchmark.model_class) not in known:
        raise UserError(
            f"'model_class' is '{name}', which transformers lacks. {suggest(name, known)}"
        )
    return getattr(transformers, name)


def score_rows(
    benchmark: Benchmark, model: Any, tokenizer: Any, rows: Rows
) -> list[dict[str, Any]]:
    """What the benchmark gives for each row, checked and as plain JSON values."""
    name = type(benchmark).__name__
    given = list(
        benchmark.score_batch(model, tokenizer, [dict(row) for row in rows.values()]) or ()
    )
    if len(given) != len(rows) or not all(isinstance(values, Mapping) for values in given):
        raise UserError(f"{name} must return one dict of values for each row.")
    needed = [column for metric in benchmark.metrics for column in metric.inputs]
    groups = [metric.group for metric in benchmark.metrics if metric.group]
    plain = []
    for (place, row), own in zip(rows.items(), given, strict=True):
        values = {**own, **{one: row[one] for one in groups if one in row and one not in own}}
        for column in (column for column in (*needed, *groups) if values.get(column) is None):
            hint = suggest(column, [*values, *row] if column in groups else values)
            raise UserError(f"{place}: {name} gave no '{column}'. {hint}")
        _refuse_text_labels(benchmark, values, place)
        try:
            plain.append(json.loads(json.dumps(dict(values), default=_listed, allow_nan=False)))
        except (AttributeError, TypeError, ValueError):
            hint = "Return finite numbers, texts, lists or tensors."
            raise UserError(f"{place}: {name} gave {dict(values)}. {hint}") from None
    return plain


def _refuse_text_labels(benchmark: Benchmark, values: Mapping[str, Any], place: str) -> None:
    """A CSV file's "1" equals no class id, and would pass for a wrong prediction."""
    for metric in (one for one in benchmark.metrics if one.aggregate in OF_PREDICTIONS):
        texts = [column for column in metric.inputs if isinstance(values[column], str)]
        if texts and not (metric.aggregate == "accuracy" and len(texts) == len(metric.inputs)):
            raise UserError(
                f"{place}: {type(benchmark).__name__} gave the text '{values[texts[0]]}' as "
                f"'{texts[0]}'. For {metric.name}, return a class id or a number, as by int()."
            )


def _listed(value: Any) -> Any:
    return value.item() if math.prod(value.shape) == 1 else value.tolist()


def _score_of(metric: Metric, columns: dict[str, list[Any]]) -> float:
    try:
        value = aggregate(metric, columns)
    except (TypeError, ValueError):
        value = math.nan
    if not math.isfinite(value):
        names = " and ".join(metric.inputs)
        hint = "Each row needs one number there, and classes go by their ids."
        raise UserError(f"the {metric.aggregate} of {names} gives {metric.name} no value. {hint}")
    return value


def use_own_loss(context: StepContext, objective: LossModule) -> None:
    """Held-out scores stay the built-in's, so that the two can be compared."""
    own, usual = open_objective(context.settings, context.paths["objective"]), objective.forward

    # Pretraining's rows have no padding, and transformers' look for it would wait for the GPU.
    vars(objective.model.base_model)["warn_if_padding_and_no_attention_mask"] = lambda *_: None

    def forward(batch: Tensors) -> Any:
        if not objective.training:
            return usual(batch)
        return summed_loss(own, objective.model, batch["input_ids"], objective.targets(batch))

    objective.forward = forward


def open_objective(settings: dict[str, Any], code: Path) -> base.Objective:
    return own_class(code, settings["plugin"], base.Objective).pick(settings)


def summed_loss(own: base.Objective, model: Any, input_ids: Tensor, targets: Tensor) -> Tensors:
    given = own.loss(model, input_ids, targets)
    terms = dict(given) if isinstance(given, Mapping) else {"loss": given}
    # A single number may be a mean, which micro-batches and ranks would add up wrongly.
    if "loss" not in terms or not all(isinstance(t, Tensor) and t.ndim for t in terms.values()):
        raise UserError(
            f"{type(own).__name__}.loss must return a tensor with a loss for each position or row, "
            'or a dict of such with the key "loss". Use reduction="none".'
        )
    return {name: term.float().sum() for name, term in terms.items()}
