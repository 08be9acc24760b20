"""What a benchmark says of each number that it reports."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

Aggregate = Literal[
    "mean", "ratio", "exp_ratio", "proportional",
    "accuracy", "f1", "macro_f1", "matthews_correlation", "pearson", "spearmanr",
    "micro_f1", "label_macro_f1", "subset_accuracy",
]  # fmt: skip


@dataclass(frozen=True)
class Metric:
    name: str
    _: KW_ONLY
    higher_is_better: bool | None
    """None for a number that only describes, such as a KL term."""
    title: str = ""
    """For tables. By default the name, with spaces for underscores."""
    aggregate: Aggregate | None = "mean"
    """How the per-example `columns` give the score, which lets comparisons resample examples.

    `mean` takes one column. `ratio` divides the sum of one by the sum of a second, and `exp_ratio`
    is e to that power. `proportional` is some fixed multiple of one column's sum. The others take
    the true labels and the predictions. With None, intervals are over seeds alone.
    """
    columns: tuple[str, ...] = ()
    """By default the one of the metric's own name."""
    scale: float = 1
    """Multiplies the aggregate: 100 turns a share into a percentage."""
    digits: int = 2
    group: str | None = None
    """A column whose examples are resampled together, since they are not independent."""
    weight: str | None = None
    """A column that weights the examples, in the runs that have it."""
    chance: str | None = None
    """A column with the probability that a guess gets the example right. A score that carries what
    `aggregates.chance_level` makes of it is held against guessing in the tables."""

    @property
    def label(self) -> str:
        return self.title or self.name.replace("_", " ")

    @property
    def inputs(self) -> tuple[str, ...]:
        return tuple(self.columns) or (self.name,)


def of_predictions(name: Aggregate, title: str) -> Metric:
    return Metric(
        name, higher_is_better=True, title=title, aggregate=name, columns=("label", "prediction"),
        scale=100,
    )  # fmt: skip


LOSS = Metric(
    "loss", higher_is_better=False, aggregate="ratio", columns=("loss", "targets"), digits=4
)
PERPLEXITY = Metric(
    "perplexity", higher_is_better=False, aggregate="exp_ratio", columns=("loss", "targets")
)
# Each document's bytes aren't kept. Both arms have the same ones, so counting all documents as
# equally long changes nothing for equal arms, and widens other intervals.
BITS_PER_BYTE = Metric(
    "bits_per_byte", higher_is_better=False, aggregate="proportional", columns=("loss",), digits=4
)
CLASSIFICATION = (
    of_predictions("accuracy", "acc"),
    of_predictions("f1", "F1"),
    of_predictions("macro_f1", "macro F1"),
    of_predictions("matthews_correlation", "MCC"),
)
MULTI_LABEL = (
    of_predictions("micro_f1", "micro F1"),
    of_predictions("label_macro_f1", "macro F1"),
    of_predictions("subset_accuracy", "subset acc"),
)
"""For these an example's label and prediction are lists, with a truth value for each class."""
REGRESSION = (of_predictions("pearson", "Pearson"), of_predictions("spearmanr", "Spearman"))
TEXT_OVERLAP = (
    Metric("exact_match", higher_is_better=True),
    Metric("rouge1", higher_is_better=True, title="ROUGE-1"),
    Metric("rougeL", higher_is_better=True, title="ROUGE-L"),
)
