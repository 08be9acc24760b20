"""The step that has the harness score one model on one of its tasks or groups."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch

from makelm.benchmarks.lm_eval.data import stored_task
from makelm.benchmarks.lm_eval.spec import SHARES, LmEval
from makelm.errors import UserError
from makelm.metrics.scores import make_scores, write_examples
from makelm.models.fast_paths import has_own_code
from makelm.models.head_loss import fp32_heads
from makelm.models.probes import refuse_looking_ahead
from makelm.models.text_models import TextModel, load_text_model
from makelm.overrides import overridden
from makelm.planning.model_checks import TRAINED_LENGTH
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext
from makelm.store.execute import mark_diverged
from makelm.training.engine import DTYPES, Engine
from makelm.training.engines import make_engine
from makelm.training.objective import LossModule

_REQUESTS = ("loglikelihood", "loglikelihood_rolling", "generate_until")
# Those of the harness's own command, for Python, and for NumPy and torch.
_PYTHON_SEED, _OTHER_SEED = 0, 1234

Row = dict[str, Any]


def score(context: StepContext) -> dict[str, Any]:
    settings, name = LmEval.pick(context.settings), context.settings["task"]
    loaded = load_text_model(context.paths["model"], context.paths.get("base"))
    if loaded.codec.virtual_tokens:
        raise UserError("the harness can't give virtual tokens. Use 'benchmark: likelihood'.")
    if has_own_code(loaded.model) and not loaded.codec.has_encoder:
        refuse_looking_ahead(loaded.model)
    # The harness would rank NaN as it does any number, and report the first choice's accuracy.
    is_sound = all(weight.isfinite().all() for weight in loaded.model.parameters())
    engine = make_engine(context, LossModule(loaded.model), settings.precision)
    if not is_sound:
        return mark_diverged(context, "its weights are not finite") if engine.is_rank_zero else {}
    random.seed(_PYTHON_SEED)
    np.random.seed(_OTHER_SEED)
    torch.manual_seed(_OTHER_SEED)
    with stored_task(context) as tasks, engine.kernels(), fp32_heads(engine.objective):
        from lm_eval.evaluator import evaluate

        notes = _set_shots(tasks["tasks"], settings)
        model = _wrapped(loaded, engine, settings)
        found = evaluate(model, tasks, limit=settings.max_examples, bootstrap_iters=0)
    engine.record_peak_memory()
    if not engine.is_rank_zero:
        return {}
    samples = found["samples"]
    if not all(_is_finite(one["resps"]) for own in samples.values() for one in own):
        return mark_diverged(context, "a log-likelihood was not finite")
    split = (
        "test" if all(task.has_test_docs() for task in tasks["tasks"].values()) else "validation"
    )
    rows = {task: _rows(task, own) for task, own in samples.items()}
    values = {task: dict(_values(results)) for task, results in found["results"].items()}
    everything = [row for own in rows.values() for row in own]
    _as_percentages(values, everything)
    names = dict.fromkeys(key for row in everything for key in row if key != "hash")
    write_examples(
        context.folder, split, {key: [row.get(key) for row in everything] for key in names}
    )
    if not values[name]:
        raise UserError(f"the harness gave {name} no finite score. Check its 'metric_list'.")
    scores = make_scores(split, values[name], len(everything), _fingerprint(everything))
    if any(size["effective"] < size["original"] for size in found["n-samples"].values()):
        scores = [score | {"official": False} for score in scores]
    for task, own in rows.items() if name not in rows else ():
        shown = task if task.startswith(f"{name}_") else f"category:{task}"
        scores += make_scores(split, values[task], len(own), _fingerprint(own), task=shown)
    return {"status": "ok", "scores": scores, "notes": notes}


def _set_shots(tasks: dict[str, Any], settings: LmEval) -> list[str]:
    """As the harness's command does: a task that declares no shots never gets any."""
    counts = set()
    for task in tasks.values():
        own = task.get_config("num_fewshot")
        shots = own or 0 if own == 0 or settings.shots is None else settings.shots
        task.set_config(key="num_fewshot", value=shots)
        task.set_fewshot_seed(seed=settings.shot_seed)
        counts.add(shots)
    if counts == {settings.shots or 0}:
        return []
    told = " or ".join(map(str, sorted(counts)))
    return [
        f"{next(iter(tasks))}{' and others' * (len(tasks) > 1)}: {told} shots, by its own file."
    ]


def _wrapped(loaded: TextModel, engine: Engine, settings: LmEval) -> Any:
    from lm_eval.models.huggingface import HFLM

    trained_length = getattr(loaded.model.config, TRAINED_LENGTH, None)
    # Our own pretraining never shows a model the start token: a text follows the last one's end.
    end = loaded.tokenizer.sep_token_id
    end = loaded.tokenizer.eos_token_id if end is None else end
    # It ties the weights again, which would replace an output layer that was saved apart.
    with overridden(loaded.model, "tie_weights", lambda: None):
        model = HFLM(
            loaded.model,
            backend="seq2seq" if loaded.codec.has_encoder else "causal",
            tokenizer=loaded.tokenizer,
            batch_size=settings.batch_size,
            max_length=settings.max_length or trained_length,
            add_bos_token=False if trained_length else None,
            prefix_token_id=end if trained_length else None,
            mixed_precision_dtype=None if engine.precision == "fp32" else DTYPES[engine.precision],
        )
    for kind in _REQUESTS:
        setattr(model, kind, partial(_across_ranks, engine, getattr(model, kind)))
    return model


def _across_ranks(engine: Engine, answer: Callable[..., Any], requests: list[Any]) -> list[Any]:
    """Every rank builds all requests, so the shots don't depend on how many ranks there are."""
    own = requests[engine.rank :: engine.num_ranks]
    answers: list[Any] = [None] * len(requests)
    found: list[Any] = answer(own, disable_tqdm=True) if own else []
    for rank, part in enumerate(engine.gather(found)):
        answers[rank :: engine.num_ranks] = part
    return answers


def _is_finite(response: Any) -> bool:
    if isinstance(response, list | tuple):
        return all(map(_is_finite, response))
    return not (isinstance(response, float) and math.isnan(response))


def _metric_name(metric: str, filter_name: str) -> str:
    return metric if filter_name == "none" else f"{metric}_{filter_name}"


def _values(results: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """The harness names them `METRIC,FILTER`, among other entries."""
    for key, value in results.items():
        metric, _, filter_name = key.partition(",")
        if filter_name and not metric.endswith("_stderr") and _is_number(value):
            yield _metric_name(metric, filter_name), float(value)


def _rows(task: str, samples: list[Row]) -> list[Row]:
    """One for each example, where the harness logs one for each example and filter."""
    rows: dict[int, Row] = defaultdict(dict)
    for sample in samples:
        row = rows[sample["doc_id"]]
        row |= {"task": task, "index": sample["doc_id"], "hash": sample["doc_hash"]}
        responses = [one[0] for one in sample["resps"]]
        if isinstance(responses[0], str):
            row["answer"] = responses[0]
        else:
            sums = (one[0] if isinstance(one, list | tuple) else one for one in responses)
            row["loglikelihoods"] = [float(one) if math.isfinite(one) else None for one in sums]
        for metric in (metric for metric in sample["metrics"] if _is_number(sample[metric])):
            value = float(sample[metric])
            if metric == "perplexity":
                row["loss"] = -value
            else:
                row[_metric_name(metric, sample["filter"])] = value
    return list(rows.values())


def _as_percentages(values: dict[str, dict[str, float]], rows: list[Row]) -> None:
    """A few tasks give theirs from 0 to 100 already."""
    holders: list[dict[str, Any]] = [*values.values(), *rows]
    for name in {name for own in values.values() for name in own if name.startswith(SHARES)}:
        having = [one for one in holders if name in one]
        for one in having if all(one[name] <= 1 for one in having) else ():
            percentage = 100 * one[name]
            one[name] = int(percentage) if percentage.is_integer() else percentage


def _is_number(value: Any) -> bool:
    return isinstance(value, Real | np.bool_) and math.isfinite(value)


def _fingerprint(rows: list[Row]) -> str:
    return digest_of([row["hash"] for row in rows])
