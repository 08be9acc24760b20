"""An entry's training curves, from its runs' histories. Unfinished runs show as far as they got."""

from collections import defaultdict
from collections.abc import Iterator

from makelm.reporting.plots.charts import Line, LineChart, curve, in_batches
from makelm.reporting.runs import Outcome, Results
from makelm.reporting.tables import EntryTable, Row
from makelm.reporting.wording import task_title
from makelm.study.runs import describe

CURVES = {
    "loss": ("training loss", "loss"),
    "validation_loss": ("held-out loss", "loss"),
    "reconstruction": ("reconstruction", "nats a sentence"),
    "kl": ("KL", "nats a sentence"),
    "beta": ("weight of the KL term", "beta"),
    "learning_rate": ("learning rate", "learning rate"),
    "tokens_per_second": ("throughput", "tokens a second"),
}
"""By their names in a history: the title, and the unit."""
_MAX_POINTS = 300


def training_curves(built: EntryTable, results: Results) -> Iterator[LineChart]:
    """Pretraining shows every run. Fine-tuning, with its many short runs, shows the selected
    ones, and only their loss where it has several tasks: the rest is on each run's own page."""
    is_pretraining = built.table.section == "pretrain"
    x, x_label = ("tokens", "tokens") if is_pretraining else ("step", "step")
    tasks = {built.task_of(one.run): None for row in built.rows for one in row.outcomes}
    quantities = list(CURVES) if len(tasks) == 1 else ["loss"]
    lines: dict[tuple[str, str], dict[str, list[Line]]] = {
        (task, quantity): defaultdict(list) for task in tasks for quantity in quantities
    }
    for row in built.rows:
        for outcome in row.outcomes:
            if not (is_pretraining or outcome.selected or outcome.awaits_selection):
                continue
            history = results.history(outcome.run.step) if outcome.status != "stale" else []
            for quantity in quantities:
                if line := curve(history, x, quantity, _MAX_POINTS):
                    name = _name(built, row, outcome, quantity)
                    lines[built.task_of(outcome.run), quantity][name].append(line)
    for (task, quantity), series in lines.items():
        title, unit = CURVES[quantity]
        for numbered, names in in_batches(f"{task_title(task)} {title}".strip(), series):
            shown = {name: series[name] for name in names}
            yield LineChart(numbered, x_label, unit, shown, quantity == "validation_loss")


def _name(built: EntryTable, row: Row, outcome: Outcome, quantity: str) -> str:
    parts = (built.short_name(row), describe(outcome.run.grid))
    name = ", ".join(part for part in parts if part)
    mark = next(iter(row.cells.values())).mark if quantity == "validation_loss" else ""
    return f"{name} [{mark}]" if mark else name
