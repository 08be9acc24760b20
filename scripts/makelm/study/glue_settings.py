"""Settings of `benchmark: glue`, for tuning and for scoring as is."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from makelm.study.methods import LoraMethod
from makelm.study.schema import Distinct, Name, Seed
from makelm.study.settings import InvalidSetting, OneOrMore, Settings
from makelm.study.training import Fraction, Precision, Share, Training


class CustomTask(Settings):
    kind: Literal["classification", "regression"] = "classification"
    """Whether labels are classes or numbers."""
    train: str | None = None
    """The training file: TSV, CSV, JSON, JSONL or Parquet. Only `finetune` needs it."""
    validation: str
    """The file to score on."""
    text_columns: Annotated[OneOrMore[str], Field(min_length=1, max_length=2)] | None = None
    """The column with the text, or the two of a pair. Inferred where that is unambiguous."""
    label_column: str | None = None
    """The column with the label. Inferred where that is unambiguous."""
    labels: Annotated[list[str], Distinct] | None = None
    """The classes, in the order of their ids. By default those in the training file."""
    metrics: (
        OneOrMore[
            Literal["accuracy", "f1", "macro_f1", "matthews_correlation", "pearson", "spearmanr"]
        ]
        | None
    ) = None
    """The first one selects. By default accuracy and macro F1, or Pearson and Spearman."""

    @model_validator(mode="after")
    def _metrics_fit(self) -> Self:
        for metric in self.metrics or []:
            if (metric in ("pearson", "spearmanr")) != (self.kind == "regression"):
                raise InvalidSetting(
                    "metrics", f"'{metric}' doesn't go with {self.kind}. Remove it"
                )
        if "f1" in (self.metrics or []) and len(self.labels or []) != 2:
            raise InvalidSetting("metrics", "for 'f1' list two 'labels', the positive one last")
        return self

    @property
    def metric_names(self) -> tuple[str, ...]:
        usual = ("pearson", "spearmanr") if self.kind == "regression" else ("accuracy", "macro_f1")
        return tuple(self.metrics or usual)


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


class Tuning(LoraMethod, Scoring, Training):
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
    examples_per_label: PositiveInt | None = None
    """Few-shot: train on so many examples of each class."""
    train_fraction: Share | None = None
    """Train on this share of each class."""
    select_on: Literal["dev", "holdout"] = "dev"
    """Select hyperparameters on the dev set, which flatters it, or on a part held out of train."""
    holdout_fraction: Share = 0.1
    """The part of the training set that `select_on: holdout` sets aside."""

    @model_validator(mode="after")
    def _has_one_subset(self) -> Self:
        names = ("max_train_examples", "examples_per_label", "train_fraction")
        given = [name for name in names if getattr(self, name) is not None]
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
    """Start from one fixed cell of another task, with a new head: its `task` and settings."""
    submission: bool = True
    """With all nine tasks, predict the test sets and write the leaderboard's zip."""


class GlueEvaluate(Scoring, Subjects):
    label_names: list[str] | None = None
    """What the model's outputs mean, in order, if its config.json doesn't say."""
