"""The step that turns a task's files into normalised examples."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from makelm.benchmarks.glue.custom_files import CustomTask, negative_label_doubt, read_custom_task
from makelm.benchmarks.glue.examples import Examples, save_examples
from makelm.benchmarks.glue.glue_files import GlueFile, read_glue_file
from makelm.benchmarks.glue.tasks import ALL_TASKS, Task, find_task_files, require_task_files
from makelm.data.labelled.packed_list import PackedList
from makelm.data.labelled.records import write_ids
from makelm.errors import UserError
from makelm.store.context import StepContext


def prepare_task(context: StepContext) -> dict[str, Any]:
    official_rows: dict[str, int] = {}
    if custom := context.settings.get("custom"):
        if "validation" not in context.paths:
            raise UserError(f"{context.name} has no validation file. Name one to score on.")
        order = ("train", "validation", "test")
        paths = {split: context.paths[split] for split in order if split in context.paths}
        own = CustomTask(**custom, encoding=context.settings.get("encoding"))
        labels, splits = read_custom_task(own, paths)
        if context.settings.get("scores_test") and splits["test"].labels is None:
            hint = "Add them, or remove 'test'."
            raise UserError(f"{paths['test']} has no labels to score by. {hint}")
        if not own.labels and (doubt := negative_label_doubt(labels or ())):
            context.warn(doubt)
    else:
        task = ALL_TASKS[context.settings["task"]]
        labels, splits = list(task.labels or ()) or None, _read_glue_task(context, task)
        official_rows = task.official_rows
    write_ids(context.folder, {split: examples.ids for split, examples in splits.items()})
    return {
        "labels": labels,
        **({"multi_label": True} if custom and custom["kind"] == "multi_label" else {}),
        "rows": {split: len(examples) for split, examples in splits.items()},
        "fingerprints": {
            split: save_examples(context.folder, split, examples)
            for split, examples in splits.items()
        },
        "official": {split: len(splits[split]) == official_rows.get(split) for split in splits},
    }


def _read_glue_task(context: StepContext, task: Task) -> dict[str, Examples]:
    required = task.dev_splits or task.test_splits
    paths = context.paths
    if "dataset" in paths:
        require_task_files(paths["dataset"], task.name, list(required))
        paths = find_task_files(paths["dataset"], task)
    if missing := [split for split in required if split not in paths]:
        raise UserError(f"{task.title} has no {missing[0]} file. Add it, or leave the task out.")
    splits, encoding = {}, context.settings.get("encoding")
    for split in task.splits:
        if split in paths:
            is_test = split in task.test_splits
            file = read_glue_file(paths[split], task, needs_labels=not is_test, encoding=encoding)
            splits[split] = _in_index_order(file) if is_test else file.examples
    return splits


def _in_index_order(file: GlueFile) -> Examples:
    """A submission numbers its rows by position, so a test file that was sorted is put back."""
    if file.indices is None or all(a < b for a, b in pairwise(file.indices)):
        return file.examples
    order = sorted(range(len(file.indices)), key=file.indices.__getitem__)
    columns: Iterable[Any] = (column and list(column) for column in vars(file.examples).values())
    ordered: Any = (column and PackedList(map(column.__getitem__, order)) for column in columns)
    return Examples(*ordered)
