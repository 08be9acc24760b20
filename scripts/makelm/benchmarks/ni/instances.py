"""Reads and checks task files of Super-NaturalInstructions, and keeps the instances in use."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from makelm.benchmarks.ni.tasks import (
    SCORED_INSTANCES,
    choose_tasks,
    find_collection,
    read_lists,
    task_files,
)
from makelm.data.instructions.subsets import pick
from makelm.errors import UserError
from makelm.files import read_lines, write_lines
from makelm.planning.label_names import plain_name
from makelm.store.context import StepContext
from makelm.text_encoding import read_text

_FILE = "tasks.jsonl"
_LISTS = ("Positive Examples", "Negative Examples", "Instances")
_KEYS = {plain_name(key): key for key in ("Definition", "Categories", *_LISTS)}
_INNER_KEYS = {key: key for key in ("id", "input", "output", "explanation")}


@dataclass(frozen=True)
class Task:
    name: str
    about: dict[str, Any]
    """The file's keys but `Instances`."""
    instances: list[dict[str, Any]]
    """Each with `id`, `input` and `output`, a list of references."""

    @property
    def definition(self) -> str:
        definition = self.about["Definition"]
        return str(definition if isinstance(definition, str) else definition[0])

    @property
    def category(self) -> str | None:
        """As the official metric names spell it."""
        named = self.about.get("Categories")
        first = named[0] if named and isinstance(named, list) else named
        return "_".join(str(first).lower().split()) if first else None

    def examples(self, kind: str) -> list[dict[str, str]]:
        return list(self.about.get(f"{kind} Examples") or [])


Item = tuple[Task, dict[str, Any]]
"""An instance with its task."""


def items_of(tasks: Iterable[Task]) -> list[Item]:
    return [(task, instance) for task in tasks for instance in task.instances]


def read_tasks(
    paths: Iterable[Path],
    *,
    first: int | None,
    cap: int | None = None,
    seed: int = 0,
    encoding: str | None = None,
) -> Iterator[Task]:
    """Each file's task, with `cap` of its `first` instances."""
    owners: dict[str, str] = {}
    for path in paths:
        about = _read_object(path, encoding)
        listed = about.pop("Instances")[:first]
        places = pick([str(place) for place in range(len(listed))], cap, seed, path.stem)
        task = Task(path.stem, about, [_instance(path, place, listed[place]) for place in places])
        _check_instructions(path, task)
        _check_characters(path, task)
        for instance in task.instances:
            if instance["id"] in owners:
                other = owners[instance["id"]]
                hint = "Give each instance its own."
                raise UserError(f"{path}: the id {instance['id']} is in {other} already. {hint}")
            owners[instance["id"]] = path.name
        yield task


def prepare_instances(context: StepContext) -> dict[str, Any]:
    settings, split = context.settings, context.settings["split"]
    paths = context.local_files.get("tasks")
    if paths is None:
        root = find_collection(context.paths["tasks"])
        folder = root / "splits" / settings["track"]
        names = choose_tasks(read_lists(folder) | settings["lists"], split, folder)
        paths = task_files(root / "tasks", names)
    first = SCORED_INSTANCES if split == "test" else None
    sizes = {}

    def lines() -> Iterator[dict[str, Any]]:
        cap, seed, encoding = settings["cap"], settings["seed"], settings.get("encoding")
        for task in read_tasks(paths, first=first, cap=cap, seed=seed, encoding=encoding):
            sizes[task.name] = len(task.instances)
            yield vars(task)

    write_lines(context.folder / _FILE, lines())
    return {
        "tasks": len(sizes),
        "instances": sum(sizes.values()),
        "is_capped": bool(settings["cap"]),
    }


def load_tasks(folder: Path) -> list[Task]:
    """What `prepare_instances` wrote."""
    return [Task(**line) for line in read_lines(folder / _FILE)]


def _read_object(path: Path, encoding: str | None) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path, encoding), parse_constant=lambda _: None)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {error.lineno}: broken JSON ({error.msg}). Fix it."
        ) from None
    except RecursionError:
        content = None
    about: dict[str, Any] = _respelled(path, content if isinstance(content, dict) else {}, _KEYS)
    for key in _LISTS:
        if isinstance(about.get(key), list):
            about[key] = [_respelled(path, item, _INNER_KEYS) for item in about[key]]
    instances = about.get("Instances")
    if not instances or not isinstance(instances, list):
        raise UserError(f"{path} is no task. It needs 'Definition' and a list of 'Instances'.")
    return about


def _respelled(path: Path, given: Any, keys: dict[str, str]) -> Any:
    """Most keys are optional, so one that is spelled otherwise would be missed without a word."""
    if not isinstance(given, dict) or given.keys() <= set(keys.values()):
        return given
    known = {keys.get(plain_name(key), key): value for key, value in given.items()}
    if len(known) < len(given):
        raise UserError(f"{path}: one of its keys is there in two spellings. Keep one.")
    return known


def _instance(path: Path, place: int, written: Any) -> dict[str, Any]:
    fields = written if isinstance(written, dict) else {}
    output = fields.get("output")
    references = [output] if isinstance(output, str) else output
    texts = [fields.get("input"), *references] if isinstance(references, list) else []
    if len(texts) < 2 or not all(isinstance(text, str) for text in texts):
        raise UserError(
            f"{path}, instance {place + 1}: it needs a text as 'input', and a list of one or more "
            "texts as 'output'. Put numbers in quotes."
        )
    # Early releases of the collection have no ids.
    name = f"{path.stem}-{place}" if fields.get("id") is None else str(fields["id"])
    return {**fields, "id": name, "output": references}


def _check_characters(path: Path, task: Task) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    try:
        json.dumps(vars(task), ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        text = error.object[max(0, error.start - 30) : error.end]
        raise UserError(f"{path}: {text!a} ends in half a character. Fix it.") from None


def _check_instructions(path: Path, task: Task) -> None:
    definition = task.about.get("Definition")
    first = definition[0] if definition and isinstance(definition, list) else definition
    if not isinstance(first, str):
        raise UserError(f"{path}: add 'Definition', a text or a list of texts.")
    for kind in ("Positive", "Negative"):
        if not isinstance(task.about.get(f"{kind} Examples") or [], list):
            raise UserError(f"{path}: '{kind} Examples' must be a list. Put it in [ ].")
        for number, example in enumerate(task.examples(kind), 1):
            fields = {"explanation": "", **example} if isinstance(example, dict) else {}
            names = ("input", "output", "explanation")
            if not all(isinstance(fields.get(name), str) for name in names):
                message = "'input', 'output' and any 'explanation' must each be one text."
                raise UserError(f"{path}, {kind.lower()} example {number}: {message}")


def texts_of(folder: Path, _: str) -> list[list[str]]:
    """Without the instructions, which all of a task's instances share."""
    return [[item["input"], *item["output"]] for _, item in items_of(load_tasks(folder))]


def describe(rows: Any, _: str, run: Path, prepared: Path) -> Any:
    if "id" not in rows:  # The validation loss, of other instances.
        return rows
    answers = [line["prediction"] for line in read_lines(run / "predictions.jsonl")]
    if not (prepared / _FILE).exists():  # `makelm gc` may have freed it.
        return rows.assign(prediction=answers)
    items = [item for _, item in items_of(load_tasks(prepared))]
    texts, references = ([item[name] for item in items] for name in ("input", "output"))
    return rows.assign(text=texts, references=references, prediction=answers)
