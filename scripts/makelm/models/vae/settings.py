"""The `model` settings of a VAE."""

from typing import Annotated, Any, Literal, Self

from pydantic import PositiveInt, model_validator

from makelm.config.architecture import Architecture
from makelm.config.settings import InvalidSetting, Keying

HALVES = ("encoder", "decoder")
Injection = Literal["both", "memory", "embedding"]


class VaeArchitecture(Architecture):
    checkpoint: Annotated[str | None, Keying.NEVER] = None
    """A VAE to train further, with its shape and tokenizers: an entry or a folder."""
    type: Literal["bert"] = "bert"
    """A half without a checkpoint is a BERT or a GPT-2, of the shape that is given here."""
    encoder: Annotated[str | None, Keying.NEVER] = None
    """A BERT to start the encoder from, with its tokenizer: `hf://...`, a folder or an entry."""
    decoder: Annotated[str | None, Keying.NEVER] = None
    """A GPT-2 to start the decoder from, with its tokenizer: `hf://...`, a folder or an entry."""
    latent_size: PositiveInt = 32
    """The dimensions of the latent vector."""
    injection: Injection = "both"
    """The decoder gets the latent as a `memory` that each layer attends to, added to each
    `embedding`, or `both`."""
    config: dict[str, Any] | None = None
    """Further fields of the encoder's `transformers` config, by their own names."""
    decoder_config: dict[str, Any] | None = None
    """The same for the decoder."""

    @property
    def from_scratch(self) -> bool:
        return not (self.checkpoint or (self.encoder and self.decoder))

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        for name in (*HALVES, "latent_size", "injection") if self.checkpoint else ():
            if getattr(self, name) != type(self).model_fields[name].get_default():
                raise InvalidSetting(name, "a checkpoint has its own. Remove one of the two")
        return self
