"""The steps that fetch and read the tasks of an NI entry, and the work that those tasks make."""

import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from makelm.benchmarks.ni.tasks import (
    SCORED_INSTANCES,
    choose_tasks,
    find_collection,
    read_lists,
    task_files,
)
from makelm.cost.nodes import Node, Source, Unknown
from makelm.cost.texts import BYTES_PER_TOKEN
from makelm.cost.work import Prompts, Work, WorkCounter, count_answering, count_tuning_on
from makelm.errors import UserError
from makelm.files import read_json
from makelm.planning.builder import Builder
from makelm.planning.encodings import add_reading
from makelm.planning.fan_out import Config
from makelm.planning.sources import (
    dataset_place,
    download_step_type,
    existing_path,
    find_dataset,
    url_input,
)
from makelm.planning.steps import Input, StepType, Stored

OFFICIAL_COMMIT = "55a365637381ce7f3748fa2eac7aef1a113bbb82"
DOWNLOAD = download_step_type(
    "ni_tasks", "makelm.benchmarks.ni.download:download_tasks", "download_dataset"
)
PREPARE = StepType(
    "ni_instances", "preprocess", 1, "makelm.benchmarks.ni.instances:prepare_instances",
    "prepare_task", light=True, batched=True, work="makelm.benchmarks.ni.inputs:count_reading",
)  # fmt: skip
_SETTINGS = {"train": "train_tasks", "validation": "validation_tasks", "test": "tasks"}
_SAMPLED_TASKS = 24


def has_validation(builder: Builder, config: Config[Any]) -> bool:
    return bool(_known_lists(builder, config).get("validation"))


def instances_input(builder: Builder, config: Config[Any], split: str) -> Stored:
    """The instances of `split`. Of a local folder, only that split's files enter the key."""
    settings = config.settings
    cap = (
        settings.max_instances_per_task
        if split == "train"
        else settings.max_eval_instances_per_task
    )
    if split == "test" and (cap or SCORED_INSTANCES) >= SCORED_INSTANCES:
        cap = None
    chosen: dict[str, Any] = {"split": split, "cap": cap, "seed": settings.subset_seed * bool(cap)}
    lists = {name: sorted(tasks) for name, tasks in _known_lists(builder, config).items()}
    source: Input
    if root := _local_root(builder, config):
        source = _local_tasks(builder, config, root, lists, split)
    else:
        # The lists that the study doesn't give come with the download.
        listing = {"split": split, "track": settings.track, "lists": lists}
        chosen |= listing
        source = (
            url_input(builder, settings.dataset)
            if settings.dataset
            else builder.add(
                DOWNLOAD, f"{split} tasks", {"commit": OFFICIAL_COMMIT, **listing}
            ).output()
        )
    name = f"{settings.dataset or 'ni'} {settings.track} {split}"
    encoding = settings.dataset and builder.study.datasets[settings.dataset].encoding
    return add_reading(builder, PREPARE, name, chosen, {"tasks": source}, encoding)


def _local_root(builder: Builder, config: Config[Any]) -> Path | None:
    name = config.settings.dataset
    dataset = find_dataset(builder, config, ("dataset",), name) if name else None
    if dataset is None or dataset.url:
        return None
    if not dataset.path:
        hint = "Give it a 'path' or 'url', or leave 'dataset' out for the official collection."
        raise config.error("dataset", f"'{name}' has no task files. {hint}")
    place = dataset_place(builder, name)
    folder = existing_path(builder, dataset.path, place)
    try:
        return find_collection(folder)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def _lists_folder(builder: Builder, config: Config[Any]) -> Path | None:
    settings = config.settings
    if settings.splits:
        return existing_path(builder, settings.splits, config.place("splits"))
    root = _local_root(builder, config)
    return root and root / "splits" / settings.track


def _known_lists(builder: Builder, config: Config[Any]) -> dict[str, list[str]]:
    folder = _lists_folder(builder, config)
    if ("ni lists", folder) not in builder.memo:
        try:
            builder.memo["ni lists", folder] = read_lists(folder) if folder else {}
        except UserError as error:
            raise config.error("splits", str(error)) from None
    # A folder of lists stands for all three, so that none comes from elsewhere unasked.
    lists: dict[str, list[str]] = {split: [] for split in _SETTINGS} if folder else {}
    lists |= builder.memo["ni lists", folder]
    for split, field in _SETTINGS.items():
        if names := getattr(config.settings, field, None):
            lists[split] = names
    return lists


def _local_tasks(
    builder: Builder, config: Config[Any], root: Path, lists: dict[str, list[str]], split: str
) -> Input:
    request = ("ni tasks", root, split, repr(lists))
    if request not in builder.memo:
        try:
            names = choose_tasks(lists, split, _lists_folder(builder, config))
            files = task_files(root / "tasks", names)
            builder.memo[request] = builder.content.local(root / "tasks", files)
        except UserError as error:
            field = _SETTINGS[split] if getattr(config.settings, _SETTINGS[split]) else "dataset"
            raise config.error(field, str(error)) from None
    source: Input = builder.memo[request]
    return source


@dataclass(frozen=True)
class _Task:
    """Lengths in tokens."""

    instances: int
    definition: float
    example: float
    given: float
    answer: float
    about_bytes: int
    instance_bytes: float


def count_reading(counter: WorkCounter, node: Node) -> Work:
    count, tasks = counter.once(_sample_tasks, node.key)
    size = sum(task.about_bytes + task.instances * task.instance_bytes for task in tasks)
    return Work(count * size / sum(task.instances for task in tasks))


def count_tuning(counter: WorkCounter, node: Node) -> Work:
    return count_tuning_on(
        counter, node, lambda: _prompts(counter, node.inputs["train"], node.settings)
    )


def count_answers(counter: WorkCounter, node: Node) -> Work:
    return count_answering(counter, node, _prompts(counter, node.inputs["test"], node.settings))


def count_scores(counter: WorkCounter, node: Node) -> Work:
    """In Tk-Instruct's format each prediction comes with its instance and its whole task."""
    count, tasks = counter.once(_sample_tasks, node.inputs["test"])
    sizes = [task.about_bytes + 2 * task.instance_bytes for task in tasks]
    return Work(count * fmean(sizes, [task.instances for task in tasks]))


def _prompts(counter: WorkCounter, source: Source, settings: dict[str, Any]) -> Prompts:
    counter.texts.assume_bytes_per_token()
    (count, tasks), encoding = counter.once(_sample_tasks, source), settings["encoding"]
    shown = encoding["num_pos_examples"] + encoding["num_neg_examples"]
    lengths = [
        encoding["add_task_definition"] * task.definition + shown * task.example + task.given
        for task in tasks
    ]
    weights = [task.instances for task in tasks]
    return Prompts(
        count,
        fmean([min(length, settings["max_source_length"]) for length in lengths], weights),
        fmean([min(task.answer + 1, settings["max_target_length"]) for task in tasks], weights),
    )


def _sample_tasks(counter: WorkCounter, source: Source) -> tuple[float, list[_Task]]:
    node = counter.nodes[source]
    cap = node.settings["cap"] or (100 if node.settings["split"] == "test" else None)
    try:
        if node.manifest:
            total = node.result["tasks"]
            with (node.folder / "tasks.jsonl").open("rb") as lines:
                rows = map(json.loads, islice(lines, 0, None, -(-total // _SAMPLED_TASKS)))
                tasks = [_measure(row["about"], row["instances"]) for row in rows]
            return node.result["instances"], tasks
        paths = _task_files(counter, node)
        sample = map(read_json, paths[:: -(-len(paths) // _SAMPLED_TASKS)])
        tasks = [_measure(task, task["Instances"][:cap]) for task in sample]
        return len(paths) * fmean(task.instances for task in tasks), tasks
    except (OSError, ValueError, LookupError, TypeError):
        raise Unknown(f"{node.name} has not been read yet") from None


def _task_files(counter: WorkCounter, node: Node) -> list[Path]:
    if local := node.local.get("tasks"):
        return [Path(local.root, name) for name in local.files]
    folder = counter.nodes.files_of(node.inputs["tasks"])
    # An archive holds the tasks of every split.
    is_split = counter.nodes[node.inputs["tasks"]].kind == "ni_tasks"
    return sorted(folder.glob("tasks/*.json")) if is_split else []


def _measure(about: dict[str, Any], instances: list[dict[str, Any]]) -> _Task:
    def tokens(*texts: object) -> float:
        return sum(len(str(text).encode()) for text in texts) / BYTES_PER_TOKEN

    examples = [tokens(e["input"], e["output"]) for e in about.get("Positive Examples") or []]
    # The words around each part, such as "Positive Example 1 - Input:", take about ten tokens.
    return _Task(
        len(instances),
        tokens(about["Definition"]),
        10 + fmean(examples or [0]),
        10 + fmean(tokens(instance["input"]) for instance in instances),
        fmean(tokens(instance["output"][0]) for instance in instances),
        len(json.dumps({name: part for name, part in about.items() if name != "Instances"})),
        len(json.dumps(instances)) / len(instances),
    )
