"""The self-test's questions: which of three endings belongs to a sentence's first words."""

import json
from pathlib import Path

_ROWS, _CHOICES, _WORDS = 13, 3, 3


def write_files(root: Path, text: Path) -> None:
    sentences = [line.split() for line in text.read_text(encoding="utf-8").splitlines()]
    lines = []
    for index in range(_ROWS):
        some, label = sentences[_CHOICES * index : _CHOICES * (index + 1)], index % _CHOICES
        endings = [" ".join(words[_WORDS:]) for words in some]
        row = {"start": " ".join(some[label][:_WORDS]), "endings": endings, "label": label}
        lines.append(json.dumps(row) + "\n")
    (root / "endings.jsonl").write_text("".join(lines), encoding="utf-8")
