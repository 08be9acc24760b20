"""A task's questions as the texts that a model is asked about, and the file that holds them."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from makelm.benchmarks.likelihood.settings import Prompt
from makelm.files import read_json, write_json

FILE = "examples.json"


@dataclass(frozen=True)
class Example:
    id: Any
    member: str
    """Its BLiMP paradigm or MMLU subject."""
    opening: str
    """The description, and the shots."""
    text: str
    choices: list[str]
    """Only the answer, in a task without choices."""
    answer: int
    query: str
    """What a corpus is searched for."""

    def requests(self, prompt: Prompt) -> list[tuple[str, str]]:
        """For each choice, the context and the continuation whose likelihood decides."""
        gap = prompt.target_delimiter
        if not prompt.doc_to_choice and _is_set_apart(self.text, self.choices[0]):
            gap = ""
        pairs = (self._in_order(choice, prompt) for choice in self.choices)
        return [(self.opening + first, gap + second) for first, second in pairs]

    def as_shot(self, prompt: Prompt) -> str:
        solved = self._in_order(self.choices[self.answer], prompt)
        return prompt.target_delimiter.join(solved) + prompt.fewshot_delimiter

    def _in_order(self, choice: str, prompt: Prompt) -> tuple[str, str]:
        return (choice, self.text) if prompt.choice_is_context else (self.text, choice)


def _is_set_apart(text: str, answer: str) -> bool:
    """As LAMBADA's answers are, by their own space."""
    return not text or text[-1].isspace() or answer[:1].isspace()


def save_examples(folder: Path, examples: list[Example]) -> None:
    write_json(folder / FILE, [vars(one) for one in examples])


def load_examples(folder: Path) -> list[Example]:
    return [Example(**fields) for fields in read_json(folder / FILE)]


def texts_of(folder: Path, _split: str) -> list[list[str]]:
    return [[one.query] for one in load_examples(folder)]


def describe(rows: Any, _split: str, _run: Path, task: Path) -> Any:
    rows = rows.assign(probabilities=[_softmax(each) for each in rows["loglikelihoods"]])
    if not (task / FILE).exists():  # `makelm gc` may have freed it.
        return rows
    examples = load_examples(task)
    names = ("id", "text", "choices")
    return rows.assign(**{name: [getattr(one, name) for one in examples] for name in names})


def _softmax(loglikelihoods: list[float]) -> list[float]:
    """Among the choices. An answer that has no rivals keeps its own probability."""
    if len(loglikelihoods) == 1:
        return [math.exp(loglikelihoods[0])]
    odds = [math.exp(one - max(loglikelihoods)) for one in loglikelihoods]
    return [one / sum(odds) for one in odds]
