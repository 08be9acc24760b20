"""The steps that fetch and read the tasks of an NI entry."""

from pathlib import Path
from typing import Any

from makelm.errors import UserError
from makelm.study.builder import Builder
from makelm.study.fan_out import Cell
from makelm.study.ni_tasks import (
    SCORED_INSTANCES,
    choose_tasks,
    find_collection,
    read_lists,
    task_files,
)
from makelm.study.sources import (
    dataset_place,
    download_kind,
    existing_path,
    find_dataset,
    url_input,
)
from makelm.study.steps import Input, Kind, Stored

OFFICIAL_COMMIT = "55a365637381ce7f3748fa2eac7aef1a113bbb82"
DOWNLOAD = download_kind("ni_tasks", "download.ni_tasks:download_tasks", "download_dataset")
PREPARE = Kind(
    "ni_instances", "preprocess", 1, "makelm.data.instructions.ni_instances:prepare_instances",
    "prepare_task", light=True, batched=True,
)  # fmt: skip
_SETTINGS = {"train": "train_tasks", "validation": "validation_tasks", "test": "tasks"}


def has_validation(builder: Builder, cell: Cell[Any]) -> bool:
    return bool(_known_lists(builder, cell).get("validation"))


def instances_input(builder: Builder, cell: Cell[Any], split: str) -> Stored:
    """The instances of `split`. Of a local folder, only that split's files enter the key."""
    settings = cell.settings
    cap = (
        settings.max_instances_per_task
        if split == "train"
        else settings.max_eval_instances_per_task
    )
    if split == "test" and (cap or SCORED_INSTANCES) >= SCORED_INSTANCES:
        cap = None
    chosen: dict[str, Any] = {"split": split, "cap": cap, "seed": settings.subset_seed * bool(cap)}
    lists = {name: sorted(tasks) for name, tasks in _known_lists(builder, cell).items()}
    source: Input
    if root := _local_root(builder, cell):
        source = _local_tasks(builder, cell, root, lists, split)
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
    return builder.add(PREPARE, name, chosen, {"tasks": source}).output()


def _local_root(builder: Builder, cell: Cell[Any]) -> Path | None:
    name = cell.settings.dataset
    dataset = find_dataset(builder, cell, ("dataset",), name) if name else None
    if dataset is None or dataset.url:
        return None
    if not dataset.path:
        cure = "Give it a 'path' or 'url', or leave 'dataset' out for the official collection."
        raise cell.error("dataset", f"'{name}' has no task files. {cure}")
    place = dataset_place(builder, name)
    folder = existing_path(builder, dataset.path, place)
    try:
        return find_collection(folder)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def _lists_folder(builder: Builder, cell: Cell[Any]) -> Path | None:
    settings = cell.settings
    if settings.splits:
        return existing_path(builder, settings.splits, cell.place("splits"))
    root = _local_root(builder, cell)
    return root and root / "splits" / settings.track


def _known_lists(builder: Builder, cell: Cell[Any]) -> dict[str, list[str]]:
    folder = _lists_folder(builder, cell)
    if ("ni lists", folder) not in builder.memo:
        try:
            builder.memo["ni lists", folder] = read_lists(folder) if folder else {}
        except UserError as error:
            raise cell.error("splits", str(error)) from None
    # A folder of lists stands for all three, so that none comes from elsewhere unasked.
    lists: dict[str, list[str]] = {split: [] for split in _SETTINGS} if folder else {}
    lists |= builder.memo["ni lists", folder]
    for split, field in _SETTINGS.items():
        if names := getattr(cell.settings, field, None):
            lists[split] = names
    return lists


def _local_tasks(
    builder: Builder, cell: Cell[Any], root: Path, lists: dict[str, list[str]], split: str
) -> Input:
    request = ("ni tasks", root, split, repr(lists))
    if request not in builder.memo:
        try:
            names = choose_tasks(lists, split, _lists_folder(builder, cell))
            files = task_files(root / "tasks", names)
            builder.memo[request] = builder.content.local(root / "tasks", files)
        except UserError as error:
            field = _SETTINGS[split] if getattr(cell.settings, _SETTINGS[split]) else "dataset"
            raise cell.error(field, str(error)) from None
    source: Input = builder.memo[request]
    return source
