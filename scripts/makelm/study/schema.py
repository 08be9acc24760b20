"""The top level of a study file, and the keys that every entry shares."""

import re
from collections import Counter
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator

from makelm.study.datasets import Dataset
from makelm.study.pins import Pins
from makelm.study.reporting import Report
from makelm.study.settings import OneOrMore, Settings
from makelm.study.tracking import Tracking


def _file_safe(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+-]{0,79}", name):
        raise ValueError(f"'{name}' becomes a file name: use letters, digits, '_', '-' and '.'")
    return name


def _distinct(values: list[Any]) -> list[Any]:
    if not values:
        raise ValueError("the list is empty. Give at least one value")
    for value, count in Counter(values).items():
        if count > 1:
            raise ValueError(f"{value} is listed twice. Keep one")
    return values


Name = Annotated[str, AfterValidator(_file_safe)]
Distinct = AfterValidator(_distinct)
Seed = Annotated[int, Field(ge=0, lt=2**32, strict=True)]


class FanOut(Settings):
    enabled: bool = True
    """When false the entry doesn't run, and what depends on it uses its stored result."""
    matrix: dict[str, Any] = Field(default_factory=dict)
    """Arms to compare: a setting with a list of values, or a name with named bundles."""
    grid: dict[str, Any] = Field(default_factory=dict)
    """Hyperparameters to select among, written like `matrix`."""
    seeds: Annotated[OneOrMore[Seed], Distinct] = Field(default=[0])
    """Replicates. Arms with the same seed share initialisation and data order."""


class Study(Settings):
    datasets: dict[str, Dataset] = Field(default_factory=dict)
    """Corpora and labelled data, by name."""
    pretrain: dict[Name, dict[str, Any]] = Field(default_factory=dict)
    """Models to pretrain, by name. `objective` decides an entry's other keys."""
    finetune: dict[Name, dict[str, Any]] = Field(default_factory=dict)
    """Models to tune and score, by name. `benchmark` decides an entry's other keys."""
    evaluate: dict[Name, dict[str, Any]] = Field(default_factory=dict)
    """Models to score as they are, by name. `benchmark` decides an entry's other keys."""
    report: Report = Field(default_factory=Report)
    """What the tables and the report show."""
    tracking: Tracking = Field(default_factory=Tracking)
    """Where training sends its curves. By default nowhere."""
    pins: Pins = Field(default_factory=Pins)
    """The revisions and checksums that inputs must have. `results/study.yaml` has them all."""

    @field_validator("*", mode="before")
    @classmethod
    def _empty_section(cls, value: Any) -> Any:
        return {} if value is None else value
