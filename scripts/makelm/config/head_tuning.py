"""Settings of the benchmarks that put a new head on a model: classes, tags or answer spans."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from makelm.config.schema import Distinct, Seed
from makelm.config.settings import InvalidSetting, OneOrMore, Settings
from makelm.config.training import Fraction, LoraMethod, Precision, Share, Training

TRAINING_SUBSETS = ("max_train_examples", "examples_per_label", "train_fraction")


class Scoring(Settings):
    """What decides a model's predictions on a task."""

    max_length: Annotated[int, Field(ge=8)] = 128
    """Tokens in one example. A longer one loses the end of its longer text."""
    max_eval_examples: PositiveInt | None = None
    """Score only so many dev examples, the same ones for every model."""
    subset_seed: Seed = 0
    """Picks the examples of every cap and few-shot subset."""
    precision: Precision = "auto"
    """`auto` is fp32 on a CPU, and on a GPU bf16 or else fp16."""


class HeadTuning(LoraMethod, Scoring, Training):
    """What decides one trial."""

    default_epochs = 3.0

    learning_rate: PositiveFloat = 5e-5
    """The peak rate."""
    weight_decay: NonNegativeFloat = 0.1
    """Applied to matrices, never to biases or norms."""
    dropout: Fraction | None = None
    """Sets every dropout rate. By default the model's own."""
    freeze_encoder: bool = False
    """Train only the weights that are new: the head, and the pooler if the model had none."""
    max_train_examples: PositiveInt | None = None
    """Train on only so many examples."""
    train_fraction: Share | None = None
    """Train on this share of the examples: of each class, where an example has one."""
    select_on: Literal["dev", "holdout"] = "dev"
    """Select hyperparameters on the dev set, which flatters it, or on a part held out of train."""
    holdout_fraction: Share = 0.1
    """The part of the training set that `select_on: holdout` sets aside."""

    @model_validator(mode="after")
    def _has_one_subset(self) -> Self:
        given = [name for name in TRAINING_SUBSETS if getattr(self, name, None) is not None]
        if len(given) > 1:
            raise InvalidSetting(given[1], f"give '{given[0]}' or '{given[1]}', not both")
        if self.freeze_encoder and self.method == "lora":
            raise InvalidSetting("freeze_encoder", "LoRA freezes the model anyway. Remove this")
        return self

    def keyed(self) -> dict[str, Any]:
        keyed = super().keyed()
        if self.select_on == "dev":
            del keyed["holdout_fraction"]
        return keyed


class WindowScoring(Scoring):
    """For benchmarks that read all of a long text, in overlapping windows."""

    max_length: Annotated[int, Field(ge=16)] = 128
    """Tokens in one window. A longer text goes through in several."""
    stride: NonNegativeInt | None = None
    """Tokens that a window shares with the one before. By default a third of `max_length`."""

    @model_validator(mode="after")
    def _windows_advance(self) -> Self:
        if self.overlap > self.max_length // 2:
            most = f"Use at most {self.max_length // 2}"
            raise InvalidSetting("stride", f"windows can share half of 'max_length'. {most}")
        return self

    @property
    def overlap(self) -> int:
        return self.max_length // 3 if self.stride is None else self.stride

    def keyed(self) -> dict[str, Any]:
        return super().keyed() | {"stride": self.overlap}


class ScoredFiles(Settings):
    """What an entry runs on. These enter keys as inputs."""

    models: Annotated[OneOrMore[str], Distinct]
    """Entries, `hf://namespace/name`, or folders."""
    validation: str
    """The file to score on, and by default to select by."""
    test: str | None = None
    """A second file to score on. Nothing is selected by it."""
    encoding: str | None = None
    """The encoding of the files, such as `cp1250`. By default UTF-8, or what a BOM says."""


class TunedFiles(ScoredFiles):
    train: str
    """The file to tune on."""
