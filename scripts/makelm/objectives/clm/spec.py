"""`objective: clm`: causal-LM pretraining."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from makelm.config.architecture import Architecture
from makelm.config.presets import with_preset
from makelm.config.settings import InvalidSetting, Keying
from makelm.cost.nodes import Node
from makelm.cost.work import Work, WorkCounter
from makelm.planning.architectures import check_head_width, check_model_type
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config, Entry
from makelm.planning.flops import decoder_flops
from makelm.planning.mixtures import VALIDATION, Mixture, validation_input
from makelm.planning.pretraining import add_pretraining, plan_pretraining
from makelm.planning.runs import Model
from makelm.planning.specs import (
    ObjectiveSpec,
    Section,
)
from makelm.planning.steps import Input, Step, StepType
from makelm.planning.sweep import Trial
from makelm.planning.token_ids import add_token_ids

CLM = StepType(
    "clm", "pretrain", 1, "makelm.objectives.clm.steps:pretrain", "pretrain_model",
    distributed=True, work=f"{__name__}:count_work", produces="causal LM",
    parallelism=("tensor", "pipeline"), shares_trunk=True,
)  # fmt: skip
_MODERN = {"type": "qwen3", "config": {"head_dim": None}}


class ClmArchitecture(Architecture):
    type: str = "gpt2"
    """`gpt2`, `llama`, any other causal model type of `transformers`, or `my_file.py:Class`."""
    kv_heads: PositiveInt | None = None
    """Key and value heads, for grouped-query attention. By default as many as `heads`."""
    vocab_multiple: PositiveInt = 128
    """The vocabulary is padded to a multiple of this, as Megatron pads it."""

    @model_validator(mode="after")
    def _is_causal_lm(self) -> Self:
        check_model_type(self.type, "causal LM")
        if self.kv_heads and self.type == "gpt2":
            raise InvalidSetting("kv_heads", "'gpt2' has none. Remove it, or use 'type: llama'")
        if self.kv_heads and self.heads and self.heads % self.kv_heads:
            raise InvalidSetting("kv_heads", f"use a number that divides the {self.heads} heads")
        check_head_width(self)
        return self

    @classmethod
    def fixed_by_checkpoint(cls) -> tuple[str, ...]:
        return (*super().fixed_by_checkpoint(), "kv_heads", "vocab_multiple")


class Clm(Mixture):
    objective: Literal["clm"]
    """Predict the next token, as GPT does."""
    preset: Annotated[Literal["modern"] | None, Keying.NEVER] = None
    """A current baseline over the defaults: Qwen3 with Muon and a cooldown. Its one dial
    is `model.layers`, with a width of 64 for each."""
    model: ClmArchitecture
    """A size, or a group of settings."""
    learning_rate: PositiveFloat = 6e-4
    """The peak rate."""
    split: list[NonNegativeFloat] | None = None
    """Megatron's weights for training, validation and test, such as `[949, 50, 1]`: each corpus
    is cut in file order, in place of `holdout_fraction`."""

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
        return self

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, value: Any) -> Any:
        return with_preset(value, _MODERN)


def _add_corpus(
    builder: Builder, config: Config[Clm], index: int, tokenizer: Input
) -> dict[str, Input]:
    settings = config.settings
    return add_token_ids(
        builder, config, ("corpus", index), settings.corpus[index], tokenizer, f"corpus.{index}",
        holdout_fraction=0.0 if settings.split else settings.holdout_fraction,
    ) | validation_input(builder, config, tokenizer)  # fmt: skip


def _add_trial(builder: Builder, trial: Trial) -> Step:
    return add_pretraining(builder, trial, CLM, add_corpus=_add_corpus)


def _plan(builder: Builder, entry: Entry) -> list[Model]:
    note = "Loss: mean cross-entropy of the next token, in nats, on held-out text."
    return plan_pretraining(
        builder, entry, Clm, _add_trial, notes=[note], scored_on=["split", VALIDATION]
    )


def count_work(counter: WorkCounter, node: Node) -> Work:
    shape = counter.models.of(node).shapes[0]
    return counter.training(node, counter.pace_of_rows, lambda row: [decoder_flops(shape, row)])


SPEC = ObjectiveSpec(
    sections={"pretrain": Section(Clm, _plan)}, step_types=(CLM,), takes_own_loss=True
)
