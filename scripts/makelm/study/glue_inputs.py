"""The tasks of a GLUE entry, and the steps that fetch and read their files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from makelm.errors import UserError, suggest
from makelm.study.builder import Builder
from makelm.study.checks import read_config
from makelm.study.document import Address
from makelm.study.fan_out import Cell
from makelm.study.glue_settings import CustomTask, Subjects
from makelm.study.glue_tasks import ALL_TASKS, TASKS, find_task_files, require_task_files, task_name
from makelm.study.label_names import match_labels
from makelm.study.sources import (
    by_suffix,
    dataset_place,
    download_kind,
    existing_path,
    find_dataset,
    local_input,
    url_input,
)
from makelm.study.steps import Input, Kind, Requirement, Stored

HUB_TASK = download_kind("hub_task", "download.hub_dataset:download_task", "download_dataset")
PREPARE_TASK = Kind(
    "task", "preprocess", 1, "makelm.data.labelled.prepare:prepare_task", "prepare_task",
    light=True, batched=True,
)  # fmt: skip
# These tasks' files give labels as names, so their ids have no agreed order.
_NO_AGREED_ORDER = ("mnli", "qnli", "rte", "ax")


@dataclass(frozen=True)
class TaskChoice:
    name: str
    metrics: tuple[str, ...]
    dev_splits: tuple[str, ...]
    is_regression: bool
    custom: CustomTask | None = None

    @property
    def columns(self) -> list[tuple[str, str]]:
        return [(split, metric) for split in self.dev_splits for metric in self.metrics]

    @property
    def scored(self) -> dict[str, Any]:
        """What a step needs to know of the task. Its name stays out."""
        return {"metrics": list(self.metrics), "splits": list(self.dev_splits)}


def find_task(cell: Cell[Any], field: Address, written: object) -> TaskChoice:
    settings: Subjects = cell.settings
    if custom := settings.custom_tasks.get(str(written)):
        if task_name(str(written)):
            raise cell.error(
                ("custom_tasks", str(written)), "GLUE has a task of this name. Rename it."
            )
        is_regression = custom.kind == "regression"
        return TaskChoice(str(written), custom.metric_names, ("validation",), is_regression, custom)
    name = task_name(str(written))
    if name == "ax":
        cure = "It is predicted for the submission when the entry has all nine tasks."
        raise cell.error(field, f"the diagnostic set has no training or dev data. {cure}")
    if name is None:
        cure = suggest(written, [*TASKS, *settings.custom_tasks])
        raise cell.error(field, f"unknown task '{written}'. {cure}")
    task = TASKS[name]
    return TaskChoice(name, task.metrics, task.dev_splits, task.labels is None)


def listed_tasks(cell: Cell[Any]) -> list[TaskChoice]:
    settings: Subjects = cell.settings
    written = settings.tasks or [*(TASKS if settings.dataset else ()), *settings.custom_tasks]
    if not written:
        raise cell.error("dataset", "name a 'dataset' with GLUE's files, or add 'custom_tasks'.")
    tasks: dict[str, TaskChoice] = {}
    for index, spelling in enumerate(written):
        task = find_task(cell, ("tasks", index), spelling)
        if tasks.setdefault(task.name, task) is not task:
            raise cell.error(("tasks", index), f"{task.name} is listed twice. Keep one.")
    for name in settings.custom_tasks.keys() - tasks.keys():
        raise cell.error(("custom_tasks", name), "this task is not in 'tasks'. Add it there.")
    return list(tasks.values())


def task_input(builder: Builder, cell: Cell[Any], task: TaskChoice, *, train: bool) -> Stored:
    """The task's dev examples and, with `train`, its training examples."""
    if task.custom is None:
        return glue_input(builder, cell, task.name, ("train",) * train + task.dev_splits)
    if train and task.custom.train is None:
        raise cell.error(("custom_tasks", task.name), "add 'train', the file to tune on.")
    inputs = {
        split: local_input(
            builder, written, cell.place("custom_tasks", task.name, split), tag=by_suffix
        )
        for split in ("train", "validation")
        if (written := getattr(task.custom, split))
    }
    custom = task.custom.model_dump(include={"kind", "text_columns", "label_column", "labels"})
    return builder.add(PREPARE_TASK, task.name, {"custom": custom}, inputs).output()


def glue_input(builder: Builder, cell: Cell[Any], task: str, splits: tuple[str, ...]) -> Stored:
    """A step that reads at least `splits`. Of local files, only those enter its key."""
    name = cell.settings.dataset
    if name is None:
        raise cell.error("dataset", f"name the 'dataset' that holds {task}.")
    dataset = find_dataset(builder, cell, ("dataset",), name)
    inputs: dict[str, Input] = {}
    requirements: tuple[Requirement, ...] = ()
    if dataset.path:
        place = dataset_place(builder, name)
        for split, path in _local_files(builder, dataset.path, place, task, splits).items():
            inputs[split] = local_input(builder, str(path), place, tag=by_suffix)
    elif dataset.hf:
        if dataset.subset and task_name(dataset.subset) != task:
            place = dataset_place(builder, name, "subset")
            raise UserError(f"{place}: each task takes its own subset, here '{task}'. Remove it.")
        settings = {"repo": dataset.hf, "subset": task, "revision": dataset.revision}
        inputs["dataset"] = builder.add(HUB_TASK, f"{name} {task}", settings).output()
    elif dataset.url:
        inputs["dataset"] = url_input(builder, name)
        needed = [split for split in splits if not split.startswith("test")]
        function = "makelm.study.glue_tasks:require_task_files"
        arguments = {"task": task, "splits": needed}
        requirements = (
            Requirement("dataset", function, dataset_place(builder, name, "url"), arguments),
        )
    else:
        raise cell.error("dataset", f"'{name}' is a corpus. Name a dataset with GLUE's files.")
    return builder.add(
        PREPARE_TASK, task, {"task": task}, inputs, requirements=requirements
    ).output()


def missing_test_files(builder: Builder, cell: Cell[Any]) -> list[str]:
    """Tasks whose test set a local dataset lacks. For a download, only the download tells."""
    name = cell.settings.dataset
    written = builder.study.datasets[name].path
    if written is None:
        return []
    root = existing_path(builder, written, dataset_place(builder, name))
    return [
        task.title
        for task in ALL_TASKS.values()
        if not set(task.test_splits) <= set(find_task_files(root, task))
    ]


def output_labels(config: dict[str, Any], label_names: list[str] | None) -> list[str]:
    """The names of a tuned model's outputs, in order."""
    named = config.get("id2label") or {}
    own = [str(named[index]) for index in sorted(named, key=int)]
    own = own or [f"LABEL_{index}" for index in range(config.get("num_labels", 2))]
    if label_names and len(label_names) != len(own):
        raise UserError(f"the model has {len(own)} outputs. List as many 'label_names'.")
    return label_names or own


def map_outputs(outputs: list[str], labels: list[str] | None, task: str | None) -> list[int] | None:
    """For each output, the task's label id; None for regression."""
    wanted = len(labels) if labels else 1
    mapping = match_labels(labels, outputs) if labels and len(outputs) > 1 else None
    if mapping is None and len(outputs) != wanted:
        cure = "Use a model tuned for this task, or fine-tune this one."
        raise UserError(f"the model has {len(outputs)} outputs and the task needs {wanted}. {cure}")
    numbered = labels == [str(index) for index in range(wanted)]
    if labels and mapping is None and not numbered and (task is None or task in _NO_AGREED_ORDER):
        cure = f"List them under 'label_names', in the model's order: {', '.join(labels)}."
        raise UserError(f"the model's outputs have no names, and their order varies. {cure}")
    return mapping or (list(range(wanted)) if labels else None)


def is_tuned_for(folder: Path, task: str | None, label_names: list[str] | None) -> None:
    config = read_config(folder)
    heads = config.get("architectures")
    if heads and not any(name.endswith("ForSequenceClassification") for name in heads):
        raise UserError(f"it is a {heads[0]}, with no classifier. Put it in a 'finetune' entry.")
    if task:
        labels = TASKS[task].labels
        map_outputs(output_labels(config, label_names), list(labels) if labels else None, task)


def _local_files(
    builder: Builder, written: str, place: str, task: str, splits: tuple[str, ...]
) -> dict[str, Path]:
    request = ("task files", written, task, splits)
    if request not in builder.memo:
        root = existing_path(builder, written, place)
        try:
            require_task_files(root, task, list(splits))
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        found = find_task_files(root, ALL_TASKS[task])
        for path in found.values():
            if (other := builder.memo.setdefault(("task of", path), task)) != task:
                cure = "Give each task a folder of its name."
                raise UserError(f"{place}: {path} would serve both {other} and {task}. {cure}")
        builder.memo[request] = {split: found[split] for split in splits}
    return dict(builder.memo[request])
