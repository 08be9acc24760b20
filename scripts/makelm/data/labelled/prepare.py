"""The step that turns a task's files into normalised examples."""

from collections.abc import Sequence
from typing import Any

from makelm.data.labelled.custom_files import CustomTask, read_custom_task
from makelm.data.labelled.examples import Examples, save_examples
from makelm.data.labelled.glue_files import GlueFile, read_glue_file
from makelm.errors import UserError
from makelm.store.context import StepContext
from makelm.study.glue_tasks import ALL_TASKS, Task, find_task_files, require_task_files


def prepare_task(context: StepContext) -> dict[str, Any]:
    official_rows: dict[str, int] = {}
    if custom := context.settings.get("custom"):
        if "validation" not in context.paths:
            raise UserError(f"{context.name} has no validation file. Name one to score on.")
        order = ("train", "validation", "test")
        paths = {split: context.paths[split] for split in order if split in context.paths}
        labels, splits = read_custom_task(CustomTask(**custom), paths)
    else:
        task = ALL_TASKS[context.settings["task"]]
        labels, splits = list(task.labels or ()) or None, _read_glue_task(context, task)
        official_rows = task.official_rows
    return {
        "labels": labels,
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
    splits = {}
    for split in task.splits:
        if split in paths:
            is_test = split in task.test_splits
            file = read_glue_file(paths[split], task, needs_labels=not is_test)
            splits[split] = _in_index_order(file) if is_test else file.examples
    return splits


def _in_index_order(file: GlueFile) -> Examples:
    """A submission numbers its rows by position, so a test file that was sorted is put back."""
    if file.indices is None:
        return file.examples
    order = sorted(range(len(file.indices)), key=file.indices.__getitem__)
    columns: Sequence[Any] = list(vars(file.examples).values())
    first, second, labels = (column and [column[row] for row in order] for column in columns)
    return Examples(first, second, labels)
