"""`objective: mlm`: masked-LM pretraining."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from makelm.study.architecture import Architecture
from makelm.study.builder import Builder
from makelm.study.families import Family
from makelm.study.fan_out import Entry
from makelm.study.model_types import check_model_type
from makelm.study.pretraining import Pretraining, add_pretraining, plan_pretraining
from makelm.study.runs import Model
from makelm.study.settings import InvalidSetting
from makelm.study.steps import Kind, Step
from makelm.study.sweep import Trial
from makelm.study.training import Fraction, Optimizer, Share

MLM = Kind("mlm", "pretrain", 1, "makelm.training.mlm:pretrain", "pretrain_model", distributed=True)


class MlmArchitecture(Architecture):
    layer_norm: Literal["post", "pre"] = "post"
    """For BERT: the usual `post`, or `pre` as in ExtremeBERT (saved as `megatron-bert`)."""

    @model_validator(mode="after")
    def _is_masked_lm(self) -> Self:
        check_model_type(self.type, "MASKED_LM")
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


class Mlm(Pretraining):
    objective: Literal["mlm"]
    """Predict masked tokens, as BERT does."""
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


def _add_trial(builder: Builder, trial: Trial) -> Step:
    return add_pretraining(
        builder, trial, MLM, tokenizer_check="makelm.study.checks:has_mask_token"
    )


def _plan(builder: Builder, entry: Entry) -> list[Model]:
    note = "Loss: mean cross-entropy, in nats, at fixed masked positions of held-out documents."
    return plan_pretraining(builder, entry, Mlm, _add_trial, family="mlm", notes=[note])


FAMILIES = [Family("pretrain", Mlm, _plan)]
