"""Scores a model's answers to a user's own prompts."""

import logging
from typing import Any

from makelm.benchmarks.sft.exact_match import comparable
from makelm.data.instructions.rows import load_rows
from makelm.files import read_json, read_lines, write_lines
from makelm.metrics.scores import make_scores, write_examples
from makelm.metrics.text import any_script_tokens, means, score_answers
from makelm.store.context import StepContext
from makelm.store.execute import mark_diverged
from makelm.training.instructions.scoring import further_metrics, whole_result

log = logging.getLogger(__name__)


def score(context: StepContext) -> dict[str, Any]:
    role = "tuning" if "tuning" in context.paths else "loss"
    if (measured := context.input_results[role])["status"] != "ok":
        return mark_diverged(context, measured["reason"])
    split, rows = context.settings["split"], load_rows(context.paths["test"])
    predictions, references = read_json(context.paths["answers"]), [[row.answer] for row in rows]
    values = score_answers(predictions, references, any_script_tokens, comparable)
    found = means(values, range(len(rows))) | further_metrics(context, predictions, references)
    log.info("%s: %s", context.name, ", ".join(f"{k} {v:.2f}" for k, v in found.items()))
    loss_split = measured["scores"][0]["split"]
    lines = list(read_lines(context.paths[role] / f"examples-{loss_split}.jsonl"))
    losses = {name: [line[name] for line in lines] for name in lines[0]}
    write_examples(context.folder, loss_split, losses)
    write_examples(context.folder, split, values | (losses if split == loss_split else {}))
    write_lines(
        context.folder / "predictions.jsonl",
        (
            {
                "id": place,
                **({"messages": row.messages[:-1]} if row.messages else {"prompt": row.prompt}),
                "reference": row.answer,
                "prediction": prediction,
            }
            for place, (row, prediction) in enumerate(zip(rows, predictions, strict=True))
        ),
    )
    fingerprint, constant = context.input_results["test"]["fingerprint"], len(set(predictions)) == 1
    scores = make_scores(split, found, len(rows), fingerprint, task="all", constant=constant)
    return whole_result(context, scores)
