"""The self-test's task for the harness, with its rows."""

import json
from itertools import pairwise
from pathlib import Path

import yaml

_ROWS, _WORDS = 7, 3
_TASK = {
    "task": "own_endings",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "start",
    "doc_to_choice": "{{[own, other]}}",
    "doc_to_target": 0,
}


def write_files(root: Path, text: Path) -> None:
    folder, lines = root / "harness", text.read_text(encoding="utf-8").splitlines()
    parts = [line.split(" ", _WORDS) for line in lines[: _ROWS + 1]]
    rows = (
        {"start": " ".join(own[:-1]), "own": own[-1], "other": other[-1]}
        for own, other in pairwise(parts)
    )
    folder.mkdir()
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")
    (folder / "own_endings.yaml").write_text(yaml.safe_dump(_TASK), "utf-8")
