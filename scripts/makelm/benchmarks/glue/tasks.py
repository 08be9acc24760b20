"""The GLUE tasks (Wang et al., 2018), and where their files lie in a folder."""

import re
from dataclasses import dataclass
from pathlib import Path

from makelm.errors import UserError
from makelm.planning.label_names import match_labels as match_labels
from makelm.planning.label_names import plain_name


@dataclass(frozen=True)
class Task:
    name: str
    title: str
    text_columns: tuple[str, ...]
    """As the hub names them."""
    labels: tuple[str, ...] | None
    """In the order of the hub's ids. None for regression."""
    metrics: tuple[str, ...]
    """The first one selects."""
    official_rows: dict[str, int]

    @property
    def splits(self) -> tuple[str, ...]:
        return tuple(self.official_rows)

    @property
    def dev_splits(self) -> tuple[str, ...]:
        return tuple(split for split in self.splits if split.startswith("validation"))

    @property
    def test_splits(self) -> tuple[str, ...]:
        return tuple(split for split in self.splits if split.startswith("test"))


def _rows(train: int, validation: int, test: int) -> dict[str, int]:
    return {"train": train, "validation": validation, "test": test}


_SINGLE, _PAIR, _NLI = ("sentence",), ("sentence1", "sentence2"), ("premise", "hypothesis")
_TWO_WAY, _THREE_WAY = ("entailment", "not_entailment"), ("entailment", "neutral", "contradiction")
_ACCURACY, _F1, _MATTHEWS = ("accuracy",), ("f1", "accuracy"), ("matthews_correlation",)
_MNLI_ROWS = {
    "train": 392702,
    "validation_matched": 9815,
    "validation_mismatched": 9832,
    "test_matched": 9796,
    "test_mismatched": 9847,
}

TASKS = {
    task.name: task
    for task in (
        Task(
            "cola",
            "CoLA",
            _SINGLE,
            ("unacceptable", "acceptable"),
            _MATTHEWS,
            _rows(8551, 1043, 1063),
        ),
        Task(
            "sst2", "SST-2", _SINGLE, ("negative", "positive"), _ACCURACY, _rows(67349, 872, 1821)
        ),
        Task("mrpc", "MRPC", _PAIR, ("not_equivalent", "equivalent"), _F1, _rows(3668, 408, 1725)),
        Task("stsb", "STS-B", _PAIR, None, ("pearson", "spearmanr"), _rows(5749, 1500, 1379)),
        Task(
            "qqp",
            "QQP",
            ("question1", "question2"),
            ("not_duplicate", "duplicate"),
            _F1,
            _rows(363846, 40430, 390965),
        ),
        Task("mnli", "MNLI", _NLI, _THREE_WAY, _ACCURACY, _MNLI_ROWS),
        Task(
            "qnli", "QNLI", ("question", "sentence"), _TWO_WAY, _ACCURACY, _rows(104743, 5463, 5463)
        ),
        Task("rte", "RTE", _PAIR, _TWO_WAY, _ACCURACY, _rows(2490, 277, 3000)),
        Task("wnli", "WNLI", _PAIR, _TWO_WAY[::-1], _ACCURACY, _rows(635, 71, 146)),
    )
}
DIAGNOSTIC = Task("ax", "AX", _NLI, _THREE_WAY, _MATTHEWS, {"test": 1104})
ALL_TASKS = {**TASKS, DIAGNOSTIC.name: DIAGNOSTIC}
STSB_RANGE = (0.0, 5.0)

TABLE_SUFFIXES = (".tsv", ".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".txt")
"""In order of preference, where a folder has one split in several formats."""

_OTHER_NAMES = {"diagnostic": "ax", "diagnostics": "ax", "multinli": "mnli", "stsbenchmark": "stsb"}
_SPLIT_NAMES = {"validation": ("dev", "validation", "valid", "val")}
_SHARD = re.compile(r"-\d+-of-(\d+)(-[0-9a-f]+)?$")


def task_name(spelling: str) -> str | None:
    name = plain_name(spelling)
    return name if name in ALL_TASKS else _OTHER_NAMES.get(name)


def find_task_files(root: Path, task: Task) -> dict[str, Path]:
    """The file of each split that exists, in the original layout or the hub's."""
    if not root.is_dir():
        return {}
    tops = [root]
    if len(inner := _subfolders(root)) == 1:
        tops += inner
    own = [sub for top in tops for sub in _subfolders(top) if task_name(sub.name) == task.name]
    for folder in own + [top for top in tops if task_name(top.name) in (None, task.name)]:
        found = {split: path for split in task.splits if (path := _find_split(folder, task, split))}
        if found:
            return found
    return {}


def require_task_files(root: Path, task: str, splits: list[str]) -> None:
    """Refuse a folder that lacks one of the task's `splits`."""
    wanted = ALL_TASKS[task]
    found = find_task_files(root, wanted)
    if missing := [split for split in splits if split not in found]:
        original = f"{wanted.title}/{missing[0].replace('validation', 'dev')}.tsv"
        if wanted is DIAGNOSTIC:
            original = "diagnostic/diagnostic.tsv"
        present = [other.title for other in ALL_TASKS.values() if find_task_files(root, other)]
        raise UserError(
            f"{root} has no {' or '.join(missing)} file for {wanted.title}. Add {original} or "
            f"{task}/{missing[0]}-00000-of-00001.parquet, or leave the task out. "
            f"Tasks found there: {', '.join(present) or 'none'}."
        )


def _subfolders(folder: Path) -> list[Path]:
    visible = (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    return sorted(path for path in visible if path.is_dir())


def _find_split(folder: Path, task: Task, split: str) -> Path | None:
    kind, _, genres = split.partition("_")
    stems = [name + genres for name in _SPLIT_NAMES.get(kind, (kind,))]
    if task is DIAGNOSTIC:
        # A bare test.tsv is the diagnostic set only in a folder that says so.
        stems = ["diagnostic", "ax", *(stems if task_name(folder.name) == task.name else ())]
    candidates = [
        (TABLE_SUFFIXES.index(path.suffix.lower()), stems.index(stem), path)
        for path in folder.iterdir()
        if path.suffix.lower() in TABLE_SUFFIXES
        and (stem := plain_name(_SHARD.sub("", path.stem))) in stems
        and not path.name.startswith((".", "~"))
        and path.is_file()
    ]
    if not candidates:
        return None
    path = min(candidates)[-1]
    if (shard := _SHARD.search(path.stem)) and int(shard[1]) > 1:
        raise UserError(
            f"{path} is one of {int(shard[1])} parts of a split. Join them into one file, "
            "or name the dataset with 'hf'."
        )
    return path
