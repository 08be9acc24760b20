"""`objective: mlm`: masked-LM pretraining."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from makelm.config.architecture import Architecture
from makelm.config.presets import with_preset
from makelm.config.settings import InvalidSetting, Keying
from makelm.config.training import Fraction, Optimizer, Share
from makelm.cost.nodes import Node
from makelm.cost.work import Work, WorkCounter
from makelm.planning.architectures import check_head_width, check_model_type
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config, Entry
from makelm.planning.flops import encoder_flops
from makelm.planning.mixtures import VALIDATION, Mixture, validation_input
from makelm.planning.pretraining import add_hashed_split, add_pretraining, plan_pretraining
from makelm.planning.runs import Model
from makelm.planning.specs import (
    ObjectiveSpec,
    Section,
)
from makelm.planning.steps import Input, Step, StepType
from makelm.planning.sweep import Trial

MLM = StepType(
    "mlm", "pretrain", 1, "makelm.objectives.mlm.steps:pretrain", "pretrain_model",
    distributed=True, work=f"{__name__}:count_work", produces="masked LM",
    parallelism=(), shares_trunk=True,
)  # fmt: skip
_MODERN = {"type": "modernbert", "config": {}}


class MlmArchitecture(Architecture):
    layer_norm: Literal["post", "pre"] = "post"
    """For BERT: the usual `post`, or `pre` as in ExtremeBERT (saved as `megatron-bert`)."""

    @model_validator(mode="after")
    def _is_masked_lm(self) -> Self:
        check_model_type(self.type, "masked LM")
        check_head_width(self)
        if self.layer_norm == "pre" and self.type != "bert":
            raise InvalidSetting("layer_norm", f"only 'bert' has this choice, not '{self.type}'")
        return self

    @classmethod
    def fixed_by_checkpoint(cls) -> tuple[str, ...]:
        return (*super().fixed_by_checkpoint(), "layer_norm")


class MlmOptimizer(Optimizer):
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    """Decay rates of the two moments, for `adamw` and `lamb`. The default is ExtremeBERT's."""
    eps: PositiveFloat = 1e-6
    """Added to the denominator, for `adamw` and `lamb`."""


class Mlm(Mixture):
    objective: Literal["mlm"]
    """Predict masked tokens, as BERT does."""
    preset: Annotated[Literal["modern"] | None, Keying.NEVER] = None
    """A current baseline over the defaults: ModernBERT with Muon and a cooldown. Its one dial
    is `model.layers`, with a width of 64 for each."""
    model: MlmArchitecture
    """A size, or a group of settings."""
    optimizer: MlmOptimizer = Field(default_factory=MlmOptimizer)
    """A name, or a group of settings."""
    learning_rate: PositiveFloat = 1e-3
    """The peak rate."""
    mask_probability: Share = 0.15
    """The share of a row to predict. Held-out loss always uses 0.15, so that arms compare."""
    max_predictions: PositiveInt | None = None
    """A cap on the positions to predict in one row."""

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, value: Any) -> Any:
        return with_preset(value, _MODERN)


def _add_corpus(
    builder: Builder, config: Config[Mlm], index: int, tokenizer: Input
) -> dict[str, Input]:
    shards = add_hashed_split(builder, config, index, tokenizer)
    return shards | validation_input(builder, config, tokenizer)


def _add_trial(builder: Builder, trial: Trial) -> Step:
    check = "makelm.planning.model_checks:has_mask_token"
    return add_pretraining(builder, trial, MLM, tokenizer_check=check, add_corpus=_add_corpus)


def _plan(builder: Builder, entry: Entry) -> list[Model]:
    note = "Loss: mean cross-entropy, in nats, at fixed masked positions of held-out documents."
    return plan_pretraining(builder, entry, Mlm, _add_trial, notes=[note], scored_on=[VALIDATION])


def count_work(counter: WorkCounter, node: Node) -> Work:
    shape, masked = counter.models.of(node).shapes[0], node.settings["mask_probability"]
    return counter.training(
        node, counter.pace_of_rows, lambda row: [encoder_flops(shape, row, masked)]
    )


SPEC = ObjectiveSpec(
    sections={"pretrain": Section(Mlm, _plan)}, step_types=(MLM,), takes_own_loss=True
)
