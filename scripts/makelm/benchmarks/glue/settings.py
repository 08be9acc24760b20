"""Settings of `benchmark: glue`, for tuning and for scoring as is."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from makelm.config.head_tuning import HeadTuning, Scoring
from makelm.config.schema import Distinct, Name
from makelm.config.settings import InvalidSetting, OneOrMore, Settings

MetricName = Literal[
    "accuracy", "f1", "macro_f1", "matthews_correlation", "pearson", "spearmanr",
    "micro_f1", "label_macro_f1", "subset_accuracy",
]  # fmt: skip
_METRICS = {
    "classification": ("accuracy", "macro_f1", "f1", "matthews_correlation"),
    "regression": ("pearson", "spearmanr"),
    "multi_label": ("micro_f1", "label_macro_f1", "subset_accuracy"),
}
"""Those that go with each kind of task. The first two are the default."""


class CustomTask(Settings):
    kind: Literal["classification", "regression", "multi_label"] = "classification"
    """Whether an example has one class, a number, or any number of classes."""
    train: str | None = None
    """The training file: TSV, CSV, JSON, JSONL or Parquet. Only `finetune` needs it."""
    validation: str
    """The file to score on."""
    test: str | None = None
    """A second labelled file to score on. Nothing is selected by it."""
    text_columns: Annotated[OneOrMore[str], Field(min_length=1, max_length=2)] | None = None
    """The column with the text, or the two of a pair. Inferred where that is unambiguous."""
    label_column: str | None = None
    """The column with the label. Inferred where that is unambiguous."""
    encoding: str | None = None
    """The encoding of the files, such as `cp1250`. By default that of the entry's `dataset` if they
    lie in it, or else UTF-8, or what a BOM says."""
    labels: Annotated[list[str], Distinct] | None = None
    """The classes, in the order of their ids. By default those in the training file."""
    metrics: OneOrMore[MetricName] | None = None
    """The first one selects. By default accuracy and macro F1, Pearson and Spearman, or for
    `multi_label` micro and macro F1."""

    @model_validator(mode="after")
    def _metrics_fit(self) -> Self:
        for metric in self.metrics or []:
            if metric not in (fitting := _METRICS[self.kind]):
                hint = f"Choose from: {', '.join(fitting)}"
                raise InvalidSetting("metrics", f"'{metric}' doesn't go with {self.kind}. {hint}")
        if "f1" in (self.metrics or []) and len(self.labels or []) != 2:
            raise InvalidSetting("metrics", "for 'f1' list two 'labels', the positive one last")
        return self

    @property
    def metric_names(self) -> tuple[str, ...]:
        return tuple(self.metrics or _METRICS[self.kind][:2])


class Tuning(HeadTuning):
    """What decides one trial."""

    examples_per_label: PositiveInt | None = None
    """Few-shot: train on so many examples of each class."""


class Subjects(Settings):
    """What an entry runs on. These enter keys as inputs."""

    benchmark: Literal["glue"]
    """Classification or regression of one text or a pair."""
    dataset: str | None = None
    """The dataset with GLUE's files. Not needed for `custom_tasks` alone."""
    models: Annotated[OneOrMore[str], Distinct]
    """Entries (`NAME`, or `NAME/TASK` for one task's), `hf://namespace/name`, or folders."""
    tasks: Annotated[OneOrMore[str], Distinct] | None = None
    """By default the dataset's nine, and every custom task."""
    custom_tasks: dict[Name, CustomTask] = Field(default_factory=dict)
    """Your own labelled files as further tasks, by name."""


class GlueFinetune(Tuning, Subjects):
    per_task: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """For a task, settings and `grid` axes that replace the entry's."""
    start_from: dict[str, Any] | None = None
    """Start from one configuration of another task, with a new head: its `task` and settings."""
    submission: bool = True
    """With all nine tasks, predict the test sets and write the leaderboard's zip."""


class GlueEvaluate(Scoring, Subjects):
    label_names: list[str] | None = None
    """What the model's outputs mean, in order, if its config.json doesn't say."""
