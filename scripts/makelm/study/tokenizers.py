"""Settings for a tokenizer that is trained on the corpus."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, WrapValidator

from makelm.study.settings import Settings


class TrainedTokenizer(Settings):
    train: Literal["wordpiece", "bpe"]
    """WordPiece as in BERT, or byte-level BPE as in GPT-2."""
    vocab_size: int = Field(30522, ge=64)
    """The most tokens to learn, special ones included."""
    lowercase: bool | None = None
    """Lower-case the text. By default WordPiece does and BPE doesn't."""
    sample_megabytes: PositiveInt = 256
    """Learn from at most this much text, taken evenly from the whole corpus."""


def _name_or_settings(value: Any, validate: Any) -> Any:
    # Deciding here keeps the union's other branch out of error messages.
    return TrainedTokenizer.model_validate(value) if isinstance(value, dict) else validate(value)


TokenizerChoice = Annotated[str | TrainedTokenizer, WrapValidator(_name_or_settings)]
