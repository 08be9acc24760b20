"""Finds the files of an `sft` entry, adds the steps that read them, and counts their work."""

import re
from functools import cache, partial
from pathlib import Path
from typing import Any

from makelm.cost.nodes import Node
from makelm.cost.texts import BYTES_PER_TOKEN
from makelm.cost.work import Prompts, Work, WorkCounter, count_answering, count_tuning_on
from makelm.errors import UserError
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config
from makelm.planning.sources import (
    by_suffix,
    dataset_place,
    existing_path,
    find_dataset,
    local_input,
)
from makelm.planning.steps import Local, StepType, Stored

PREPARE = StepType(
    "sft_rows", "preprocess", 1, "makelm.data.instructions.rows:prepare_rows", "prepare_task",
    light=True, batched=True,
)  # fmt: skip
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv")
_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing"},
}
_ANSWER_SHARE = 0.3
_ROW_MARKUP_TOKENS = 20


def find_source(builder: Builder, config: Config[Any], split: str) -> Local | None:
    """The files of `split`: those that its own key names, or else the dataset's."""
    if written := getattr(config.settings, split):
        return local_input(builder, written, config.place(split), _data_files, by_suffix)
    name = config.settings.dataset
    if name is None:
        return None
    path = find_dataset(builder, config, ("dataset",), name).path
    if path is None:
        raise config.error("dataset", f"'{name}' is not on this machine. Give its files a 'path'.")
    place = dataset_place(builder, name)
    if existing_path(builder, path, place).is_file() and split != "train":
        return None
    source = local_input(builder, path, place, _lister(split), by_suffix)
    return source if source.files else None


def rows_input(builder: Builder, config: Config[Any], split: str) -> Stored:
    settings, source = config.settings, find_source(builder, config, split)
    is_divided = split != "test" and not find_source(builder, config, "validation")
    source = source or (find_source(builder, config, "train") if is_divided else None)
    if source is None:
        hint = f"Name their file under '{split}', or a 'dataset' that has a {split}.jsonl."
        raise config.error("dataset", f"there are no {split} rows. {hint}")
    cap = settings.max_train_examples if split == "train" else settings.max_eval_examples
    dataset = settings.dataset and find_dataset(builder, config, ("dataset",), settings.dataset)
    chosen = {
        "template": settings.prompt_template,
        "encoding": dataset and dataset.encoding,
        "holdout": {"fraction": settings.holdout_fraction, "split": split} if is_divided else None,
        "cap": cap,
        "seed": settings.subset_seed * bool(cap or is_divided),
    }
    name = f"{split} rows of {Path(source.root).name}"
    return builder.add(PREPARE, name, chosen, {"rows": source}).output()


def _data_files(root: Path) -> list[Path]:
    if root.is_file():
        return [root]
    files = [
        path
        for path in sorted(root.rglob("*"))
        if path.suffix.lower() in _SUFFIXES
        and path.is_file()
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)
    ]
    if not files:
        raise UserError(f"{root} holds no file of rows. Use one of {', '.join(_SUFFIXES)}.")
    return files


@cache
def _lister(split: str) -> Any:
    """One function for each split, since planning remembers listings by it."""
    return partial(_split_files, split)


def _split_files(split: str, root: Path) -> list[Path]:
    return [path for path in _data_files(root) if path == root or _split_of(path, root) == split]


def _split_of(path: Path, root: Path) -> str | None:
    """By the outermost name on its path that has a split's word in it."""
    for part in path.relative_to(root).parts:
        words = set(re.findall(r"[a-z]+", part.lower()))
        if len(splits := [split for split, known in _WORDS.items() if words & known]) > 1:
            hint = "Rename it, or name each split's file under its own key."
            raise UserError(f"{path} could hold {' or '.join(splits)} rows. {hint}")
        if splits:
            return splits[0]
    return None


def count_tuning(counter: WorkCounter, node: Node) -> Work:
    return count_tuning_on(counter, node, lambda: _prompts(counter, node, "train"))


def count_answers(counter: WorkCounter, node: Node) -> Work:
    role = "test" if "test" in node.inputs else "rows"
    return count_answering(counter, node, _prompts(counter, node, role))


def _prompts(counter: WorkCounter, node: Node, role: str) -> Prompts:
    rows, settings = counter.nodes[node.inputs[role]], node.settings
    counter.texts.assume_bytes_per_token()
    if rows.manifest:
        count = rows.result["rows"]
        length = rows.output_bytes / BYTES_PER_TOKEN / count - _ROW_MARKUP_TOKENS
    else:
        text, holdout = counter.texts.unread(rows, "rows"), rows.settings["holdout"]
        count, length = text.count, text.length
        if holdout:
            count *= abs((holdout["split"] == "train") - holdout["fraction"])
        count = min(count, rows.settings["cap"] or count)
    length = max(2, min(length, settings["max_length"] or length))
    return Prompts(count, (1 - _ANSWER_SHARE) * length, _ANSWER_SHARE * length)
