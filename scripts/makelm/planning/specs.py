"""What a benchmark or an objective declares. The rest of the package knows it only by this."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from makelm.config.settings import Settings
from makelm.metrics.metric import LOSS, Metric
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Entry
from makelm.planning.idle_settings import Idle
from makelm.planning.runs import Model, Table
from makelm.planning.steps import StepType
from makelm.registry import Spec


@dataclass(frozen=True)
class Section:
    """What an entry under `pretrain`, `finetune` or `evaluate` takes, and how it is planned."""

    settings: type[Settings]
    plan: Callable[[Builder, Entry], list[Model]]
    """Adds the entry's steps, runs and table to the builder, and returns the models it makes."""
    idle: tuple[Idle, ...] = ()
    """Its settings that only some entries have a use for."""


@dataclass(frozen=True)
class Average:
    """A column with the mean within each official task, then over the tasks."""

    title: str
    note: str
    partial_note: str = ""
    """Added where a row lacks some of the tasks. Without it no set of tasks is the whole one, and
    the user's own count too."""
    centred: tuple[str, ...] = ()
    """With these, a task gives the first of them that it has, rescaled so that chance is 0."""


@dataclass(frozen=True)
class Published:
    """Others' scores, shown beside a column whose every score is on one whole official track."""

    source: str
    split: str
    metric: str
    by_track: Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class Excerpts:
    """Texts that runs leave beside their scores, for the report to show."""

    heading: str
    caption: str
    read: Callable[[Path, str], tuple[str, list[list[str]]]]
    """From a run's folder and a split: a remark for the title, and the passages."""
    of_every_run: bool = False
    """Or only of each row's first."""


@dataclass(frozen=True)
class ExampleTexts:
    """Where the examples are that a run is scored on, for searching corpora and for the API."""

    role: str
    """The input of the run's step that holds them."""
    function: str | None = None
    """Takes that input's folder and a split, and returns each example's texts. Without it the
    input is token shards, and each document of their corpus is an example."""
    describe: str | None = None
    """Adds ids, texts and label names to a run's per-example rows. It takes those as a data frame,
    the split, the run's folder and that input's folder."""
    by_task: bool = False
    """Whether each run has its own task and splits, or the entry's last column names the one."""


@dataclass(frozen=True, kw_only=True, eq=False)
class EntrySpec(Spec):
    sections: Mapping[str, Section] = field(default_factory=dict)
    step_types: tuple[StepType, ...] = ()
    """Its own. Snakemake's rules are made from them."""
    metrics: tuple[Metric, ...] = ()
    tasks: Mapping[str, str] = field(default_factory=dict)
    """The titles of its official tasks. If it has some, all others are the user's own."""
    tasks_note: str = ""
    """For a table with one of those."""
    count_tasks: Callable[[Entry], int] = lambda _: 1
    """Low where in doubt, and without expanding the entry."""
    average: Average | None = None
    published: Published | None = None
    excerpts: Excerpts | None = None
    example_texts: ExampleTexts | None = None
    reads_corpus: bool = False
    """Whether its `dataset` is cut into documents, rather than read as examples."""
    rows: Literal["model", "corpus"] = "model"
    """What a table's rows are. Only models are compared with a baseline."""

    def metric(self, name: str) -> Metric:
        """One that a study adds from the `evaluate` library declares no direction or formula."""
        own = (metric for metric in self.metrics if metric.name == name)
        return next(own, None) or Metric(name, higher_is_better=None, aggregate=None)

    def task_title(self, task: str) -> str:
        return self.tasks.get(task, task)


@dataclass(frozen=True, kw_only=True, eq=False)
class BenchmarkSpec(EntrySpec):
    package = "makelm.benchmarks"


@dataclass(frozen=True, kw_only=True, eq=False)
class ObjectiveSpec(EntrySpec):
    package = "makelm.objectives"

    metrics: tuple[Metric, ...] = (LOSS,)
    reads_corpus: bool = True
    takes_own_loss: bool = False
    """Whether its batches have `input_ids`, and its module gives their `targets`."""
    fit_term: str | None = None
    """A logged term that must have risen too before a higher held-out loss counts as a setback."""


SELECTORS = {"pretrain": "objective", "finetune": "benchmark", "evaluate": "benchmark"}
"""The key by which an entry of each section names its spec."""


def spec_class(section: str) -> type[EntrySpec]:
    return ObjectiveSpec if section == "pretrain" else BenchmarkSpec


def sections_of(section: str) -> dict[str, Section]:
    """By the names of the built-ins that have it."""
    specs = spec_class(section).all_built_in()
    return {name: one.sections[section] for name, one in specs.items() if section in one.sections}


def spec_of(entry: Entry) -> EntrySpec:
    """An empty one for an entry that names no built-in."""
    name = entry.raw.get(SELECTORS[entry.section])
    return spec_class(entry.section).built_in(name) or EntrySpec()


def spec_of_table(table: Table) -> EntrySpec:
    """A plug-in's code is not run for this: its table has what it declared."""
    if declared := table.extras.get("metrics"):
        return EntrySpec(metrics=tuple(Metric(**metric) for metric in declared))
    return spec_class(table.section).built_in(table.family) or EntrySpec()


@functools.cache
def built_in_specs() -> Iterable[EntrySpec]:
    return (*ObjectiveSpec.all_built_in().values(), *BenchmarkSpec.all_built_in().values())
