"""Renders conversations with a model's chat template, and finds how that closes an answer."""

from datetime import datetime
from typing import Any, Self

from jinja2 import TemplateError

from makelm.data.instructions.codec import Codec, Ids
from makelm.data.instructions.rows import InstructionRow
from makelm.errors import UserError
from makelm.overrides import overridden

PLAIN_CHAT_TEMPLATE = (
    "{% if tools %}{{ 'Tools: ' + tools | tojson + '\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize + ': ' + message.content }}"
    "{% if message.tool_calls %}{{ message.tool_calls | tojson }}{% endif %}"
    "{% if message.role == 'assistant' %}{{ eos_token or sep_token }}{% endif %}{{ '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
"""For models that have none of their own."""
_ANSWER = "AnAnswerStandsHere"

Messages = list[dict[str, Any]]


class _FixedClock(datetime):
    """Some templates write today's date into the prompt. Llama's fall back on this one."""

    @classmethod
    def now(cls, tz: Any = None) -> Self:
        return cls(2024, 7, 26, tzinfo=tz)


def render(codec: Codec, row: InstructionRow, messages: Messages, *, cue: bool) -> str:
    """With `cue`, the text ends where the model is to answer."""
    from transformers.utils import chat_template_utils

    tokenizer: Any = codec.tokenizer
    try:
        with overridden(chat_template_utils, "datetime", _FixedClock):
            text = tokenizer.apply_chat_template(
                messages, tools=row.tools, tokenize=False, add_generation_prompt=cue,
                chat_template=None if tokenizer.chat_template else PLAIN_CHAT_TEMPLATE,
            )  # fmt: skip
    except (TemplateError, TypeError, ValueError) as error:
        message = f"the model's chat template refuses it ({error}). Fix the row."
        raise UserError(f"{row.place}: {message}") from None
    return str(text)


def around_answer(codec: Codec, row: InstructionRow, messages: Messages) -> tuple[str, str] | None:
    """What stands before and after an answer to `messages`, in a finished conversation."""
    answered = [*messages, {"role": "assistant", "content": _ANSWER}]
    head, found, tail = render(codec, row, answered, cue=False).rpartition(_ANSWER)
    return (head, tail.rstrip()) if found else None


def closing_text(codec: Codec) -> str | None:
    """What the template puts after the last answer. None if it refuses so short a talk."""
    try:
        around = around_answer(codec, InstructionRow("", ""), [{"role": "user", "content": "a"}])
    except UserError:
        return None
    return around and around[1]


def markers_in(codec: Codec, text: str) -> Ids:
    """The tokens of `text` that no ordinary text has, and on which a model can thus stop."""
    return [token for token in codec.plain_ids(text) if token in codec.marker_ids]


def turn_end_ids(codec: Codec) -> Ids:
    """The markers with which a causal LM's chat template closes an answer.

    Phi-3's has two: one for the turn, and after the last turn one for the conversation.
    """
    if codec.has_encoder or not codec.tokenizer.chat_template:
        return []
    markers = markers_in(codec, closing_text(codec) or "")
    return list(dict.fromkeys([*markers[:1], *markers[-1:]]))


def question_ids(codec: Codec, row: InstructionRow) -> Ids:
    """All that comes before the row's answer."""
    if row.messages is None:
        return codec.prompt_ids(row.prompt or "")
    text = render(codec, row, row.messages[:-1], cue=True)
    # A chat template writes a causal LM's special tokens itself.
    return codec.prompt_ids(text) if codec.has_encoder else codec.plain_ids(text)
