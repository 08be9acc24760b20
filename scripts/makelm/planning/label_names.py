"""Which spellings of a label mean the same, so that labels are matched by name."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from makelm.errors import UserError

_SYNONYMS = {
    "positive": "pos",
    "negative": "neg",
    "entailment": "entails entailed entail",
    "contradiction": "contradicts contradictory contradict",
    "equivalent": "paraphrase paraphrases duplicate duplicates duplicated",
    "acceptable": "grammatical",
}
_MEANINGS = {
    prefix + word: negation + meaning
    for meaning, words in _SYNONYMS.items()
    for word in (meaning, *words.split())
    for negation, prefixes in (("", ("", "is")), ("not", ("not", "non", "no", "un", "in")))
    for prefix in prefixes
}


def plain_name(name: str) -> str:
    """`name` without case, spaces or punctuation: SST-2 and sst_2 are both sst2."""
    return re.sub(r"[\W_]+", "", name.casefold())


def find_label(labels: Sequence[str], name: str) -> int | None:
    """The position of the one label that `name` spells or is a synonym of."""
    for simplify in (str, str.casefold, _meaning):
        found = [index for index, label in enumerate(labels) if simplify(label) == simplify(name)]
        if len(found) == 1:
            return found[0]
    return None


def _meaning(name: str) -> str:
    # Punctuation counts in names that we don't know: 1 and -1, or C and C++, are two labels.
    return _MEANINGS.get(plain_name(name)) or re.sub(r"(?<=\w)[ _-](?=\w)", " ", name.casefold())


def are_placeholders(names: Sequence[str]) -> bool:
    """Whether `names` only count the outputs, as LABEL_0, LABEL_1 or 0, 1 do."""
    return all(name.lower() in (f"label_{i}", str(i)) for i, name in enumerate(names))


def lone_negative(names: Sequence[str]) -> str | None:
    """Among whole numbers, the only one below zero."""
    others = [name for name in names if not name.isdecimal()]
    return others[0] if len(others) == 1 and re.fullmatch(r"-\d+", others[0]) else None


def marks_unlabelled_rows(names: Sequence[str]) -> bool:
    """Whether one negative number stands beside three or more class ids, as -1 does in SNLI."""
    ids, count = set(names) - {lone_negative(names)}, len(names) - 1
    return count >= 3 and any(ids == set(map(str, range(i, i + count))) for i in (0, 1))


def spells_collection(name: str) -> bool:
    """Whether `name` is a list or an object, as JSON or Python writes it into a cell."""
    for parse in (json.loads, ast.literal_eval) if name.startswith(("[", "{")) else ():
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return isinstance(parse(name), list | dict | set)
    return False


def output_labels(config: dict[str, Any], label_names: list[str] | None) -> list[str]:
    """The names of a tuned model's outputs, in order."""
    named = config.get("id2label") or {}
    own = [str(named[index]) for index in sorted(named, key=int)]
    own = own or [f"LABEL_{index}" for index in range(config.get("num_labels", 2))]
    if label_names and len(label_names) != len(own):
        raise UserError(f"the model has {len(own)} outputs. List as many 'label_names'.")
    return label_names or own


def match_labels(task_labels: Sequence[str], model_labels: Sequence[str]) -> list[int] | None:
    """For each output of a tuned model, the task's label id. None if the outputs have no names."""
    reordered = sorted(task_labels) == sorted(model_labels) and not are_placeholders(task_labels)
    if are_placeholders(model_labels) and not reordered:
        return None
    found = [find_label(task_labels, name) for name in model_labels]
    if sorted(map(_meaning, task_labels)) == ["entailment", "notentailment"]:
        rest = find_label(task_labels, "not_entailment")
        found = [
            rest if _meaning(name) in ("neutral", "contradiction") else index
            for name, index in zip(model_labels, found, strict=True)
        ]
    if set(found) != set(range(len(task_labels))):
        raise UserError(
            f"the model's labels ({', '.join(model_labels)}) don't fit the task's "
            f"({', '.join(task_labels)}). Use a model tuned for this task, fine-tune this one, "
            "or correct id2label in its config.json."
        )
    return [index for index in found if index is not None]
