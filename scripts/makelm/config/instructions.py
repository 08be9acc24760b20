"""Settings that `benchmark: ni` and `benchmark: sft` share."""

import re
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat, PositiveInt, field_validator

from makelm.config.schema import Seed
from makelm.config.settings import OneOrMore, Settings
from makelm.config.training import AnyMethod, Fraction, Precision, Training

TEXT_METRICS = ("exact_match", "rouge1", "rougeL")


class EarlyStopping(Settings):
    patience: PositiveInt = 10
    """Stop after so many validation scores in a row without a gain."""
    min_delta: NonNegativeFloat = 0.001
    """The least fall in validation loss that counts as a gain."""


class InstructionTuning(AnyMethod, Training):
    dropout: Fraction | None = None
    """Sets every dropout rate of the model. By default its own."""
    pack_size: PositiveInt | None = None
    """Join the examples of each update into rows of at most so many tokens. They don't attend to
    each other, so the loss is that of unpacked training."""
    eval_interval: PositiveInt | None = None
    """Updates between validation scores. By default a quarter of the run, at most an epoch."""
    early_stopping: EarlyStopping | None = None
    """Keep the weights with the best validation loss, and stop once it no longer falls: `true`,
    `false` or a group of settings."""

    @field_validator("early_stopping", mode="before")
    @classmethod
    def _read_switch(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    def keyed(self) -> dict[str, Any]:
        keyed = super().keyed()
        if not self.early_stopping:
            keyed.pop("eval_interval", None)
        return keyed


class Decoding(Settings):
    max_new_tokens: PositiveInt | None = None
    """The most tokens in a generated answer. By default NI's `max_target_length`, or else 128."""
    stop: OneOrMore[Annotated[str, Field(min_length=1)]] | None = None
    """Cut each answer at the first of these texts, such as a line break for an untuned GPT."""
    precision: Precision = "auto"
    """`auto` is fp32 on a CPU, and on a GPU bf16 or else fp16."""


class Metric(Settings):
    shorthand = "name"

    name: str
    """A metric of the `evaluate` library: `bleu`, `namespace/name[@revision]`, or `my_metric.py`.
    Its code is run."""
    key: str | None = None
    """Which of its outputs to report. By default the one of its name, `score`, or the only one."""
    options: dict[str, Any] | None = None
    """Keyword arguments for its `compute`."""

    @property
    def stem(self) -> str:
        path = PurePath(self.name)
        return path.stem if path.suffix == ".py" else path.name.partition("@")[0]

    @property
    def column(self) -> str:
        return f"{self.stem}_{self.key}" if self.key else self.stem


class Scored(Settings):
    metrics: OneOrMore[Metric] = Field(default_factory=list)
    """Metrics beyond exact match, ROUGE-1 and ROUGE-L. Each keeps its own scale."""
    subset_seed: Seed = 0
    """Picks the examples of every cap."""

    @field_validator("metrics")
    @classmethod
    def _have_own_columns(cls, metrics: list[Metric]) -> list[Metric]:
        taken = [*TEXT_METRICS, "loss"]
        for metric in metrics:
            if metric.column in taken:
                raise ValueError(f"'{metric.column}' is reported already. Remove it, or set 'key'")
            taken.append(metric.column)
        return metrics


FIELD = re.compile(r"\{([^\W\d][\w -]*)\}")
"""A field's name in a prompt template. Other braces stand for themselves."""
DEFAULT_TEMPLATE = "{prompt} {completion}"
