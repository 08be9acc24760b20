"""How tables spell tasks, metrics, seeds and numbers."""

from collections.abc import Sequence

from makelm.study.glue_tasks import TASKS

_METRICS = {
    "accuracy": "acc",
    "exact_match": "exact match",
    "f1": "F1",
    "kl": "KL",
    "macro_f1": "macro F1",
    "matthews_correlation": "MCC",
    "mutual_information": "MI",
    "negative_elbo": "negative ELBO",
    "pearson": "Pearson",
    "rouge1": "ROUGE-1",
    "rougeL": "ROUGE-L",
    "spearmanr": "Spearman",
}
_SMALL_METRICS = ("loss", "bits_per_byte")
_LARGEST_PLAIN = 1e6


def task_title(task: str) -> str:
    return TASKS[task].title if task in TASKS else task


def metric_title(metric: str) -> str:
    return _METRICS.get(metric, metric.replace("_", " "))


def seed_title(name: str) -> str:
    kind = "pretraining seed" if "pretrain" in name else "fine-tuning seed"
    return f"starting model's {kind}" if name.startswith("start_") else kind


def format_number(value: float, metric: str, *, signed: bool = False, nonzero: bool = False) -> str:
    """With `nonzero`, a value that would round to zero keeps one significant digit."""
    sign, digits = "+" if signed and value else "", 4 if metric in _SMALL_METRICS else 2
    if abs(value) >= _LARGEST_PLAIN:
        return f"{value:{sign}.2e}"
    if nonzero and value and not round(value, digits):
        return f"{value:{sign}.0e}"
    return f"{value:{sign}z.{digits}f}"


def format_p(value: float | None) -> str:
    if value is None:
        return "n/a"
    # Three decimals would show 0.0496 as 0.050, on the other side of the usual line.
    return "<0.001" if value < 0.001 else f"{value:.{4 if 0.0495 <= value < 0.0505 else 3}f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(items: Sequence[str], limit: int = 8) -> str:
    more = f"; and {len(items) - limit} more" if len(items) > limit else ""
    return "; ".join(items[:limit]) + more
