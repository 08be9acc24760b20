"""The texts of a benchmark's evaluation examples, from the step that prepared them."""

from pathlib import Path

from makelm.data.labelled.examples import load_examples


def read_examples(folder: Path, family: str, split: str) -> list[list[str]]:
    """For each example, its texts."""
    examples = load_examples(folder, split)
    columns = filter(None, (examples.first, examples.second))
    return [list(texts) for texts in zip(*columns, strict=True)]
