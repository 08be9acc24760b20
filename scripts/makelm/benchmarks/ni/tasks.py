"""Finds the task files of Super-NaturalInstructions that a study or a command uses."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from makelm.errors import UserError, name_some, suggest
from makelm.spelling import quoted
from makelm.text_encoding import decode_unicode

SCORED_INSTANCES = 100
"""Of a test task only the first so many count: they were balanced by label."""
LIST_FILES = {"train": "train_tasks.txt", "validation": "dev_tasks.txt", "test": "test_tasks.txt"}
Lists = Mapping[str, Sequence[str]]
"""By split, its tasks."""


def task_name(written: str) -> str:
    name = written.strip().removesuffix(".json")
    if not re.fullmatch(r"\w[^/\\\x00-\x1f]{0,200}", name):
        raise ValueError(f"{quoted(written)} is no task's name, such as task102_commongen")
    return name


def read_task_list(path: Path) -> list[str]:
    """One name a line. Blank lines and those that start with `#` don't count."""
    try:
        lines = decode_unicode(path, path.read_bytes()).splitlines()
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}. Check the path.") from None
    names: dict[str, int] = {}
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.lstrip().startswith("#"):
            try:
                name = task_name(line)
            except ValueError as error:
                raise UserError(f"{path}, line {number}: {error}.") from None
            if names.setdefault(name, number) != number:
                raise UserError(f"{path}, line {number}: {name} is listed twice. Keep one.")
    return list(names)


def read_lists(folder: Path) -> dict[str, list[str]]:
    paths = {split: folder / name for split, name in LIST_FILES.items()}
    return {split: read_task_list(path) for split, path in paths.items() if path.is_file()}


def choose_tasks(lists: Lists, split: str, source: object) -> list[str]:
    """The tasks of `split`, sorted. `source` is where the lists were looked for."""
    test, validation = (set(lists.get(name, ())) for name in ("test", "validation"))
    for other, title in (("train", "training"), ("validation", "validation")):
        if both := sorted(test & set(lists.get(other, ()))):
            raise UserError(
                f"{name_some(both)}: both a test task and a {title} task, so its score would not "
                "be on an unseen task. Remove it from one of the two."
            )
    names = sorted(set(lists.get(split, ())) - (validation if split == "train" else set()))
    if not names and split != "validation":
        raise UserError(f"there are no {split} tasks. List them in {source}/{LIST_FILES[split]}.")
    return names


def find_collection(folder: Path) -> Path:
    """The folder that holds `tasks`, which in an archive is often one level down."""
    found = [folder] if (folder / "tasks").is_dir() else [p.parent for p in folder.glob("*/tasks")]
    if len(found) != 1:
        hint = "Name the one that holds 'tasks' and 'splits'."
        raise UserError(f"{folder} has no folder 'tasks'. {hint}")
    return found[0]


def task_files(folder: Path, names: Sequence[str]) -> list[Path]:
    if not folder.is_dir():
        raise UserError(f"{folder} is no folder. Name the one with the tasks' JSON files.")
    present = {path.stem for path in folder.glob("*.json")}
    if missing := [name for name in names if name not in present]:
        hint = suggest(missing[0], present) if len(missing) == 1 else ""
        hint = hint if hint.startswith("Did you mean") else "Add the files, or list other tasks."
        raise UserError(f"{folder} has no JSON file for {name_some(missing)}. {hint}")
    return [folder / f"{name}.json" for name in names]


# Over the first 100 instances of every test task, by track.
PUBLISHED_ROUGE_L = {
    "default": {
        "copy_input": 14.20,
        "copy_demo": 28.54,
        "T5-LM 11B": 30.16,
        "T0 11B": 32.28,
        "GPT-3": 45.05,
        "InstructGPT": 52.06,
        "Tk-Instruct 3B": 54.33,
        "Tk-Instruct 11B": 60.07,
    },
    "xlingual": {
        "copy_input": 5.44,
        "copy_demo": 50.31,
        "GPT-3": 51.20,
        "InstructGPT": 53.74,
        "mTk-Instruct 3B": 56.72,
    },
}
