"""Prompts and answers as the token ids of one model, be it a causal LM or an encoder-decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from makelm.errors import UserError

Ids = list[int]


@dataclass(frozen=True)
class Example:
    """The id -1 stands for the first virtual token, -2 for the second, and so on."""

    source: NDArray[np.int32]
    """What the encoder reads. Empty for a causal LM."""
    tokens: NDArray[np.int32]
    """What the decoder reads and predicts."""
    scored: NDArray[np.bool_]
    """Which of `tokens` belong to an answer."""
    is_cut: bool = False

    def __len__(self) -> int:
        return len(self.source) + len(self.tokens) - 1


@dataclass(frozen=True)
class Codec:
    tokenizer: Any
    decoder_start_id: int | None
    """None for a causal LM."""
    virtual_tokens: int = 0

    @property
    def has_encoder(self) -> bool:
        return self.decoder_start_id is not None

    @cached_property
    def end_id(self) -> int:
        for name in ("eos", "sep"):
            if (found := getattr(self.tokenizer, f"{name}_token_id")) is not None:
                return int(found)
        hint = "Set eos_token in its tokenizer_config.json."
        raise UserError(f"the tokenizer has no end token, so answers could not end. {hint}")

    @cached_property
    def start(self) -> Ids:
        """The token that a causal LM's tokenizer puts before every text, if any."""
        first = self.tokenizer.encode("a")[:1]
        return list(first) if first == [self.tokenizer.bos_token_id] else []

    @cached_property
    def marker_ids(self) -> frozenset[int]:
        """The added tokens. Gemma's tokenizer counts line breaks among them, which are text."""
        added = self.tokenizer.added_tokens_decoder
        return frozenset(number for number, token in added.items() if token.content.strip())

    def plain_ids(self, text: str) -> Ids:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def prompt_ids(self, text: str) -> Ids:
        if self.has_encoder:
            return list(self.tokenizer.encode(text))
        # A closing space belongs to the answer's first token.
        return (self.start + self.plain_ids(text.rstrip(" "))) or [self.end_id]

    def answer_ids(self, prompt: str, answer: str) -> Ids:
        """With the end token. A causal LM's are those that the answer has after its prompt."""
        if self.has_encoder:
            ids = list(self.tokenizer(text_target=answer)["input_ids"])
            return ids if ids[-1:] == [self.end_id] else [*ids, self.end_id]
        bare = prompt.rstrip(" ")
        before, whole = self.plain_ids(bare), self.plain_ids(prompt + answer)
        if whole[: len(before)] == before:
            return [*whole[len(before) :], self.end_id]
        return [*self.plain_ids(prompt[len(bare) :] + answer), self.end_id]

    def answer_text(self, prompt: Ids, answer: Ids) -> str:
        """Decoded after its prompt, since some tokenizers drop the space that starts a text."""
        last = [] if self.has_encoder else prompt[-1:]
        before, whole, alone = (
            str(self.tokenizer.decode(ids, skip_special_tokens=True))
            for ids in (last, last + answer, answer)
        )
        return whole[len(before) :] if whole.startswith(before) else alone

    def keep_start(self, ids: Ids, limit: int, *, with_end: bool) -> Ids:
        if len(ids) > limit and with_end and ids[-1] == self.end_id:
            return [*ids[: limit - 1], self.end_id]
        return ids[:limit]

    def keep_end(self, ids: Ids, limit: int) -> Ids:
        """The last tokens of a prompt, which hold the question, after its start token."""
        start = self.start if ids[:1] == self.start and limit > 1 else []
        return ids if len(ids) <= limit else start + ids[len(start) - limit :]

    def with_virtual(self, prompt: Sequence[int]) -> Ids:
        return [*range(-1, -1 - self.virtual_tokens, -1), *prompt]

    def pair(self, prompt: Ids, answer: Ids, *, is_cut: bool) -> Example:
        if self.decoder_start_id is None:
            scored = [False] * len(prompt) + [True] * len(answer)
            return self.sequence(prompt + answer, scored, is_cut=is_cut)
        return Example(
            np.array(self.with_virtual(prompt), np.int32),
            np.array([self.decoder_start_id, *answer], np.int32),
            np.arange(len(answer) + 1) > 0,
            is_cut,
        )

    def sequence(self, tokens: Ids, scored: list[bool], *, is_cut: bool) -> Example:
        """For a causal LM."""
        return Example(
            np.zeros(0, np.int32),
            np.array(self.with_virtual(tokens), np.int32),
            np.array([False] * self.virtual_tokens + scored, np.bool_),
            is_cut,
        )
