"""Questions for the self-test."""

import json
from pathlib import Path

_QUESTIONS = 13


def write_files(root: Path, text: Path) -> None:
    """Each answer is a full stop, whose F1 is always 0: rounding may flip a near tie between two
    spans, and must then change no number."""
    lines = text.read_text(encoding="utf-8").splitlines()
    contexts = (" ".join(lines[3 * index : 3 * index + 3]) for index in range(_QUESTIONS))
    rows = (
        {
            "question": "a man",
            "context": context,
            "answers": [{"text": ".", "answer_start": context.index(".")}],
        }
        for context in contexts
    )
    content = "".join(f"{json.dumps(row)}\n" for row in rows)
    (root / "questions.jsonl").write_text(content, encoding="utf-8")
