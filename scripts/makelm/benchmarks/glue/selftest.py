"""GLUE's files for the self-test."""

import json
from itertools import cycle
from pathlib import Path

from makelm.benchmarks.glue.tasks import ALL_TASKS

_ROWS = 13


def write_files(root: Path, text: Path) -> None:
    """Every task's files, with sentences and labels in turn: no more than their form is right."""
    folder, sentences = root / "glue", cycle(text.read_text(encoding="utf-8").splitlines())
    for task in ALL_TASKS.values():
        (folder / task.name).mkdir(parents=True)
        for split in task.splits:
            rows = (
                {"idx": index, **{column: next(sentences) for column in task.text_columns}}
                | ({} if split in task.test_splits else {"label": label})
                for index, label in zip(range(_ROWS), cycle(task.labels or range(5)))
            )
            lines = "".join(f"{json.dumps(row)}\n" for row in rows)
            (folder / task.name / f"{split}.jsonl").write_text(lines, encoding="utf-8")
