"""The step that scores one model on one task."""

import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from makelm.benchmarks.likelihood.examples import Example, load_examples
from makelm.benchmarks.likelihood.passes import Pass, at_last_word
from makelm.benchmarks.likelihood.scorers import MaskedScorer, Scorer, load_scorer
from makelm.benchmarks.likelihood.settings import Prompt, Scoring
from makelm.benchmarks.likelihood.spec import SPEC
from makelm.benchmarks.likelihood.tasks import ALL_TASKS
from makelm.metrics.aggregates import aggregate, chance_level
from makelm.metrics.scores import make_scores, write_examples
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext
from makelm.store.execute import mark_diverged
from makelm.training.engine import Engine
from makelm.training.engines import make_engine

log = logging.getLogger(__name__)

_BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
_BATCHES_PER_ROUND = 4
# Their tokens are held at once, and a masked LM has a pass for each.
_EXAMPLES_AT_ONCE = 1024
_PROGRESS_SECONDS = 30
# Sums that are this close differ only by the rounding of fp32.
_TIE = 1e-6
_LARGEST_EXPONENT = 700
_PSEUDO = (
    "Scored by pseudo-log-likelihood, with each token masked in turn. Its bits per byte and "
    "perplexity don't compare with those of other kinds of model."
)

Columns = dict[str, list[Any]]


@dataclass(frozen=True)
class Answer:
    """To one request."""

    loglikelihood: float
    is_greedy: bool
    """Whether each of its tokens was the most likely one."""
    is_truncated: bool


def score(context: StepContext) -> dict[str, Any]:
    settings, paths = Scoring.pick(context.settings), context.paths
    name, prompt = context.settings["task"], Prompt(**context.settings["prompt"])
    examples = load_examples(paths["task"])
    scorer = load_scorer(paths["model"], paths.get("base"), settings.max_length)
    engine = make_engine(context, scorer, settings.precision)
    rows, reported = [], time.monotonic()
    for start in range(0, len(examples), _EXAMPLES_AT_ONCE):
        some = examples[start : start + _EXAMPLES_AT_ONCE]
        requests = [one.requests(prompt) for one in some]
        answers = answer(engine, scorer, [pair for own in requests for pair in own])
        if not all(math.isfinite(one.loglikelihood) for one in answers):
            reason = "a log-likelihood was not finite"
            return mark_diverged(context, reason) if engine.is_rank_zero else {}
        each = iter(answers)
        for example, own in zip(some, requests, strict=True):
            rows.append(judge(example, own, [next(each) for _ in own]))
        if engine.is_rank_zero and time.monotonic() - reported > _PROGRESS_SECONDS:
            log.info("%s: scored %d of %d examples", context.name, len(rows), len(examples))
            reported = time.monotonic()
    if not engine.is_rank_zero:
        return {}
    metrics = context.settings["metrics"]
    columns = _as_columns(name, examples, rows, metrics)
    if "perplexity" in metrics and np.mean(columns["loss"]) > _LARGEST_EXPONENT:
        return mark_diverged(context, "the perplexity was not finite")
    write_examples(context.folder, context.settings["split"], columns)
    is_pseudo, truncated = isinstance(scorer, MaskedScorer), sum(columns["truncated"])
    notes = [_PSEUDO] * is_pseudo
    if truncated:
        notes.append(
            f"{SPEC.task_title(name)}: {truncated:,} of {len(rows):,} examples lost the beginning "
            f"of their context, at {scorer.limit:,} tokens."
        )
    scores = _scores(context, columns, is_pseudo)
    return {"status": "ok", "scores": scores, "truncated": truncated, "notes": notes}


def answer(engine: Engine, scorer: Scorer, pairs: Sequence[tuple[str, str]]) -> list[Answer]:
    """For each context and continuation. Every rank must call this, and gets all answers."""
    requests = scorer.requests(pairs)
    passes = sorted(scorer.passes(requests), key=len, reverse=True)
    sums, misses = np.zeros(len(requests)), np.zeros(len(requests))
    for indices, batch_size in _rounds(engine, passes, scorer.needs_equal_lengths):
        outputs = engine.collect(
            indices,
            lambda part: scorer.collate([passes[index] for index in part]),
            ["log_probability", "is_greedy"],
            batch_size,
        )
        owners = [target.request for index in indices for target in passes[index].targets]
        np.add.at(sums, owners, outputs["log_probability"].double().numpy())
        np.add.at(misses, owners, ~outputs["is_greedy"].numpy())
    return [
        Answer(float(total), not missed, scorer.is_truncated(request))
        for total, missed, request in zip(sums, misses, requests, strict=True)
    ]


def _rounds(engine: Engine, passes: list[Pass], equal: bool) -> Iterator[tuple[range, int]]:
    """Runs of passes, longest first, each with the batch size that its length allows."""
    start = 0
    for _, alike in groupby(passes, lambda one: equal and len(one)):
        end = start + len(list(alike))
        while start < end:
            size = max(1, _BATCH_TOKENS[engine.device.type] // len(passes[start]))
            size *= engine.num_ranks
            stop = min(end, start + size * _BATCHES_PER_ROUND)
            yield range(start, stop), size
            start = stop


def judge(
    example: Example, requests: Sequence[tuple[str, str]], answers: Sequence[Answer]
) -> dict[str, Any]:
    sums, right = [one.loglikelihood for one in answers], example.answer
    by_character = [
        total / len(choice) if choice else -math.inf
        for total, choice in zip(sums, example.choices, strict=True)
    ]
    has_choices = len(sums) > 1
    num_bytes = max(1, len(at_last_word(*requests[right])[1].encode()))
    return {
        "label": right,
        "prediction": sums.index(max(sums)),
        "loglikelihoods": sums,
        "acc": _credit(sums, right) if has_choices else int(answers[0].is_greedy),
        "acc_norm": _credit(by_character, right),
        "bits_per_byte": -sums[right] / math.log(2) / num_bytes,
        "loss": -sums[right],
        "chance": 1 / len(sums) if has_choices else 0.0,
        "truncated": int(any(one.is_truncated for one in answers)),
    }


def _credit(values: Sequence[float], right: int) -> float:
    """Given to the first of equals, a collapsed model would get all of BLiMP right."""
    best = [n for n, value in enumerate(values) if math.isclose(value, max(values), rel_tol=_TIE)]
    return 1 / len(best) if right in best and len(best) > 1 else int(right in best)


def _as_columns(
    name: str, examples: list[Example], rows: list[dict[str, Any]], metrics: list[str]
) -> Columns:
    columns: Columns = {"index": list(range(len(rows)))}
    if (task := ALL_TASKS.get(name)) and task.members and not task.group:
        columns["task"] = [f"{name}_{one.member}" for one in examples]
        if task.members_count_alike:
            _, members, sizes = np.unique(columns["task"], return_inverse=True, return_counts=True)
            columns["weight"] = (len(rows) / len(sizes) / sizes[members]).tolist()
    kept = (key for key in rows[0] if key != "acc_norm" or key in metrics)
    return columns | {key: [row[key] for row in rows] for key in kept}


def _scores(context: StepContext, columns: Columns, is_pseudo: bool) -> list[dict[str, Any]]:
    """The task's, then each member's accuracy."""
    prepared, split = context.input_results["task"], context.settings["split"]

    def scores_of(name: str, rows: Columns, **more: Any) -> list[dict[str, Any]]:
        metric = SPEC.metric(name)
        # Accuracies compare across kinds of model, and likelihoods don't.
        fingerprint = digest_of([prepared["fingerprint"], is_pseudo and not metric.chance])
        value, more = {name: aggregate(metric, rows)}, more | chance_level(metric, rows)
        return make_scores(split, value, len(rows["index"]), fingerprint, **more)

    official = {"official": prepared["official"]} if "official" in prepared else {}
    scores = [
        one for name in context.settings["metrics"] for one in scores_of(name, columns, **official)
    ]
    for member, places in groupby(
        range(len(columns.get("task", ()))), lambda n: columns["task"][n]
    ):
        first, *others = places
        own = {key: values[first : first + 1 + len(others)] for key, values in columns.items()}
        scores += scores_of("acc", own, task=member)
    return scores
