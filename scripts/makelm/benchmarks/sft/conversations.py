"""A user's rows and conversations as token ids, with the loss on the answers only.

Most templates only ever append, and all answers then share one example. Others rewrite the past:
Qwen3's drops earlier reasoning, and Mistral's moves the system message to the last question. An
answer that the later text no longer shows as it was given gets an example of its own.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

from makelm.data.instructions.chat_templates import (
    Messages,
    around_answer,
    closing_text,
    markers_in,
    question_ids,
    render,
)
from makelm.data.instructions.codec import Codec, Example
from makelm.data.instructions.rows import InstructionRow
from makelm.errors import UserError

UNMATCHED = "are left out: the chat template doesn't continue its own cue with them"
ABRIDGED = "count only in part: the chat template drops some of their text"
BEYOND_LIMIT = "are cut or left out, since their conversation is longer than max_length"
_LONGEST_USUAL = 2048
_ONLY_LAST = "are left out: an encoder-decoder gets only the last answer of a conversation"


@dataclass(frozen=True)
class _Turn:
    prompt: str
    answer: str
    """Up to the marker that ends it."""
    afterword: str
    """What follows that marker only at the end of a conversation."""


@dataclass
class _Text:
    text: str
    spans: list[tuple[int, int]] = field(default_factory=list)


class Conversations:
    def __init__(self, codec: Codec, limit: int) -> None:
        self._codec, self._limit = codec, limit
        self._closing = closing_text(codec)
        self.omissions = Counter[str]()
        """How many answers have met each of the fates above."""

    def encode(self, row: InstructionRow) -> list[Example]:
        assert row.messages
        turns = [self._turn(row, row.messages[: place + 1]) for place in answer_places(row)]
        if not any(turns):
            raise UserError(
                f"{row.place}: the model's chat template doesn't continue its own cue with the "
                "answer, so the answer's tokens can't be told. Write the rows as 'prompt' and "
                "'completion'."
            )
        texts: list[_Text] = []
        for turn in filter(None, reversed(turns)):
            short = turn.prompt + turn.answer
            whole = short + turn.afterword
            if (host := next((one for one in texts if one.text.startswith(short)), None)) is None:
                texts.append(host := _Text(whole))
            host.spans.append(
                (len(turn.prompt), len(whole if host.text.startswith(whole) else short))
            )
        return [example for text in reversed(texts) if (example := self._example(text))]

    def _turn(self, row: InstructionRow, messages: Messages) -> _Turn | None:
        prompt = render(self._codec, row, messages[:-1], cue=True)
        through = render(self._codec, row, messages, cue=False).rstrip()
        if through.startswith(prompt):
            answer: str | None = through[len(prompt) :]
        else:
            answer = self._after_other_past(row, messages, prompt, through)
        if not answer:
            self.omissions[UNMATCHED] += 1
            return None
        if not _shows_all(answer, messages[-1]):
            self.omissions[ABRIDGED] += 1
        return _Turn(prompt, *self._closed(answer))

    def _after_other_past(
        self, row: InstructionRow, messages: Messages, prompt: str, through: str
    ) -> str | None:
        """The answer in `through`, which shows what came before it otherwise than `prompt`."""
        around = around_answer(self._codec, row, messages[:-1])
        if around is None:
            return None
        head = commonprefix([around[0], through]).rstrip()  # noqa: RUF071
        if prompt.startswith(head) and prompt[len(head) :].strip():
            return None  # The cue opens something that the answer doesn't go on with.
        answer = through[len(head) :]
        return answer.lstrip() if prompt[-1:].isspace() else answer

    def _closed(self, answer: str) -> tuple[str, str]:
        """The answer up to a token on which generation stops, and what is left."""
        codec, closing = self._codec, self._closing
        if closing is None:
            return answer, ""
        if markers := markers_in(codec, closing):
            marker = codec.tokenizer.convert_ids_to_tokens(markers[0])
            afterword = closing.partition(marker)[2] if answer.endswith(closing) else ""
            return answer.removesuffix(afterword), afterword
        return answer.removesuffix(closing) + codec.tokenizer.convert_ids_to_tokens(
            codec.end_id
        ), ""

    def _example(self, text: _Text) -> Example | None:
        limit = self._limit
        encoded = self._codec.tokenizer(
            text.text, add_special_tokens=False, return_offsets_mapping=True
        )
        ids, offsets = encoded["input_ids"], encoded["offset_mapping"]
        scored = [
            any(first < stop and (first >= start or end > start) for start, stop in text.spans)
            for first, end in offsets[:limit]
        ]
        if not any(scored[1:]):
            self.omissions[BEYOND_LIMIT] += len(text.spans)
            return None
        if len(ids) > limit:
            self.omissions[BEYOND_LIMIT] += sum(stop > offsets[limit][0] for _, stop in text.spans)
        return self._codec.sequence(ids[:limit], scored, is_cut=len(ids) > limit)


def _shows_all(answer: str, message: dict[str, Any]) -> bool:
    """Apart from spaces. A tool call is known by its function's name."""
    calls = json.dumps(message.get("tool_calls"), default=str)
    parts = [message["content"], *re.findall(r'"name": "([\w.-]+)"', calls)]
    return all("".join(part.split()) in "".join(answer.split()) for part in parts)


def answer_places(row: InstructionRow) -> list[int]:
    """Which messages answer another one."""
    roles = (message["role"] for message in row.messages or ())
    return [place for place, role in enumerate(roles) if role == "assistant" and place]


def length_limit(max_length: int | None, positions: int | None, codec: Codec) -> int:
    room = positions - codec.virtual_tokens if positions else _LONGEST_USUAL
    return max_length or min(room, _LONGEST_USUAL)


def encode_rows(
    codec: Codec, rows: Sequence[InstructionRow], limit: int
) -> tuple[list[list[Example]], Counter[str]]:
    """Each row's examples, and how many of the conversations' answers are not wholly in them, by
    what happened to them. A row has none if no answer is left within `limit` tokens."""
    if codec.has_encoder or not any(row.messages for row in rows):
        earlier = sum(len(answer_places(row)[:-1]) for row in rows)
        return [_pair(codec, row, limit) for row in rows], +Counter({_ONLY_LAST: earlier})
    conversations = Conversations(codec, limit)
    examples = [
        conversations.encode(row) if row.messages else _pair(codec, row, limit) for row in rows
    ]
    return examples, +conversations.omissions


def _pair(codec: Codec, row: InstructionRow, limit: int) -> list[Example]:
    whole, answer = question_ids(codec, row), codec.answer_ids(row.prompt or "", row.answer)
    room = limit if codec.has_encoder else limit - len(answer)
    # An answer that was cut would teach the model not to finish.
    if len(answer) > limit or room <= len(codec.start):
        return []
    prompt = codec.keep_end(whole, room)
    return [codec.pair(prompt, answer, is_cut=len(prompt) < len(whole))]
