"""The tasks of an entry, and the steps that fetch and read their rows."""

from typing import Any

from makelm.benchmarks.likelihood.settings import CustomTask, Likelihood, Prompt
from makelm.benchmarks.likelihood.tasks import ALL_TASKS, TASKS, Task, find_files, labels_beside
from makelm.errors import UserError, suggest
from makelm.planning.builder import Builder
from makelm.planning.encodings import add_reading
from makelm.planning.fan_out import Config
from makelm.planning.sources import (
    by_suffix,
    dataset_place,
    download_step_type,
    existing_path,
    find_dataset,
    local_input,
    url_input,
)
from makelm.planning.steps import Input, StepType, Stored

HUB_SPLIT = download_step_type(
    "hub_split", "makelm.data.download.hub_dataset:download_task", "download_dataset"
)
PREPARE = StepType(
    "likelihood_task", "preprocess", 1, "makelm.benchmarks.likelihood.prepare:prepare_task",
    "prepare_task", light=True, batched=True,
)  # fmt: skip

Inputs = dict[str, Input]


def listed_tasks(config: Config[Likelihood]) -> list[Task]:
    custom = config.settings.custom_tasks
    names = config.settings.tasks or list(custom)
    if not names:
        raise config.error("tasks", f"name the 'tasks' to score. Choose from: {', '.join(TASKS)}.")
    for name in custom:
        if name in ALL_TASKS or name == "all":
            raise config.error(("custom_tasks", name), "this name is taken. Rename the task.")
        if name not in names:
            raise config.error(("custom_tasks", name), "this task is not in 'tasks'. Add it there.")
    for index, name in enumerate(names):
        if name not in ALL_TASKS and name not in custom:
            hint = suggest(name, [*ALL_TASKS, *custom])
            hint = hint if hint.startswith("Did") else suggest(name, [*TASKS, *custom])
            other = "For the harness's other tasks, use 'benchmark: lm_eval'."
            raise config.error(("tasks", index), f"unknown task '{name}'. {hint} {other}")
        if name in ALL_TASKS and (group := ALL_TASKS[name].group) in names:
            raise config.error(("tasks", index), f"{group} scores {name} too. Keep one of them.")
    return [ALL_TASKS.get(name) or _own_task(config, name) for name in names]


def _own_task(config: Config[Likelihood], name: str) -> Task:
    from makelm.benchmarks.likelihood.templates import compiled

    prompt = Prompt.pick(config.settings.custom_tasks[name])
    for field, written in prompt.model_dump().items():
        templates = written if isinstance(written, list) else [written]
        for template in templates if field.startswith(("doc_to", "description")) else ():
            try:
                compiled(str(template))
            except UserError as error:
                raise config.error(("custom_tasks", name, field), str(error)) from None
    metrics = ("acc", "acc_norm") if prompt.doc_to_choice else ("acc", "perplexity")
    metrics_of_task = ("acc",) if prompt.choice_is_context else metrics
    return Task(name, name, prompt.model_dump(), split="test", metrics=metrics_of_task)


def task_input(builder: Builder, config: Config[Likelihood], task: Task) -> tuple[Stored, str]:
    """The step that holds the task's examples, and the split that they are."""
    given = config.settings
    shots = 0 if task.sampler == "none" else given.shots
    split, encoding = task.split, None
    if custom := given.custom_tasks.get(task.name):
        inputs, encoding = _own_inputs(builder, config, task, custom), custom.encoding
    elif given.dataset is None:
        inputs = _hub_inputs(builder, task, task.repo, None, bool(shots))
    else:
        dataset = find_dataset(builder, config, ("dataset",), given.dataset)
        encoding = dataset.encoding
        if dataset.path:
            inputs, split = _local_inputs(builder, given.dataset, task, bool(shots))
        elif dataset.url:
            inputs = {"archive": url_input(builder, given.dataset)}
        elif dataset.hf and not dataset.subset:
            inputs = _hub_inputs(builder, task, dataset.hf, dataset.revision, bool(shots))
        elif dataset.hf:
            place = dataset_place(builder, given.dataset, "subset")
            raise UserError(f"{place}: each task takes its own subset. Remove this.")
        else:
            raise config.error("dataset", f"'{given.dataset}' is a corpus. Name the tasks' files.")
    settings: dict[str, Any] = {
        "task": None if custom else task.name,
        "prompt": Prompt(**task.prompt).keyed(),
        "split": split,
        "max_examples": given.max_examples,
    }
    if shots:
        settings |= {"shots": shots}
        settings |= {"shot_seed": given.shot_seed} if task.sampler == "random" else {}
    return add_reading(builder, PREPARE, task.name, settings, inputs, encoding), split


def _own_inputs(
    builder: Builder, config: Config[Likelihood], task: Task, own: CustomTask
) -> Inputs:
    parts = ("scored", "shots") if config.settings.shots else ("scored",)
    if own.dataset_path:
        repo, _, revision = own.dataset_path.partition("@")
        return {
            part: _download(builder, repo, revision or None, own.dataset_name, split)
            for part, split in zip(parts, (own.test_split, own.fewshot_split), strict=False)
            if split
        }
    return {
        part: local_input(
            builder, path, config.place("custom_tasks", task.name, field), tag=by_suffix
        )
        for part, field in zip(parts, ("test", "train"), strict=False)
        if (path := getattr(own, field))
    }


def _hub_inputs(
    builder: Builder, task: Task, repo: str, revision: str | None, with_shots: bool
) -> Inputs:
    splits = {"scored": task.hub_split or task.split, "shots": with_shots and task.shots_split}
    # The hub has no subset with all of BLiMP.
    members = task.members if task.members_count_alike or task.group else ()
    subsets: dict[str, str | None] = {name: name for name in members}
    return {
        f"{part}.{member}": _download(builder, repo, revision, subset, split)
        for part, split in splits.items()
        for member, subset in (subsets or {"": task.subset}).items()
        if split
    }


def _download(
    builder: Builder, repo: str, revision: str | None, subset: str | None, split: str
) -> Stored:
    settings = {"repo": repo, "subset": subset, "revision": revision, "split": split}
    return builder.add(HUB_SPLIT, " ".join(filter(None, (repo, subset, split))), settings).output()


def _local_inputs(builder: Builder, name: str, task: Task, with_shots: bool) -> tuple[Inputs, str]:
    """Without a test file, a task is scored on its validation set."""
    place = dataset_place(builder, name)
    root = existing_path(builder, str(builder.study.datasets[name].path), place)
    try:
        split, files = task.split, find_files(root, task, task.split)
        if not files:
            split, files = "validation", find_files(root, task, "validation")
        shots = find_files(root, task, task.shots_split) if with_shots and task.shots_split else {}
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    folder = task.group or task.name
    owners = {builder.memo.setdefault(("task of", path), folder) for path in files.values()}
    if owners != {folder}:
        hint = f"Put the publisher's files into {root / folder}, or leave the task out."
        raise UserError(f"{place}: there is no {task.split} file for {task.name}. {hint}")
    inputs: Inputs = {}
    for part, found in (("scored", files), ("shots", shots)):
        for member, path in found.items():
            role = f"{part}.{member}"
            inputs[role] = local_input(builder, str(path), place, tag=by_suffix)
            if labels := labels_beside(path):
                inputs[f"labels.{role}"] = local_input(builder, str(labels), place)
    return inputs, split
