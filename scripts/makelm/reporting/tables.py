"""One entry's table: a row for each model and arm, a column for each task and metric."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean

import pandas as pd

from makelm.evaluation.glue.metrics import glue_average
from makelm.reporting.runs import Outcome
from makelm.study.glue_tasks import TASKS
from makelm.study.runs import Table, describe

Row = tuple[tuple[str, object], ...]
Column = tuple[str, str, str]

_METRICS = {
    "matthews_correlation": "MCC",
    "spearmanr": "Spearman",
    "pearson": "Pearson",
    "f1": "F1",
    "accuracy": "acc",
}


@dataclass(frozen=True)
class Built:
    frame: pd.DataFrame
    notes: list[str]


def build_table(table: Table, outcomes: list[Outcome]) -> Built:
    cells: dict[Row, dict[Column, list[tuple[str, float | None]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for outcome in outcomes:
        run = outcome.run
        for score in outcome.scores if outcome.selected else ():
            if (score["split"], score["metric"]) in run.columns and score["task"] == run.task:
                row = (("model", run.model), *run.arm.items())
                task = "" if table.section == "pretrain" else run.task
                cells[row][task, score["split"], score["metric"]].append(
                    (outcome.status, score["value"])
                )
    digits = 4 if table.section == "pretrain" else 2
    rows = []
    for row, columns in cells.items():
        shown = {_heading(column): _cell(values, digits) for column, values in columns.items()}
        if table.family == "glue" and len({task for task, _, _ in columns} & TASKS.keys()) > 1:
            shown["average"] = _average(columns)
        rows.append(dict(row) | shown)
    labels = list(dict.fromkeys(name for row in cells for name, _ in row))
    frame = pd.DataFrame(rows, dtype=object).fillna("")
    return Built(
        frame[[*labels, *(name for name in frame if name not in labels)]],
        [*_notes(outcomes), *table.notes],
    )


def _heading(column: Column) -> str:
    task, split, metric = column
    title = TASKS[task].title if task in TASKS else task
    part = split.removeprefix("validation").removeprefix("_")
    return " ".join(word for word in (title, part, _METRICS.get(metric, metric)) if word)


def _cell(values: list[tuple[str, float | None]], digits: int) -> str:
    good = [value for _, value in values if value is not None]
    lost = ", ".join(
        f"{count} {status}" for status, count in Counter(s for s, v in values if v is None).items()
    )
    return f"{fmean(good):.{digits}f}" + (f" ({lost})" if lost else "") if good else lost


def _average(columns: dict[Column, list[tuple[str, float | None]]]) -> str:
    scores: dict[str, dict[tuple[str, str], float]] = defaultdict(dict)
    for (task, split, metric), values in columns.items():
        good = [value for _, value in values if value is not None]
        if task in TASKS:
            if len(good) < len(values):
                return "incomplete"
            scores[task][split, metric] = fmean(good)
    return f"{glue_average(scores):.2f}"


def _notes(outcomes: list[Outcome]) -> list[str]:
    notes = ["Each cell is the mean over seeds, on the dev or held-out set."]
    swept = [outcome for outcome in outcomes if outcome.run.selection and outcome.manifest]
    for outcome in swept[:1]:
        assert outcome.manifest
        on_holdout = outcome.manifest.settings.get("select_on") == "holdout"
        where = (
            "a part held out of train"
            if on_holdout
            else "the dev set, by convention, which flatters these scores"
        )
        notes.append(f"Hyperparameters were selected on {where}.")
    partial = {
        o.run.task: None for o in outcomes for score in o.scores if score.get("official") is False
    }
    if partial:
        notes.append(
            f"Not the official set; compares with nothing published: {', '.join(partial)}."
        )
    notes += [
        f"{o.status.capitalize()}: {o.run.model} on {o.run.task} ({describe(o.run.grid | o.run.seeds)})."
        for o in outcomes
        if o.status != "ok"
    ]
    return notes
