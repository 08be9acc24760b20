"""Scores answers to Super-NaturalInstructions, and writes and reads the official files."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from makelm.benchmarks.ni.instances import Item, Task, items_of, load_tasks
from makelm.data.labelled.columns import with_header
from makelm.data.labelled.tables import read_table
from makelm.data.tokenizers.loading import load_tokenizer
from makelm.errors import UserError, name_some
from makelm.files import read_json, write_json, write_lines
from makelm.metrics.scores import make_scores, write_examples
from makelm.metrics.text import Tokenize, Values, english_tokens, means, score_answers
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext
from makelm.training.instructions.scoring import further_metrics, whole_result

_COLUMNS = ("id", "prediction")
log = logging.getLogger(__name__)

# For each track, a digest of its test tasks' names, and their instances where that is known.
_OFFICIAL = {"default": ("3cc7f6bcaebb0af72f41", 11810), "xlingual": ("47fc423430ea66eaaec9", None)}


def write_predictions(folder: Path, items: Sequence[Item], predictions: Sequence[str]) -> None:
    pairs = list(zip(items, predictions, strict=True))
    write_lines(
        folder / "predictions.jsonl",
        ({"id": instance["id"], "prediction": text} for (_, instance), text in pairs),
    )
    write_lines(
        folder / "predicted_examples.jsonl",
        (
            {**task.about, "Task": task.name, "id": one["id"], "Instance": one, "prediction": text}
            for (task, one), text in pairs
        ),
    )


def read_predictions(path: Path, items: Sequence[Item]) -> list[str]:
    """One for each of `items`. Predictions for other instances are left out, with a warning."""
    wanted = dict.fromkeys(instance["id"] for _, instance in items)
    found: dict[str, str] = {}
    repeated = []
    for place, name, prediction in _lines(path, items):
        if name in found:
            repeated.append(f"{name} ({place})")
        found[name] = prediction
    if repeated:
        raise UserError(f"{path} repeats the id {name_some(repeated)}. Keep one line for each.")
    others = [name for name in found if name not in wanted]
    if missing := [name for name in wanted if name not in found]:
        raise UserError(
            f"{path} has no prediction for {len(missing):,} of {len(wanted):,} instances: "
            f"{name_some(missing)}. Add them, or score a split of only the tasks that it has."
            + (f" These ids are not in the split: {name_some(others)}." if others else "")
        )
    if others:
        message = "Warning: %s has %d predictions for instances that are not scored: %s."
        log.warning(message, path, len(others), name_some(others))
    return [found[name] for name in wanted]


def _lines(path: Path, items: Sequence[Item]) -> Iterator[tuple[str, str, str]]:
    """Each line's place, id and prediction."""
    table = read_table(path, _COLUMNS)
    is_delimited, table = table.header is None, with_header(table, _COLUMNS)
    if (header := table.header) is None:
        raise UserError(f"{path} has no header. Add one that names 'id' and 'prediction'.")
    # Files from before instances had ids: a score depends only on the task and the references.
    alike: dict[Any, list[str]] = defaultdict(list)
    for task, instance in items:
        alike[_content(task.name, instance)].append(instance["id"])
    for number, cells in table.rows:
        if any(cells[len(header) :]):
            hint = "Put quotes around a text that holds the separator."
            raise UserError(f"{table.place(number)}: it has more cells than the header. {hint}")
        named = zip(header, map(str.strip, cells) if is_delimited else cells, strict=False)
        fields: dict[str, Any] = {}
        for written, cell in named:
            column = written.strip().lower()
            if cell is not None and fields.setdefault(column, cell) != cell and column in _COLUMNS:
                raise UserError(f"{table.place(number)}: it has '{column}' twice. Keep one.")
        instance = fields["instance"] if isinstance(fields.get("instance"), dict) else {}
        name, prediction = instance.get("id", fields.get("id")), fields.get("prediction")
        if name is None and "task" in fields and "output" in instance:
            waiting = alike[_content(fields["task"], instance)]
            name = waiting.pop(0) if waiting else f"{table.unit} {number}"
        if name in (None, "") or type(prediction) not in (str, int):
            message = "it needs an 'id' and a text 'prediction', which may be empty. Complete it."
            raise UserError(f"{table.place(number)}: {message}")
        yield f"{table.unit} {number}", str(name).strip(), str(prediction)


def _content(task: object, instance: dict[str, Any]) -> tuple[str, str]:
    """Some tasks were renamed, and kept only their number."""
    head = str(task).partition("_")[0]
    return head if head.removeprefix("task").isdigit() else str(task), repr(instance["output"])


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


def gpt2_tokens(folder: Path) -> Tokenize:
    backend = load_tokenizer(folder).backend
    return lambda text: [
        token.lstrip("Ġ") for token in backend.encode(text, add_special_tokens=False).tokens
    ]
