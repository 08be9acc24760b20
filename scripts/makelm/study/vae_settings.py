"""Settings of `objective: vae` and `benchmark: vae`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from makelm.study.architecture import Architecture
from makelm.study.bpe_files import AnyTokenizer
from makelm.study.pretraining import Pretraining
from makelm.study.schema import Distinct
from makelm.study.settings import InvalidSetting, Keying, OneOrMore, Settings
from makelm.study.training import Precision, Share

HALVES = ("encoder", "decoder")
Injection = Literal["both", "memory", "embedding"]
Ratio = Annotated[float, Field(ge=0, le=1)]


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


class Kl(Settings):
    beta: NonNegativeFloat = 1.0
    """The weight that the KL term reaches in each cycle. 0 trains a noisy autoencoder."""
    cycles: PositiveInt = 10
    """How often in the run the weight starts again from zero."""
    ratio_zero: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The share of a cycle with weight zero. With both ratios at 0 the weight is constant."""
    ratio_increase: Ratio = 0.25
    """The share of a cycle over which the weight then rises to `beta`."""
    free_bits: NonNegativeFloat = 0.0
    """A dimension whose KL for a sentence is at most so many nats costs nothing."""

    @model_validator(mode="after")
    def _fits_a_cycle(self) -> Self:
        if round(self.ratio_zero + self.ratio_increase, 9) > 1:
            room = f"{1 - self.ratio_zero:g}"
            message = f"'ratio_zero' leaves {room} of the cycle to reach beta. Use {room} or less"
            raise InvalidSetting("ratio_increase", message)
        return self


class Vae(Pretraining):
    objective: Literal["vae"]
    """Encode each sentence into a Gaussian latent and decode it again, as Optimus does."""
    model: VaeArchitecture
    """A size, or a group of settings."""
    tokenizer: Annotated[AnyTokenizer | None, Keying.NEVER] = None
    """For the halves without a checkpoint: a hub name, a folder, or `{train: ...}`."""
    decoder_tokenizer: Annotated[AnyTokenizer | None, Keying.NEVER] = None
    """Another tokenizer for the decoder, where both halves are built from scratch."""
    sequence_length: Annotated[int, Field(ge=4)] = 128
    """A sentence of more tokens in either tokenizer, its two markers included, is dropped."""
    learning_rate: PositiveFloat = 5e-5
    """The peak rate. The default is Optimus's, for pretrained halves."""
    kl: Kl = Field(default_factory=Kl)
    """The weight of the KL term over the run, and free bits."""
    length_weighting: bool = False
    """Divide each sentence's reconstruction loss by its length, markers included."""

    @model_validator(mode="after")
    def _has_no_idle_tokenizer(self) -> Self:
        model = self.model
        if self.decoder_tokenizer and (model.checkpoint or model.encoder or model.decoder):
            cure = "Name the one of a new half as 'tokenizer'"
            raise InvalidSetting("decoder_tokenizer", f"a checkpoint brings its own. {cure}")
        return self


class VaeScoring(Settings):
    """What decides a VAE's scores on a corpus."""

    max_examples: PositiveInt | None = None
    """Score only so many sentences, spread evenly, the same ones for every model."""
    holdout_fraction: Share | None = None
    """Score only the sentences that pretraining with this `holdout_fraction` keeps out."""
    importance_samples: PositiveInt = 100
    """Draws from each sentence's posterior."""
    batch_size: Annotated[PositiveInt, Keying.NEVER] = 16
    """Sentences at a time, each with up to ten draws. It changes scores only by rounding."""
    precision: Precision = "auto"
    """`auto` is fp32 on a CPU, and on a GPU bf16 or else fp16."""


class VaeEvaluate(VaeScoring):
    benchmark: Literal["vae"]
    """Importance-weighted perplexity, and how much a VAE uses its latent."""
    dataset: str
    """The corpus to score. Each of its documents is one sentence."""
    models: Annotated[OneOrMore[str], Distinct]
    """Entries with `objective: vae`, or folders that they saved."""
