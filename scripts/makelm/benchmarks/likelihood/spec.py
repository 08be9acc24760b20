"""`benchmark: likelihood`: zero-shot and few-shot tasks, as lm-evaluation-harness asks them."""

from functools import partial
from pathlib import Path

from makelm.benchmarks.likelihood.inputs import HUB_SPLIT, PREPARE, listed_tasks, task_input
from makelm.benchmarks.likelihood.settings import Likelihood, Prompt, Scoring
from makelm.benchmarks.likelihood.tasks import ALL_TASKS, Task
from makelm.errors import UserError
from makelm.metrics.metric import Metric
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config, Entry
from makelm.planning.idle_settings import Idle, idle_when
from makelm.planning.instructions import model_inputs
from makelm.planning.model_checks import check_room, is_model, position_limit, read_config, saved_as
from makelm.planning.runs import Model, Table
from makelm.planning.sources import dataset_notes, listed_models
from makelm.planning.specs import Average, BenchmarkSpec, ExampleTexts, Section
from makelm.planning.steps import Requirement, Step, StepType, Stored
from makelm.planning.sweep import add_score
from makelm.planning.vae_models import is_vae
from makelm.units import counted

_FOLDER = "makelm.benchmarks.likelihood"
SCORE = StepType(
    "likelihood", "evaluate", 1, f"{_FOLDER}.steps:score", "evaluate_likelihood",
    batched=True, distributed=True, work=f"{_FOLDER}.work:count_scoring",
)  # fmt: skip
_NO_LM = "predicts no tokens. Use a causal LM, a masked LM or an encoder-decoder."
_NOTE = (
    "acc takes the most likely choice, and acc_norm the most likely per character; ties share the "
    "credit. Bits per byte are those of the right answer."
)


def _plan(builder: Builder, entry: Entry) -> list[Model]:
    notes, protocols = [_NOTE], []
    for config in entry.scored_configs(Likelihood):
        settings, models = config.settings, listed_models(builder, config)
        for task in listed_tasks(config):
            examples, split = task_input(builder, config, task)
            columns = [(split, metric) for metric in _metrics_of(task)]
            for model in models:
                add_step = partial(_add_step, builder, config, model, task, examples, split)
                add_score(builder, config, model, add_step, task=task.name, columns=columns)
            if settings.shots and task.sampler == "none":
                notes.append("BLiMP takes no shots.")
        protocols.append(counted(settings.shots, "shot"))
        names = [settings.dataset] if settings.dataset in builder.study.datasets else []
        notes += dataset_notes(builder, list(map(str, names)))
    notes.insert(0, f"With {' or '.join(dict.fromkeys(protocols))}.")
    builder.tables.append(Table(entry.name, "evaluate", "likelihood", tuple(dict.fromkeys(notes))))
    return []


def _metrics_of(task: Task) -> list[str]:
    return [*task.metrics, "bits_per_byte"]


def _add_step(
    builder: Builder, config: Config[Likelihood], model: Model, task: Task, examples: Stored,
    split: str, name: str,
) -> Step:  # fmt: skip
    if model.source is None or model.sort == "classifier" or is_vae(model):
        raise config.error("models", f"'{model.name}' {_NO_LM}")
    settings, place = config.settings, f"{config.place('models')}: {model.name}"
    needs_lm = Requirement("model", f"{__name__}:is_lm", place, {"length": settings.max_length})
    about = {
        "task": task.name, "split": split, "metrics": _metrics_of(task),
        "prompt": Prompt(**task.prompt).keyed(),
    }  # fmt: skip
    inputs = model_inputs(builder, model) | {"task": examples}
    scoring = Scoring.pick(settings)
    if model.sort == "masked LM" and not scoring.max_length:  # A causal LM's config has it.
        scoring = scoring.model_copy(
            update={"max_length": builder.memo.get(("trained length", model.source))}
        )
    return builder.add(SCORE, name, scoring, inputs, extra=about, requirements=(needs_lm,))


def is_lm(folder: Path, length: int | None) -> None:
    is_model(folder)
    config = read_config(folder)
    for name in saved_as(config):
        if name.endswith(("Classification", "ForQuestionAnswering")):
            raise UserError(f"it is a {name}, which {_NO_LM}")
    check_room(position_limit(config), {"max_length": length or 0}, is_encoder_decoder=False)


def _draws_no_shots(_: Builder, config: Config[Likelihood]) -> bool:
    return not config.settings.shots or all(one.sampler != "random" for one in listed_tasks(config))


def _takes_no_shots(_: Builder, config: Config[Likelihood]) -> bool:
    return all(task.sampler == "none" for task in listed_tasks(config))


def _has_idle_shots(given: Likelihood) -> bool:
    return not given.shots and any(t.train or t.fewshot_split for t in given.custom_tasks.values())


_IDLE = (
    idle_when(
        "dataset",
        "custom tasks name their own files",
        lambda given: set(given.tasks or ()) <= given.custom_tasks.keys(),
    ),
    idle_when("custom_tasks", "'train' and 'fewshot_split' are for 'shots'", _has_idle_shots),
    Idle("shots", "BLiMP takes no shots", _takes_no_shots),
    Idle("shot_seed", "no shots are drawn", _draws_no_shots),
)
_ACCURACY = partial(Metric, higher_is_better=True, scale=100, weight="weight", chance="chance")

SPEC = BenchmarkSpec(
    sections={"evaluate": Section(Likelihood, _plan, _IDLE)},
    step_types=(HUB_SPLIT, PREPARE, SCORE),
    metrics=(
        _ACCURACY("acc"),
        _ACCURACY("acc_norm", title="acc_norm"),
        Metric("bits_per_byte", higher_is_better=False, digits=4, weight="weight"),
        # Per answer, not per token, so it compares across tokenizers.
        Metric("perplexity", higher_is_better=False, aggregate="exp_ratio", columns=("loss",)),
    ),
    tasks={name: task.title for name, task in ALL_TASKS.items()},
    count_tasks=lambda entry: max(1, len(entry.listed("tasks"))),
    average=Average(
        "centred",
        "Centred average: the mean over these tasks of (accuracy - chance) / (1 - chance), by "
        "acc_norm where a task has it.",
        centred=("acc_norm", "acc"),
    ),
    example_texts=ExampleTexts(
        "task", f"{_FOLDER}.examples:texts_of", f"{_FOLDER}.examples:describe", by_task=True
    ),
)
