"""`objective: clm`: causal-LM pretraining."""

import re
from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from makelm.study.architecture import Architecture
from makelm.study.builder import Builder
from makelm.study.families import Family
from makelm.study.fan_out import Cell, Entry
from makelm.study.flops import GATED_TYPES
from makelm.study.model_types import check_model_type
from makelm.study.pretraining import Pretraining, add_pretraining, plan_pretraining
from makelm.study.runs import Model
from makelm.study.settings import InvalidSetting, OneOrMore
from makelm.study.steps import Input, Kind, Step
from makelm.study.sweep import Trial
from makelm.study.token_ids import add_token_ids

CLM = Kind("clm", "pretrain", 1, "makelm.training.clm:pretrain", "pretrain_model", distributed=True)
TRAINED_LENGTH = "training_sequence_length"
"""The field of a saved config that says how many of its positions a model has learnt."""


class ClmArchitecture(Architecture):
    type: str = "gpt2"
    """`gpt2`, `llama`, or any other causal model type of `transformers`."""
    kv_heads: PositiveInt | None = None
    """Key and value heads, for grouped-query attention. By default as many as `heads`."""
    vocab_multiple: PositiveInt = 128
    """The vocabulary is padded to a multiple of this, as Megatron pads it."""

    @model_validator(mode="after")
    def _is_causal_lm(self) -> Self:
        check_model_type(self.type, "CAUSAL_LM")
        if self.kv_heads and self.type == "gpt2":
            raise InvalidSetting("kv_heads", "'gpt2' has none. Remove it, or use 'type: llama'")
        if self.kv_heads and self.heads and self.heads % self.kv_heads:
            raise InvalidSetting("kv_heads", f"use a number that divides the {self.heads} heads")
        if self.type in GATED_TYPES and (self.hidden_size or 0) // (self.heads or 1) % 2:
            message = "rotary positions need an even hidden_size / heads. Change one of the two"
            raise InvalidSetting("heads", message)
        return self

    @classmethod
    def fixed_by_checkpoint(cls) -> tuple[str, ...]:
        return (*super().fixed_by_checkpoint(), "kv_heads", "vocab_multiple")


class Clm(Pretraining):
    objective: Literal["clm"]
    """Predict the next token, as GPT does."""
    model: ClmArchitecture
    """A size, or a group of settings."""
    learning_rate: PositiveFloat = 6e-4
    """The peak rate."""
    split: list[NonNegativeFloat] | None = None
    """Megatron's weights for training, validation and test, such as `[949, 50, 1]`: each corpus
    is cut in file order, in place of `holdout_fraction`."""
    corpus_weights: OneOrMore[PositiveFloat] | None = None
    """Each corpus's share of the samples, in the order of `corpus`. By default its size."""

    @field_validator("split", mode="before")
    @classmethod
    def _read_megatron_spelling(cls, value: Any) -> Any:
        if isinstance(value, str):
            return re.split(r"\s*[,/]\s*", value.strip())
        if isinstance(value, int | float):
            raise ValueError("write the weights as a list, such as [949, 50, 1]")
        return value

    @field_validator("split")
    @classmethod
    def _has_three_parts(cls, weights: list[float] | None) -> list[float] | None:
        if weights is None:
            return None
        if len(weights) not in (2, 3) or not all(weights[:2]):
            raise ValueError(
                "give weights for training, validation and test, the first two above zero, "
                "such as [949, 50, 1]"
            )
        return [*weights, 0.0][:3]

    @model_validator(mode="after")
    def _divides_its_corpora(self) -> Self:
        if self.split and self.holdout_fraction != Clm.model_fields["holdout_fraction"].default:
            raise InvalidSetting("holdout_fraction", "give this or 'split', not both")
        if self.corpus_weights is not None and len(self.corpus_weights) != len(self.corpus):
            message = f"give one weight for each of {', '.join(self.corpus)}"
            raise InvalidSetting("corpus_weights", message)
        return self


def _add_corpus(
    builder: Builder, cell: Cell[Clm], index: int, tokenizer: Input
) -> dict[str, Input]:
    settings = cell.settings
    return add_token_ids(
        builder, cell, ("corpus", index), settings.corpus[index], tokenizer, f"corpus.{index}",
        holdout_fraction=0.0 if settings.split else settings.holdout_fraction,
    )  # fmt: skip


def _add_trial(builder: Builder, trial: Trial) -> Step:
    return add_pretraining(builder, trial, CLM, add_corpus=_add_corpus)


def _plan(builder: Builder, entry: Entry) -> list[Model]:
    note = "Loss: mean cross-entropy of the next token, in nats, on held-out text."
    return plan_pretraining(
        builder, entry, Clm, _add_trial, family="clm", notes=[note], scored_on=["split"]
    )


FAMILIES = [Family("pretrain", Clm, _plan)]
