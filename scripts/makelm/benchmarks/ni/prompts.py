"""Tk-Instruct's prompts, byte for byte. Every space here matters."""

from dataclasses import dataclass
from typing import Any

from makelm.benchmarks.ni.instances import Item, Task
from makelm.benchmarks.ni.settings import Encoding
from makelm.data.instructions.codec import Codec, Ids
from makelm.data.instructions.subsets import draw
from makelm.data.instructions.tk_instruct import closed, definition_text, query_text

_MIX = (
    Encoding(),
    Encoding(add_task_definition=False, num_pos_examples=2),
    Encoding(num_pos_examples=2),
    Encoding(num_pos_examples=2, num_neg_examples=2),
    Encoding(num_pos_examples=2, add_explanation=True),
)


@dataclass(frozen=True)
class Prompt:
    text: str
    is_cut: bool
    """Whether it lost its end, and with it the cue and perhaps the instance's input."""


def drawn_encoding(encoding: Encoding, *names: object) -> Encoding:
    """With `tk_instruct`, the member of the mix that `names` draw."""
    return _MIX[draw("encoding", *names) % len(_MIX)] if encoding.tk_instruct else encoding


def make_prompt(task: Task, given: str, encoding: Encoding, tokenizer: Any, limit: int) -> Prompt:
    """`limit` counts the tokens of `tokenizer`, its special ones included."""
    definition = definition_text(task.definition) if encoding.add_task_definition else ""
    query = query_text(given)
    shown: list[str] = []
    # The original measures without the task's name, and with a space between examples of a kind.
    measured = definition
    wanted = {"Positive": encoding.num_pos_examples, "Negative": encoding.num_neg_examples}
    for kind, count in wanted.items():
        kept: list[str] = []
        for number, example in enumerate(task.examples(kind)[:count], 1):
            text = _example_text(kind, number, example, encoding.add_explanation)
            if len(tokenizer.encode(measured + " ".join(kept) + text + query)) > limit:
                break
            kept.append(text)
        measured += " ".join(kept)
        shown += kept
    name = f"{task.name}. " if encoding.add_task_name else ""
    prompt = name + definition + "".join(shown) + query
    ids = tokenizer.encode(prompt)
    if len(ids) <= limit:
        return Prompt(prompt, is_cut=False)
    return Prompt(tokenizer.decode(ids[:limit], skip_special_tokens=True), is_cut=True)


def prompt_ids(codec: Codec, item: Item, encoding: Encoding, limit: int) -> tuple[Prompt, Ids]:
    task, instance = item
    prompt = make_prompt(task, instance["input"], encoding, codec.tokenizer, limit)
    return prompt, codec.keep_start(
        codec.prompt_ids(prompt.text), limit, with_end=codec.has_encoder
    )


def _example_text(kind: str, number: int, example: dict[str, str], explained: bool) -> str:
    text = f" {kind} Example {number} -\nInput: {closed(example['input'])}\n"
    text += f" Output: {closed(example['output'])}\n"
    if explained and "explanation" in example:
        text += f" Explanation: {closed(example['explanation'])}\n"
    return text + "\n"
