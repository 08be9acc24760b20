"""The texts of a benchmark's evaluation examples, from the step that prepared them."""

from pathlib import Path

from makelm.data.instructions.ni_instances import items_of, load_tasks
from makelm.data.instructions.sft_rows import Row, load_rows
from makelm.data.labelled.examples import load_examples


def read_examples(folder: Path, family: str, split: str) -> list[list[str]]:
    """For each example, its texts. Instructions that all examples share are left out."""
    if family == "ni":
        return [[item["input"], *item["output"]] for _, item in items_of(load_tasks(folder))]
    if family == "sft":
        return list(map(_texts_of, load_rows(folder)))
    examples = load_examples(folder, split)
    columns = filter(None, (examples.first, examples.second))
    return [list(texts) for texts in zip(*columns, strict=True)]


def _texts_of(row: Row) -> list[str]:
    turns = (turn for turn in row.messages or () if turn["role"] != "system")
    return [row.prompt or "", row.answer, *(turn.get("content") or "" for turn in turns)]
