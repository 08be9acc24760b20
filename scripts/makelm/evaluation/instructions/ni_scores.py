"""Scores answers to Super-NaturalInstructions in total, by category and by task."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from makelm.data.instructions.ni_instances import Item, Task, items_of, load_tasks
from makelm.errors import UserError
from makelm.evaluation.instructions.further_metrics import further_metrics
from makelm.evaluation.instructions.metrics import (
    Values,
    english_tokens,
    gpt2_tokens,
    means,
    score_answers,
)
from makelm.evaluation.instructions.prediction_files import write_predictions
from makelm.evaluation.instructions.tuned_runs import whole_result
from makelm.files import read_json, write_json
from makelm.store.context import StepContext
from makelm.study.steps import digest_of
from makelm.training.scores import make_scores, write_examples

log = logging.getLogger(__name__)

# For each track, a digest of its test tasks' names, and their instances where that is known.
_OFFICIAL = {"default": ("3cc7f6bcaebb0af72f41", 11810), "xlingual": ("47fc423430ea66eaaec9", None)}


def baseline_answers(name: str, items: Sequence[Item]) -> list[str]:
    if name == "copy_input":
        return [instance["input"] for _, instance in items]
    for task, _ in items:
        if not task.examples("Positive"):
            raise UserError(
                f"copy_demo copies a positive example, and {task.name} has none. Add one."
            )
    return [task.examples("Positive")[0]["output"] for task, _ in items]


def groups_of(items: Sequence[Item]) -> dict[str, list[int]]:
    """The places of the instances of `all`, of each `category:NAME` and of each task."""
    categories, tasks = defaultdict(list), defaultdict(list)
    for place, (task, _) in enumerate(items):
        tasks[task.name].append(place)
        if task.category:
            categories[f"category:{task.category}"].append(place)
    return {"all": list(range(len(items))), **categories, **tasks}


def official_metrics(items: Sequence[Item], values: Values) -> dict[str, float]:
    """Under the names that Tk-Instruct prints."""
    return {
        metric + ("" if group == "all" else f"_for_{group.removeprefix('category:')}"): value
        for group, places in groups_of(items).items()
        for metric, value in means(values, places).items()
    }


def score(context: StepContext) -> dict[str, Any]:
    track, baseline = context.settings["track"], context.settings["baseline"]
    tasks = load_tasks(context.paths["test"])
    items = items_of(tasks)
    predictions = (
        baseline_answers(baseline, items) if baseline else read_json(context.paths["answers"])
    )
    references = [instance["output"] for _, instance in items]
    tokens = gpt2_tokens(context.paths["tokenizer"]) if track == "xlingual" else english_tokens
    values, scores = score_answers(predictions, references, tokens), []
    further = further_metrics(context, predictions, references)
    for group, places in groups_of(items).items():
        instances = [items[place][1] for place in places]
        contents = [[one["id"], one["input"], one["output"]] for one in instances]
        found, more = means(values, places), {}
        if group == "all":
            found |= further
            is_capped = context.input_results["test"]["is_capped"]
            more = {
                "track": track,
                "official": not is_capped and is_official(track, tasks),
                "constant": len(set(predictions)) == 1,
            }
            shown = ", ".join(f"{metric} {value:.2f}" for metric, value in found.items())
            log.info("%s: %s", context.name, shown)
        fingerprint = digest_of([track, contents])
        scores += make_scores("test", found, len(places), fingerprint, task=group, **more)
    columns = {"id": [one["id"] for _, one in items], "task": [task.name for task, _ in items]}
    write_examples(context.folder, "test", {**columns, **values})
    write_predictions(context.folder, items, predictions)
    named = official_metrics(items, values) | further | {"samples": len(items)}
    write_json(context.folder / "metrics.json", {f"predict_{k}": v for k, v in named.items()})
    return whole_result(context, scores)


def is_official(track: str, tasks: Sequence[Task]) -> bool:
    names, instances = _OFFICIAL[track]
    count = sum(len(task.instances) for task in tasks)
    return digest_of(sorted(task.name for task in tasks)) == names and instances in (None, count)
