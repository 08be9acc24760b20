"""`benchmark: glue`: sweeps, scoring of tuned models, and the leaderboard submission."""

from dataclasses import replace
from functools import partial
from typing import Any

from makelm.study.builder import Builder
from makelm.study.families import Family
from makelm.study.fan_out import Cell, Entry
from makelm.study.glue_inputs import (
    TaskChoice,
    find_task,
    glue_input,
    listed_tasks,
    missing_test_files,
    task_input,
)
from makelm.study.glue_settings import GlueEvaluate, GlueFinetune, Scoring, Tuning
from makelm.study.glue_tasks import ALL_TASKS, TASKS
from makelm.study.pretraining import check_known_limit
from makelm.study.runs import Model, Table, file_name
from makelm.study.sources import dataset_notes, listed_models, model_requirement, plugin_inputs
from makelm.study.steps import Kind, Requirement, Step, Stored
from makelm.study.sweep import (
    Criterion,
    Trial,
    add_score,
    by_replicates,
    require_same,
    sweep,
    told_apart,
)
from makelm.study.vae_models import half_of, is_vae

_STEPS = "makelm.evaluation.glue.steps"
TUNE = Kind(
    "glue_trial", "finetune", 1, f"{_STEPS}:tune", "finetune_glue", batched=True, distributed=True
)
SCORE = Kind(
    "glue_score", "evaluate", 1, f"{_STEPS}:score", "evaluate_glue", batched=True, distributed=True
)
PREDICT = Kind(
    "glue_test", "evaluate", 1, f"{_STEPS}:predict", "evaluate_glue", batched=True, distributed=True
)
SUBMIT = Kind(
    "glue_submission", "evaluate", 1, "makelm.evaluation.glue.submit:submit", "write_submission",
    light=True, batched=True,
)  # fmt: skip
_SAME_IN_A_GRID = (
    "dataset", "models", "tasks", "custom_tasks", "per_task", "submission", "max_eval_examples",
    "subset_seed", "select_on", "holdout_fraction",
)  # fmt: skip


class _Sweeps:
    """Plans one `finetune` entry."""

    def __init__(self, builder: Builder, entry: Entry) -> None:
        self.builder, self.entry = builder, entry
        self.notes: list[str] = []
        self.notices: list[str] = []
        self.files: dict[str, Stored] = {}

    def plan(self) -> list[Model]:
        made: list[Model] = []
        for cells in self.entry.arms(GlueFinetune):
            require_same(cells, _SAME_IN_A_GRID)
            first = cells[0]
            tasks = listed_tasks(first)
            task_cells = {task.name: self.cells_of(first, task.name) for task in tasks}
            # Over all tasks, or one with a grid of its own would land in another row.
            axes = {axis for own, *_ in task_cells.values() for axis in own.grid}
            models = [told_apart(model, axes) for model in listed_models(self.builder, first)]
            for starts in by_replicates(models):
                tuned = {
                    task.name: self.sweep(task_cells[task.name], starts, task) for task in tasks
                }
                made += [model for each in tuned.values() for model in each]
                if first.settings.submission and first.settings.dataset:
                    self.submit(task_cells, {name: each[0] for name, each in tuned.items()})
            self.notes += _dataset_notes(self.builder, first)
        notes, notices = (tuple(dict.fromkeys(texts)) for texts in (self.notes, self.notices))
        self.builder.tables.append(
            Table(self.entry.name, "finetune", "glue", notes, self.files, notices=notices)
        )
        return made

    def entry_for(self, cell: Cell[GlueFinetune], task: str) -> Entry:
        """The entry with the `per_task` settings of `task`."""
        entry = self.entry
        for written, settings in cell.settings.per_task.items():
            if find_task(cell, ("per_task", written), written).name == task:
                for name in settings.keys() & {"dataset", "models", "tasks", "matrix", "seeds"}:
                    message = f"'{name}' holds for the whole entry. Use a second entry."
                    raise cell.error(("per_task", written, name), message)
                entry = entry.specialised(settings, cell.locate(("per_task", written)))
        return entry

    def cells_of(self, cell: Cell[GlueFinetune], task: str) -> list[Cell[GlueFinetune]]:
        cells = self.entry_for(cell, task).cells(GlueFinetune, cell.arm)
        require_same(cells, _SAME_IN_A_GRID)
        return cells

    def sweep(
        self, cells: list[Cell[GlueFinetune]], starts: list[Model], task: TaskChoice
    ) -> list[Model]:
        settings = cells[0].settings
        if task.is_regression and settings.examples_per_label:
            cure = "Use 'max_train_examples' for it, under 'per_task'."
            raise cells[0].error("examples_per_label", f"{task.name} has no classes. {cure}")
        split = "holdout" if settings.select_on == "holdout" else task.dev_splits[0]
        return sweep(
            self.builder, cells, starts, partial(self.add_trial, task),
            task=task.name, columns=task.columns, criterion=Criterion(split, task.metrics[0], True),
        )  # fmt: skip

    def add_trial(self, task: TaskChoice, trial: Trial) -> Step:
        cell, start = trial.cell, trial.start
        check_known_limit(self.builder, cell, start, "max_length")
        source = start.source
        if is_vae(self.builder, start):
            source = half_of(self.builder, cell, ("models",), start, "encoder")
            self.notes.append(
                "Of a VAE only the encoder is used, with a head on its pooled output."
            )
        assert source
        inputs = {
            "model": self.start_of(task, trial) or source,
            "task": task_input(self.builder, cell, task, train=True),
            **plugin_inputs(self.builder, cell),
        }
        return self.builder.add(
            TUNE, trial.name, Tuning.pick(cell.settings), inputs,
            extra={"seed": trial.seed, **task.scored},
            requirements=(model_requirement(cell, start, "max_length", cell.settings.max_length),),
        )  # fmt: skip

    def start_of(self, task: TaskChoice, trial: Trial) -> Stored | None:
        """The model of the fixed cell that `start_from` names, with this trial's model and seed."""
        cell = trial.cell
        fixed = dict(cell.settings.start_from or {})
        if not fixed:
            return None
        if "task" not in fixed:
            raise cell.error("start_from", "add 'task', the task whose run to start from.")
        other = find_task(cell, ("start_from", "task"), fixed.pop("task"))
        if other.name == task.name:
            return None
        entry = self.entry_for(cell, other.name).specialised(fixed, cell.locate(("start_from",)))
        if entry.grid:
            axes = " and ".join(f"'{axis.name}'" for axis in entry.grid)
            raise cell.error(
                "start_from", f"name one cell of {other.name}'s grid: set {axes} here."
            )
        (start,) = entry.cells(GlueFinetune, cell.arm)
        further = (start.settings.start_from or {}).get("task", other.name)
        if find_task(start, ("start_from", "task"), further).name != other.name:
            cure = "For a longer chain, use one entry's models in the next."
            raise cell.error("start_from", f"{other.name} starts from another task itself. {cure}")
        name = f"{self.entry.name}: {trial.start.label} on {other.name} (start, seed={trial.seed})"
        self.notes.append(f"{task.name} starts from the same model and seed tuned on {other.name}.")
        return self.add_trial(other, replace(trial, cell=start, name=name)).output("model")

    def submit(self, cells: dict[str, list[Cell[GlueFinetune]]], tuned: dict[str, Model]) -> None:
        """The zip of one model's selected cells, from their first seed."""
        if absent := [task.title for name, task in TASKS.items() if name not in tuned]:
            self.notices.append(f"No submission zip: the entry lacks {', '.join(absent)}.")
            return
        if absent := missing_test_files(self.builder, cells["mnli"][0]):
            self.notices.append(
                f"No submission zip: there is no test file for {', '.join(absent)}."
            )
            return
        title = file_name(self.entry.name, tuned["mnli"].arm)
        inputs = {}
        for name, task in ALL_TASKS.items():
            tuned_on = "mnli" if name == "ax" else name
            cell, model = cells[tuned_on][0], tuned[tuned_on].source
            assert model
            data = glue_input(self.builder, cell, name, task.dev_splits + task.test_splits)
            inputs[name] = self.builder.add(
                PREDICT, f"{title}: test set of {name}", {"splits": task.test_splits},
                {"model": model, "task": data},
            ).output()  # fmt: skip
        self.files[f"{title}.zip"] = self.builder.add(SUBMIT, title, {}, inputs).output(
            "submission.zip"
        )


def _plan_scores(builder: Builder, entry: Entry) -> list[Model]:
    notes: list[str] = []
    for cell in entry.scored_cells(GlueEvaluate):
        models = listed_models(builder, cell)
        for task in listed_tasks(cell):
            for model in _models_for(models, task.name):
                add_step = partial(_add_score_step, builder, cell, model, task)
                shown = (
                    replace(model, name=model.name.removesuffix(f"/{task.name}"))
                    if model.task
                    else model
                )
                add_score(builder, cell, shown, add_step, task=task.name, columns=task.columns)
        notes += _dataset_notes(builder, cell)
    builder.tables.append(Table(entry.name, "evaluate", "glue", tuple(dict.fromkeys(notes))))
    return []


def _models_for(models: list[Model], task: str) -> list[Model]:
    """Of an entry that was tuned on this task among others, only this task's models."""
    have_it = {model.name.partition("/")[0] for model in models if model.task == task}
    return [
        model for model in models
        if model.task in (None, task) or model.name.partition("/")[0] not in have_it
    ]  # fmt: skip


def _add_score_step(
    builder: Builder, cell: Cell[GlueEvaluate], model: Model, task: TaskChoice, name: str
) -> Step:
    settings, place = cell.settings, f"{cell.place('models')}: {model.name}"
    source = builder.entries.get(model.name.partition("/")[0])
    if (source and source.section == "pretrain") or is_vae(builder, model):
        raise cell.error(
            "models", f"'{model.name}' has no classifier yet. Put it in a 'finetune' entry."
        )
    fit = {"task": None if task.custom else task.name, "label_names": settings.label_names}
    requirements = (
        model_requirement(cell, model, "max_length", settings.max_length),
        Requirement("model", "makelm.study.glue_inputs:is_tuned_for", place, fit),
    )
    assert model.source
    inputs = {"model": model.source, "task": task_input(builder, cell, task, train=False)}
    return builder.add(
        SCORE,
        name,
        Scoring.pick(settings),
        inputs,
        extra=task.scored | fit,
        requirements=requirements,
    )


def _dataset_notes(builder: Builder, cell: Cell[Any]) -> list[str]:
    name = cell.settings.dataset
    return dataset_notes(builder, [name] if name in builder.study.datasets else [])


FAMILIES = [
    Family("finetune", GlueFinetune, lambda builder, entry: _Sweeps(builder, entry).plan()),
    Family("evaluate", GlueEvaluate, _plan_scores),
]
