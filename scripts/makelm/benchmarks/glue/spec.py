"""`benchmark: glue`: sweeps, scoring of tuned models, and the leaderboard submission."""

from dataclasses import replace
from functools import partial
from typing import Any

from makelm.benchmarks.glue.inputs import (
    HUB_TASK,
    PREPARE_TASK,
    TaskChoice,
    find_task,
    glue_input,
    has_idle_dataset,
    has_idle_per_task,
    has_idle_start,
    listed_tasks,
    missing_test_files,
    task_input,
)
from makelm.benchmarks.glue.settings import GlueEvaluate, GlueFinetune, Tuning
from makelm.benchmarks.glue.tasks import ALL_TASKS, TASKS
from makelm.config.head_tuning import Scoring
from makelm.metrics.metric import CLASSIFICATION, MULTI_LABEL, REGRESSION
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config, Entry
from makelm.planning.head_tuning import (
    IDLE_SUBSETS,
    SAME_EXAMPLES,
    add_tuning,
    refuse_pretrained,
    starting_model,
)
from makelm.planning.idle_settings import Idle, idle_when
from makelm.planning.runs import Model, Table, file_name
from makelm.planning.sources import dataset_notes, listed_models, model_requirement
from makelm.planning.specs import (
    Average,
    BenchmarkSpec,
    ExampleTexts,
    Section,
)
from makelm.planning.steps import Requirement, Reuse, Step, StepType, Stored
from makelm.planning.sweep import (
    Criterion,
    Trial,
    add_score,
    by_replicates,
    require_same,
    sweep,
    told_apart,
)

_STEPS, _WORK = "makelm.benchmarks.glue.steps", "makelm.benchmarks.glue.work"
_EXAMPLES = "makelm.benchmarks.glue.examples"
# A run keeps its predictions, from which any metrics can be had.
_RESCORE = Reuse(settings=("metrics",), amend="makelm.benchmarks.glue.rescoring:rescore")
TUNE = StepType(
    "glue_trial", "finetune", 1, f"{_STEPS}:tune", "finetune_glue", batched=True, distributed=True,
    work=f"{_WORK}:count_tuning", produces="classifier",
    reuse=replace(_RESCORE, model_defaults=("dropout",)),
)  # fmt: skip
SCORE = StepType(
    "glue_score", "evaluate", 1, f"{_STEPS}:score", "evaluate_glue",
    batched=True, distributed=True, work=f"{_WORK}:count_scoring", reuse=_RESCORE,
)  # fmt: skip
PREDICT = StepType(
    "glue_test", "evaluate", 1, f"{_STEPS}:predict", "evaluate_glue",
    batched=True, distributed=True, work=f"{_WORK}:count_scoring",
)  # fmt: skip
SUBMIT = StepType(
    "glue_submission", "evaluate", 1, "makelm.benchmarks.glue.submission:submit",
    "write_submission", light=True, batched=True,
)  # fmt: skip
_SAME_IN_A_GRID = (
    "dataset", "models", "tasks", "custom_tasks", "per_task", "submission", *SAME_EXAMPLES,
)  # fmt: skip


class _Sweeps:
    """Plans one `finetune` entry."""

    def __init__(self, builder: Builder, entry: Entry) -> None:
        self.builder, self.entry = builder, entry
        self.notes: list[str] = []
        self.notices: list[str] = []
        self.files: dict[str, Stored] = {}
        self._shared: dict[tuple[Config[Any], str], tuple[Tuning, Stored]] = {}

    def plan(self) -> list[Model]:
        made: list[Model] = []
        for configs in self.entry.arms(GlueFinetune):
            require_same(configs, _SAME_IN_A_GRID)
            first = configs[0]
            tasks = listed_tasks(first)
            task_configs = {task.name: self.configs_of(first, task.name) for task in tasks}
            # Over all tasks, or one with a grid of its own would land in another row.
            axes = {axis for own, *_ in task_configs.values() for axis in own.grid}
            models = [told_apart(model, axes) for model in listed_models(self.builder, first)]
            for starts in by_replicates(models):
                tuned = {
                    task.name: self.sweep(task_configs[task.name], starts, task) for task in tasks
                }
                made += [model for each in tuned.values() for model in each]
                if first.settings.submission and first.settings.dataset:
                    self.submit(task_configs, {name: each[0] for name, each in tuned.items()})
            self.notes += _dataset_notes(self.builder, first)
        notes, notices = (tuple(dict.fromkeys(texts)) for texts in (self.notes, self.notices))
        self.builder.tables.append(
            Table(self.entry.name, "finetune", "glue", notes, self.files, notices=notices)
        )
        return made

    def entry_for(self, config: Config[GlueFinetune], task: str) -> Entry:
        """The entry with the `per_task` settings of `task`."""
        entry = self.entry
        for written, settings in config.settings.per_task.items():
            if find_task(config, ("per_task", written), written).name == task:
                for name in settings.keys() & {"dataset", "models", "tasks", "matrix", "seeds"}:
                    message = f"'{name}' holds for the whole entry. Use a second entry."
                    raise config.error(("per_task", written, name), message)
                entry = entry.specialised(settings, config.locate(("per_task", written)))
        return entry

    def configs_of(self, config: Config[GlueFinetune], task: str) -> list[Config[GlueFinetune]]:
        configs = self.entry_for(config, task).configs(GlueFinetune, config.arm)
        require_same(configs, _SAME_IN_A_GRID)
        return configs

    def sweep(
        self, configs: list[Config[GlueFinetune]], starts: list[Model], task: TaskChoice
    ) -> list[Model]:
        settings = configs[0].settings
        if task.is_regression and settings.examples_per_label:
            hint = "Use 'max_train_examples' for it, under 'per_task'."
            raise configs[0].error("examples_per_label", f"{task.name} has no classes. {hint}")
        if task.custom and task.custom.kind == "multi_label" and settings.examples_per_label:
            problem = f"an example of {task.name} has any number of classes"
            raise configs[0].error("examples_per_label", f"{problem}. Use 'max_train_examples'.")
        split = "holdout" if settings.select_on == "holdout" else task.dev_splits[0]
        return sweep(
            self.builder, configs, starts, partial(self.add_trial, task),
            task=task.name, columns=task.columns, criterion=Criterion(split, task.metrics[0], True),
        )  # fmt: skip

    def add_trial(self, task: TaskChoice, trial: Trial) -> Step:
        source = starting_model(self.builder, trial, self.notes)
        model = self.start_of(task, trial) or source
        settings, examples = self.shared_by_seeds(trial.config, task)
        inputs = {"model": model, "task": examples}
        return add_tuning(self.builder, TUNE, trial, settings, inputs, task.scored)

    def shared_by_seeds(self, config: Config[Any], task: TaskChoice) -> tuple[Tuning, Stored]:
        """Remembered, since this is half the time of planning a trial."""
        if (config, task.name) not in self._shared:
            examples = task_input(self.builder, config, task, train=True)
            self._shared[config, task.name] = Tuning.pick(config.settings), examples
        return self._shared[config, task.name]

    def start_of(self, task: TaskChoice, trial: Trial) -> Stored | None:
        """The configuration that `start_from` names, tuned from this trial's model and seed."""
        config = trial.config
        fixed = dict(config.settings.start_from or {})
        if not fixed:
            return None
        if "task" not in fixed:
            raise config.error("start_from", "add 'task', the task whose run to start from.")
        other = find_task(config, ("start_from", "task"), fixed.pop("task"))
        if other.name == task.name:
            return None
        entry = self.entry_for(config, other.name).specialised(
            fixed, config.locate(("start_from",))
        )
        if grid := entry.grid_of(config.arm):
            axes = " and ".join(f"'{axis.name}'" for axis in grid)
            raise config.error(
                "start_from", f"name one configuration of {other.name}'s grid: set {axes} here."
            )
        (start,) = entry.configs(GlueFinetune, config.arm)
        further = (start.settings.start_from or {}).get("task", other.name)
        if find_task(start, ("start_from", "task"), further).name != other.name:
            hint = "For a longer chain, use one entry's models in the next."
            raise config.error(
                "start_from", f"{other.name} starts from another task itself. {hint}"
            )
        name = f"{self.entry.name}: {trial.start.label} on {other.name} (start, seed={trial.seed})"
        self.notes.append(f"{task.name} starts from the same model and seed tuned on {other.name}.")
        return self.add_trial(other, replace(trial, config=start, name=name)).output("model")

    def submit(
        self, configs: dict[str, list[Config[GlueFinetune]]], tuned: dict[str, Model]
    ) -> None:
        """The zip of one model's selected configurations, from their first seed."""
        if absent := [task.title for name, task in TASKS.items() if name not in tuned]:
            # An entry with a few tasks means no submission, unless it says so.
            is_asked = "submission" in next(iter(configs.values()))[0].settings.model_fields_set
            if is_asked or 2 * len(absent) < len(TASKS):
                self.notices.append(f"No submission zip: the entry lacks {', '.join(absent)}.")
            return
        if absent := missing_test_files(self.builder, configs["mnli"][0]):
            self.notices.append(
                f"No submission zip: there is no test file for {', '.join(absent)}."
            )
            return
        title = file_name(self.entry.name, tuned["mnli"].arm)
        inputs = {}
        for name, task in ALL_TASKS.items():
            tuned_on = "mnli" if name == "ax" else name
            config, model = configs[tuned_on][0], tuned[tuned_on].source
            assert model
            data = glue_input(self.builder, config, name, task.dev_splits + task.test_splits)
            inputs[name] = self.builder.add(
                PREDICT, f"{title}: test set of {name}", {"splits": task.test_splits},
                {"model": model, "task": data},
            ).output()  # fmt: skip
        self.files[f"{title}.zip"] = self.builder.add(SUBMIT, title, {}, inputs).output(
            "submission.zip"
        )


def _plan_scores(builder: Builder, entry: Entry) -> list[Model]:
    notes: list[str] = []
    for config in entry.scored_configs(GlueEvaluate):
        models = listed_models(builder, config)
        for task in listed_tasks(config):
            for model in _models_for(models, task.name):
                add_step = partial(_add_score_step, builder, config, model, task)
                shown = (
                    replace(model, name=model.name.removesuffix(f"/{task.name}"))
                    if model.task
                    else model
                )
                add_score(builder, config, shown, add_step, task=task.name, columns=task.columns)
        notes += _dataset_notes(builder, config)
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
    builder: Builder, config: Config[GlueEvaluate], model: Model, task: TaskChoice, name: str
) -> Step:
    settings, place = config.settings, f"{config.place('models')}: {model.name}"
    refuse_pretrained(builder, config, model, "classifier")
    fit = {"task": None if task.custom else task.name, "label_names": settings.label_names}
    requirements = (
        model_requirement(config, model, "max_length", settings.max_length),
        Requirement("model", "makelm.benchmarks.glue.inputs:is_tuned_for", place, fit),
    )
    assert model.source
    inputs = {"model": model.source, "task": task_input(builder, config, task, train=False)}
    return builder.add(
        SCORE,
        name,
        Scoring.pick(settings),
        inputs,
        extra=task.scored | fit,
        requirements=requirements,
    )


def _dataset_notes(builder: Builder, config: Config[Any]) -> list[str]:
    name = config.settings.dataset
    return dataset_notes(builder, [name] if name in builder.study.datasets else [])


_IDLE = (
    Idle("dataset", "custom tasks name their own files, and take an 'encoding'", has_idle_dataset),
    Idle("per_task", "it names a task that the entry doesn't run", has_idle_per_task),
    Idle("start_from", "the entry has no other task", has_idle_start),
    *IDLE_SUBSETS,
    idle_when(
        "custom_tasks",
        "regression has no use for 'labels'",
        lambda given: any(t.labels and t.kind == "regression" for t in given.custom_tasks.values()),
    ),
)


def _count_tasks(entry: Entry) -> int:
    is_all = "tasks" not in entry.raw and not entry.varies("tasks") and entry.listed("dataset")
    return len(TASKS) if is_all else max(1, len(entry.listed("tasks")))


SPEC = BenchmarkSpec(
    sections={
        "finetune": Section(GlueFinetune, lambda *given: _Sweeps(*given).plan(), _IDLE),
        "evaluate": Section(GlueEvaluate, _plan_scores, _IDLE),
    },
    step_types=(HUB_TASK, PREPARE_TASK, TUNE, SCORE, PREDICT, SUBMIT),
    metrics=(*CLASSIFICATION, *MULTI_LABEL, *REGRESSION),
    tasks={name: task.title for name, task in TASKS.items()},
    # Published scores come from the test server, so none of them belongs beside a dev score.
    tasks_note="Dev scores don't compare with the leaderboard's test scores.",
    count_tasks=_count_tasks,
    average=Average(
        "GLUE",
        "Average: the mean within each task, then over tasks, as GLUE takes it.",
        "Partial: not the GLUE score of nine tasks.",
    ),
    example_texts=ExampleTexts(
        "task", f"{_EXAMPLES}:texts_of", f"{_EXAMPLES}:describe", by_task=True
    ),
)
