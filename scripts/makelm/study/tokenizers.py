"""Settings for a tokenizer that is trained on the corpus."""

from typing import Literal, Self

from pydantic import Field, PositiveInt, model_validator

from makelm.study.settings import InvalidSetting, Settings

_MIN_BPE_SIZE = 260


class TrainedTokenizer(Settings):
    train: Literal["wordpiece", "bpe"]
    """WordPiece as in BERT, or byte-level BPE as in GPT-2."""
    vocab_size: int = Field(30522, ge=64)
    """The most tokens to learn, special ones included."""
    lowercase: bool | None = None
    """Lower-case the text. By default WordPiece does and BPE doesn't."""
    sample_megabytes: PositiveInt = 256
    """Learn from at most this much text, taken evenly from the whole corpus."""

    @model_validator(mode="after")
    def _has_room_for_bytes(self) -> Self:
        if self.train == "bpe" and self.vocab_size < _MIN_BPE_SIZE:
            message = f"BPE starts from 256 bytes and 4 special tokens. Use {_MIN_BPE_SIZE} or more"
            raise InvalidSetting("vocab_size", message)
        return self
