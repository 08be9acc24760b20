"""A user's rows as token ids, with the loss on the answers only."""

from datetime import datetime
from typing import Any, Self
from unittest import mock

from jinja2 import TemplateError

from makelm.data.instructions.codec import Codec, Example, Ids
from makelm.data.instructions.sft_rows import Row
from makelm.errors import UserError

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
_LONGEST_USUAL = 2048


class _FixedClock(datetime):
    """Some templates write today's date into the prompt. Llama's fall back on this one."""

    @classmethod
    def now(cls, tz: Any = None) -> Self:
        return cls(2024, 7, 26, tzinfo=tz)


def length_limit(max_length: int | None, positions: int | None, codec: Codec) -> int:
    room = positions - codec.virtual_tokens if positions else _LONGEST_USUAL
    return max_length or min(room, _LONGEST_USUAL)


def question_ids(codec: Codec, row: Row) -> Ids:
    """All that comes before the row's answer."""
    if row.messages is None:
        return codec.prompt_ids(row.prompt or "")
    text = _render(codec, row, len(row.messages) - 1, cue=True)
    # A chat template writes a causal LM's special tokens itself.
    return codec.prompt_ids(text) if codec.has_encoder else codec.plain_ids(text)


def turn_end_ids(codec: Codec) -> Ids:
    """The marker with which a causal LM's chat template closes an answer, if there is one."""
    if codec.has_encoder or not codec.tokenizer.chat_template:
        return []
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    try:
        text = _render(codec, Row("", "b", messages=turns), len(turns), cue=False)
    except UserError:
        return []
    last = codec.plain_ids(text.rstrip())[-1:]
    return [token for token in last if token in codec.tokenizer.added_tokens_decoder]


def encode_row(codec: Codec, row: Row, limit: int) -> Example | None:
    """None for a row of which no answer is left within `limit` tokens."""
    if row.messages and not codec.has_encoder:
        return _conversation(codec, row, limit)
    whole, answer = question_ids(codec, row), codec.answer_ids(row.prompt or "", row.answer)
    room = limit if codec.has_encoder else limit - len(answer)
    # An answer that was cut would teach the model not to finish.
    if len(answer) > limit or room <= len(codec.start):
        return None
    prompt = codec.keep_end(whole, room)
    return codec.pair(prompt, answer, is_cut=len(prompt) < len(whole))


def _conversation(codec: Codec, row: Row, limit: int) -> Example | None:
    """Every assistant turn is scored, unless the template shows it otherwise once it is past."""
    assert row.messages
    text = _render(codec, row, len(row.messages), cue=False)
    spans = []
    for place, message in enumerate(row.messages):
        if message["role"] == "assistant" and place:
            before = _render(codec, row, place, cue=True)
            through = _render(codec, row, place + 1, cue=False).rstrip()
            if through.startswith(before) and text.startswith(through):
                spans.append((len(before), len(through)))
    if not spans:
        raise UserError(
            f"{row.place}: the model's chat template doesn't continue its own cue with the answer, "
            "so the answer's tokens can't be told. Write the rows as 'prompt' and 'completion'."
        )
    encoded = codec.tokenizer(
        text[: spans[-1][1]], add_special_tokens=False, return_offsets_mapping=True
    )
    scored = [
        any(first < stop and (first >= start or end > start) for start, stop in spans)
        for first, end in encoded["offset_mapping"][:limit]
    ]
    if not any(scored[1:]):
        return None
    ids = encoded["input_ids"]
    return codec.sequence(ids[:limit], scored, is_cut=len(ids) > limit)


@mock.patch("transformers.utils.chat_template_utils.datetime", _FixedClock)
def _render(codec: Codec, row: Row, count: int, *, cue: bool) -> str:
    assert row.messages
    tokenizer: Any = codec.tokenizer
    try:
        text = tokenizer.apply_chat_template(
            row.messages[:count], tools=row.tools, tokenize=False, add_generation_prompt=cue,
            chat_template=None if tokenizer.chat_template else PLAIN_CHAT_TEMPLATE,
        )  # fmt: skip
    except (TemplateError, TypeError, ValueError) as error:
        message = f"the model's chat template refuses it ({error}). Mend the row."
        raise UserError(f"{row.place}: {message}") from None
    return str(text)
