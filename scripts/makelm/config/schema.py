"""The top level of a study file, its `report` and `pins`, and the keys that entries share."""

import re
from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from makelm.config.amounts import Amount
from makelm.config.datasets import Dataset
from makelm.config.settings import OneOrMore, Settings
from makelm.config.tracking import Tracking
from makelm.spelling import spelled


class Size(Settings):
    parameters: Amount
    """Of the model, embeddings included."""
    tokens: Amount
    """That it would be trained on."""


class Scaling(Settings):
    shorthand = "entry"

    entry: str
    """A pretraining entry with several sizes or budgets, or an entry that scores its models."""
    metric: str | None = None
    """One for which lower is better. By default the table's first such."""
    arms: OneOrMore[str] | None = None
    """The axes whose levels get a law each. By default all that hardly change size or tokens."""
    predict: OneOrMore[Size] = Field(default_factory=list)
    """Runs whose score to predict."""
    flops: OneOrMore[Amount] = Field(default_factory=list)
    """Budgets to split between parameters and tokens. By default the largest run's."""


Spread = Literal["interval", "sd"]


class Report(Settings):
    title: str | None = None
    """A heading for the results."""
    baseline: dict[str, Any] = Field(default_factory=dict)
    """The arm that the others are compared with, as `{axis: value}`. An axis is one of a `matrix`,
    `model` or `entry`. The comparison is made within each level of the axes left out."""
    plots: bool = True
    """Whether to draw plots, in `report.html` and as PDF. Tables are written either way."""
    spread: Spread = "interval"
    """What follows the ± in tables of scores: half the 95% interval, or the standard deviation
    over seeds. Differences and plots keep their intervals."""
    scaling: OneOrMore[Scaling] = Field(default_factory=list)
    """Entries to fit scaling laws to: a name, or a group of settings."""

    @field_validator("baseline", mode="before")
    @classmethod
    def _names_its_axis(cls, value: Any) -> Any:
        if value is not None and not isinstance(value, dict):
            raise ValueError("name the axis too, as in {optimizer: adamw} or {model: bert}")
        return value or {}


class Pins(Settings):
    makelm: str | None = None
    """The release that made the results. Another one warns."""
    python: str | None = None
    """The Python whose documentation was the `python-docs` corpus. Another one is refused."""
    base: OneOrMore[str] = Field(default_factory=list)
    """Where relative paths start, in place of this file's folder: the first that exists."""
    revisions: dict[str, str] = Field(default_factory=dict)
    """The commit of each hub source, or an NGC model's version, named as in `makelm.lock`."""
    files: dict[str, str] = Field(default_factory=dict)
    """The checksum of each local file."""
    folders: dict[str, OneOrMore[str]] = Field(default_factory=dict)
    """For a folder of very many files, one checksum for each set of them that is read."""

    @field_validator("revisions")
    @classmethod
    def _cannot_move(cls, revisions: dict[str, str]) -> dict[str, str]:
        for source, revision in revisions.items():
            pattern = r"\w[\w.+-]*" if source.startswith("ngc:") else "[0-9a-f]{40}"
            if not re.fullmatch(pattern, revision):
                raise ValueError(f"'{revision}' pins nothing. Copy {source} from makelm.lock")
        return revisions


def _file_safe(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,79}", name):
        raise ValueError(f"'{name}' becomes a file name: use letters, digits, '_', '-' and '.'")
    return name


def _distinct(values: list[Any]) -> list[Any]:
    if not values:
        raise ValueError("the list is empty. Give at least one value")
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"{spelled(value)} is listed twice. Keep one")
    return values


Name = Annotated[str, AfterValidator(_file_safe)]
Distinct = AfterValidator(_distinct)
Seed = Annotated[int, Field(ge=0, lt=2**32, strict=True)]


class Pruning(Settings):
    factor: Annotated[int, Field(ge=2, le=100)] = 3
    """At each rung one in so many configurations goes on, for so many times as long."""
    rungs: PositiveInt | None = None
    """The most rungs. By default as many as there are powers of `factor` in the grid's size."""


class FanOut(Settings):
    enabled: bool = True
    """When false the entry doesn't run, and what depends on it uses its stored result."""
    matrix: dict[str, Any] = Field(default_factory=dict)
    """Arms to compare: a setting with a list of values, or a name with named bundles."""
    grid: dict[str, Any] = Field(default_factory=dict)
    """Hyperparameters to select among, written like `matrix`."""
    seeds: Annotated[OneOrMore[Seed], Distinct] = Field(default=[0])
    """Replicates. Arms with the same seed share initialisation and data order."""
    pair_seeds: bool | None = None
    """For continued pretraining: each model goes on with its own seed, not with each of `seeds`.
    By default only where `checkpoint` names an arm, as in `gpt/optimizer=lamb`."""
    prune: Pruning | None = None
    """Drop the grid's worse configurations early, by successive halving: `true`, `false` or a
    group of settings."""
    hyperparameters_from: str | None = None
    """Take the configuration that another entry's grid selects: its name, or one of its arms as
    `small/model.layers=2`."""

    @field_validator("prune", mode="before")
    @classmethod
    def _read_switch(cls, value: Any) -> Any:
        if not isinstance(value, bool | str):
            return value
        try:
            return {} if TypeAdapter(bool).validate_python(value) else None
        except ValidationError:
            raise ValueError("write true, false, or a group such as {factor: 2}") from None


class Study(Settings):
    datasets: dict[str, Dataset] = Field(default_factory=dict)
    """Corpora and labelled data, by name."""
    pretrain: dict[Name, dict[str, Any]] = Field(default_factory=dict)
    """Models to pretrain, by name. `objective` decides an entry's other keys."""
    finetune: dict[Name, dict[str, Any]] = Field(default_factory=dict)
    """Models to tune and score, by name. `benchmark` decides an entry's other keys."""
    evaluate: dict[Name, dict[str, Any]] = Field(default_factory=dict)
    """Models to score as they are, by name. `benchmark` decides an entry's other keys."""
    trust_remote_code: OneOrMore[str] = Field(default_factory=list)
    """Models from the hub or a folder whose own code may run, as the study names them."""
    report: Report = Field(default_factory=Report)
    """What the tables and the report show."""
    tracking: Tracking = Field(default_factory=Tracking)
    """Where training sends its curves. By default nowhere."""
    pins: Pins = Field(default_factory=Pins)
    """The revisions and checksums that inputs must have. `results/study.yaml` has them all."""

    @field_validator("*", mode="before")
    @classmethod
    def _empty_section(cls, value: Any, info: ValidationInfo) -> Any:
        return ([] if info.field_name == "trust_remote_code" else {}) if value is None else value
