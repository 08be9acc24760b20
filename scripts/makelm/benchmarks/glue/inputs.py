"""The tasks of a GLUE entry, and the steps that fetch and read their files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from makelm.benchmarks.glue.settings import CustomTask, Subjects
from makelm.benchmarks.glue.tasks import (
    ALL_TASKS,
    TASKS,
    find_task_files,
    require_task_files,
    task_name,
)
from makelm.config.document import Address
from makelm.errors import UserError, suggest
from makelm.planning.builder import Builder
from makelm.planning.encodings import add_reading
from makelm.planning.fan_out import Config
from makelm.planning.label_names import match_labels, output_labels
from makelm.planning.model_checks import read_config
from makelm.planning.sources import (
    by_suffix,
    dataset_place,
    download_step_type,
    existing_path,
    find_dataset,
    local_input,
    url_input,
)
from makelm.planning.steps import Input, Requirement, StepType, Stored

HUB_TASK = download_step_type(
    "hub_task", "makelm.data.download.hub_dataset:download_task", "download_dataset"
)
PREPARE_TASK = StepType(
    "task", "preprocess", 1, "makelm.benchmarks.glue.prepare:prepare_task", "prepare_task",
    light=True, batched=True, work="makelm.cost.head_tuning:count_reading",
)  # fmt: skip
# These tasks' files give labels as names, so their ids have no agreed order.
_NO_AGREED_ORDER = ("mnli", "qnli", "rte", "ax")


@dataclass(frozen=True)
class TaskChoice:
    name: str
    metrics: tuple[str, ...]
    dev_splits: tuple[str, ...]
    """Those that are scored. The first one selects."""
    is_regression: bool
    custom: CustomTask | None = None

    @property
    def columns(self) -> list[tuple[str, str]]:
        return [(split, metric) for split in self.dev_splits for metric in self.metrics]

    @property
    def scored(self) -> dict[str, Any]:
        """What a step needs to know of the task. Its name stays out."""
        return {"metrics": list(self.metrics), "splits": list(self.dev_splits)}


def find_task(config: Config[Any], field: Address, written: object) -> TaskChoice:
    settings: Subjects = config.settings
    if custom := settings.custom_tasks.get(str(written)):
        if task_name(str(written)):
            raise config.error(
                ("custom_tasks", str(written)), "GLUE has a task of this name. Rename it."
            )
        is_regression = custom.kind == "regression"
        splits = ("validation",) if not custom.test else ("validation", "test")
        return TaskChoice(str(written), custom.metric_names, splits, is_regression, custom)
    name = task_name(str(written))
    if name == "ax":
        hint = "It is predicted for the submission when the entry has all nine tasks."
        raise config.error(field, f"the diagnostic set has no training or dev data. {hint}")
    if name is None:
        hint = suggest(written, [*TASKS, *settings.custom_tasks])
        raise config.error(field, f"unknown task '{written}'. {hint}")
    task = TASKS[name]
    return TaskChoice(name, task.metrics, task.dev_splits, task.labels is None)


def listed_tasks(config: Config[Any]) -> list[TaskChoice]:
    settings: Subjects = config.settings
    written = settings.tasks or [*(TASKS if settings.dataset else ()), *settings.custom_tasks]
    if not written:
        raise config.error("dataset", "name a 'dataset' with GLUE's files, or add 'custom_tasks'.")
    tasks: dict[str, TaskChoice] = {}
    for index, spelling in enumerate(written):
        task = find_task(config, ("tasks", index), spelling)
        if tasks.setdefault(task.name, task) is not task:
            raise config.error(("tasks", index), f"{task.name} is listed twice. Keep one.")
    for name in settings.custom_tasks.keys() - tasks.keys():
        raise config.error(("custom_tasks", name), "this task is not in 'tasks'. Add it there.")
    return list(tasks.values())


def task_input(builder: Builder, config: Config[Any], task: TaskChoice, *, train: bool) -> Stored:
    """The task's dev examples and, with `train`, its training examples."""
    if task.custom is None:
        return glue_input(builder, config, task.name, ("train",) * train + task.dev_splits)
    if train and task.custom.train is None:
        raise config.error(("custom_tasks", task.name), "add 'train', the file to tune on.")
    inputs = {
        split: local_input(
            builder, written, config.place("custom_tasks", task.name, split), tag=by_suffix
        )
        for split in ("train", "validation", "test")
        if (written := getattr(task.custom, split))
    }
    custom = task.custom.model_dump(include={"kind", "text_columns", "label_column", "labels"})
    encoding = task.custom.encoding
    if not encoding and _lies_in_dataset(builder, config, task.custom):
        encoding = builder.study.datasets[config.settings.dataset].encoding
    settings = {"custom": custom} | ({"scores_test": True} if task.custom.test else {})
    return add_reading(builder, PREPARE_TASK, task.name, settings, inputs, encoding)


def has_idle_dataset(builder: Builder, config: Config[Any]) -> bool:
    """Whether the entry takes no files, encoding or note from its `dataset`."""
    dataset = builder.study.datasets.get(config.settings.dataset)
    return not (dataset and dataset.note) and all(
        task.custom and not _lies_in_dataset(builder, config, task.custom)
        for task in _tasks_in_use(config)
    )


def has_idle_per_task(_: Builder, config: Config[Any]) -> bool:
    named = {find_task(config, ("per_task", name), name).name for name in config.settings.per_task}
    return bool(named - {task.name for task in _tasks_in_use(config)})


def has_idle_start(_: Builder, config: Config[Any]) -> bool:
    return len({task.name for task in _tasks_in_use(config)}) == 1


def _tasks_in_use(config: Config[Any]) -> list[TaskChoice]:
    """The listed ones, and those that they start from."""
    groups = [vars(config.settings), *getattr(config.settings, "per_task", {}).values()]
    starts = [start for group in groups if isinstance(start := group.get("start_from"), dict)]
    field = ("start_from", "task")
    return listed_tasks(config) + [
        find_task(config, field, one["task"]) for one in starts if "task" in one
    ]


def _lies_in_dataset(builder: Builder, config: Config[Any], task: CustomTask) -> bool:
    dataset, resolve = builder.study.datasets.get(config.settings.dataset), builder.document.resolve
    if not (dataset and dataset.path):
        return False
    return resolve(task.validation).is_relative_to(resolve(dataset.path))


def glue_input(builder: Builder, config: Config[Any], task: str, splits: tuple[str, ...]) -> Stored:
    """A step that reads at least `splits`. Of local files, only those enter its key."""
    name = config.settings.dataset
    if name is None:
        raise config.error("dataset", f"name the 'dataset' that holds {task}.")
    dataset = find_dataset(builder, config, ("dataset",), name)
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
        function = "makelm.benchmarks.glue.tasks:require_task_files"
        arguments = {"task": task, "splits": needed}
        requirements = (
            Requirement("dataset", function, dataset_place(builder, name, "url"), arguments),
        )
    else:
        raise config.error("dataset", f"'{name}' is a corpus. Name a dataset with GLUE's files.")
    return add_reading(
        builder, PREPARE_TASK, task, {"task": task}, inputs, dataset.encoding, requirements
    )


def missing_test_files(builder: Builder, config: Config[Any]) -> list[str]:
    """Tasks whose test set a local dataset lacks. For a download, only the download tells."""
    name = config.settings.dataset
    written = builder.study.datasets[name].path
    if written is None:
        return []
    root = existing_path(builder, written, dataset_place(builder, name))
    return [
        task.title
        for task in ALL_TASKS.values()
        if not set(task.test_splits) <= set(find_task_files(root, task))
    ]


def map_outputs(outputs: list[str], labels: list[str] | None, task: str | None) -> list[int] | None:
    """For each output, the task's label id; None for regression."""
    wanted = len(labels) if labels else 1
    mapping = match_labels(labels, outputs) if labels and len(outputs) > 1 else None
    if mapping is None and len(outputs) != wanted:
        hint = "Use a model tuned for this task, or fine-tune this one."
        raise UserError(f"the model has {len(outputs)} outputs and the task needs {wanted}. {hint}")
    numbered = labels == [str(index) for index in range(wanted)]
    if labels and mapping is None and not numbered and (task is None or task in _NO_AGREED_ORDER):
        hint = f"List them under 'label_names', in the model's order: {', '.join(labels)}."
        raise UserError(f"the model's outputs have no names, and their order varies. {hint}")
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
                hint = "Give each task a folder of its name."
                raise UserError(f"{place}: {path} would serve both {other} and {task}. {hint}")
        builder.memo[request] = {split: found[split] for split in splits}
    return dict(builder.memo[request])
