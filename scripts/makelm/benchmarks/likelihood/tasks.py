"""The built-in tasks of `tasks.yaml`, and where their publishers' files lie in a folder."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import yaml

from makelm.errors import UserError, name_some

Sampler = Literal["random", "first_n", "none"]

_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
# The words by which a file's name tells its split, in the order of preference.
_SPLIT_WORDS = {
    "test": ("test",),
    "validation": ("validation", "valid", "val", "dev"),
    "train": ("train",),
    "dev": ("dev",),
}


@dataclass(frozen=True)
class Task:
    name: str
    title: str
    prompt: dict[str, Any]
    """The fields of a `Prompt`."""
    repo: str = ""
    subset: str | None = None
    split: str = "validation"
    """The one that is scored: the test set only where its answers are public."""
    hub_split: str | None = None
    """The hub's name for it, if that is another."""
    shots_split: str | None = "train"
    sampler: Sampler = "random"
    official_rows: int | None = None
    metrics: tuple[str, ...] = ("acc", "acc_norm")
    members: tuple[str, ...] = ()
    """BLiMP's paradigms or MMLU's subjects. Each is also a task, as `GROUP_MEMBER`."""
    members_count_alike: bool = False
    """Whether the score is the mean over members, rather than over all examples."""
    group: str | None = None
    """For a member: its group's name."""


_DEFINED = yaml.safe_load(Path(__file__).with_name("tasks.yaml").read_bytes())
TASKS = {name: Task(name, **fields) for name, fields in _DEFINED.items()}
ALL_TASKS = TASKS | {
    f"{task.name}_{member}": replace(
        task,
        name=f"{task.name}_{member}",
        title=f"{task.title} {member}",
        subset=member,
        # Only BLiMP's members are known to be of one size.
        official_rows=1000 if task.members_count_alike else None,
        members=(member,),
        group=task.name,
    )
    for task in TASKS.values()
    for member in task.members
}


def find_files(root: Path, task: Task, split: str) -> dict[str, Path]:
    """A split's files by the member that each holds, or under "" the one that has all its rows.

    They lie anywhere in the task's folder, or else `root` is that folder.
    """
    paths = _files_of(root, task.group or task.name)
    paths = [one for one in paths if one.suffix.lower() in _SUFFIXES and one.name[0] != "."]
    if task.members_count_alike:  # BLiMP has no splits.
        return {one.stem: one for one in paths if one.stem in task.members}
    if root.is_file():
        return {"": root} if paths and split == task.split else {}
    for word in _SPLIT_WORDS[split]:
        found = [one for one in paths if word in re.split(r"[^a-z]+", one.stem.lower())]
        by_member = {one.stem.removesuffix(f"_{word}"): one for one in found}
        if of_members := {name: by_member[name] for name in task.members if name in by_member}:
            return of_members
        if found:
            return {"": _the_one(found, task, split)}
    return {}


def _files_of(root: Path, name: str) -> list[Path]:
    def plain(text: str) -> str:
        return re.sub(r"[^a-z]", "", text.lower())

    # An archive may have one folder around all that it holds.
    folders = (one for pattern in ("*", "*/*") for one in sorted(root.glob(pattern)))
    if own := next(
        (one for one in folders if one.is_dir() and plain(one.name) == plain(name)), None
    ):
        return sorted(own.rglob("*"))
    # ARC's two sets and OpenBookQA have one format, so no row would show a mix-up.
    others = tuple(plain(other) for other in TASKS if other != name)
    return [
        path
        for path in ([root] if root.is_file() else sorted(root.rglob("*")))
        if not any(plain(part).startswith(others) for part in path.relative_to(root.parent).parts)
    ]


def labels_beside(path: Path) -> Path | None:
    """PIQA and WinoGrande keep their answers in a second file."""
    labels = path.with_name(f"{path.stem}-labels.lst")
    return labels if labels.is_file() else None


def _the_one(found: list[Path], task: Task, split: str) -> Path:
    """Publishers add CSV copies, further folders, and in WinoGrande five sizes of training set."""
    found = [one for one in found if one.suffix == ".jsonl"] or found
    found = [one for one in found if one.stem.endswith("_xl")] or found
    found = [one for one in found if one.parent.name == "Main"] or found
    if len(found) > 1:
        names = name_some([f"{one.parent.name}/{one.name}" for one in found])
        hint = f"Keep one, in a folder named {task.group or task.name}."
        raise UserError(f"several files could be the {split} set of {task.name}: {names}. {hint}")
    return found[0]
