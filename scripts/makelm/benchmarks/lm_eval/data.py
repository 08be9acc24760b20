"""Builds a task of the harness: first to download its data, and later from that download alone.

The harness has no step of its own for fetching. Its tasks call `datasets.load_dataset`, so the
download records what each call returns, and scoring answers the same calls from the record.
"""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
from jinja2 import TemplateError

from makelm.benchmarks.lm_eval.spec import INSTALL, harness_version
from makelm.data.download.hub import hub_errors, pinned_commit
from makelm.errors import UserError, name_some, suggest
from makelm.overrides import overridden
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext

_LOAD_DATASET = datasets.load_dataset
_loaders: list[Callable[..., Any]] = []


def download_task(context: StepContext) -> dict[str, Any]:
    name, revisions = context.settings["task"], {}
    own = context.paths.get("include")

    def fetch(path: str, *arguments: Any, **options: Any) -> Any:
        saved = context.folder / _record_name(path, arguments, options)
        if not saved.exists():
            options["cache_dir"] = str(context.scratch)
            _refuse_unkeyed_files(own, path, options)
            with ExitStack() as stack:
                if path.count("/") == 1 and not Path(path).exists():
                    source = {"repo": path, "revision": options.get("revision")}
                    commit = pinned_commit(replace(context, settings=source), "dataset")
                    options["revision"] = revisions[path] = commit
                    stack.enter_context(hub_errors("dataset", path, commit))
                _LOAD_DATASET(path, *arguments, **options).save_to_disk(str(saved))
        return datasets.load_from_disk(str(saved), keep_in_memory=True)

    with _building(context, fetch):
        manager = _find_task(name, own)
        loaded = manager.load([name])
    _refuse_what_cannot_be_scored(name, loaded)
    root = _built_in_tasks()
    entries = (manager.task_index.get(one) for one in (*loaded["tasks"], *loaded["groups"]))
    files = [one.yaml_path for one in entries if one and one.yaml_path]
    # Reading all of the harness's task files takes longer than scoring many a task.
    folders = {file.relative_to(root).parts[0] for file in files if file.is_relative_to(root)}
    return {"revisions": revisions, "folders": sorted(folders)}


@contextmanager
def stored_task(context: StepContext) -> Iterator[dict[str, Any]]:
    """The harness's tasks and groups, by name. They may load data for as long as they run."""

    def recall(path: str, *arguments: Any, **options: Any) -> Any:
        saved = context.paths["data"] / _record_name(path, arguments, options)
        if not saved.exists():
            raise UserError(f"{context.settings['task']} loads {path} only as it runs, offline.")
        return datasets.load_from_disk(str(saved), keep_in_memory=True)

    with _building(context, recall):
        from lm_eval.tasks import TaskManager

        folders = [_built_in_tasks() / name for name in context.input_results["data"]["folders"]]
        folders += [context.paths["include"]] if "include" in context.paths else []
        manager = TaskManager(include_path=folders, include_defaults=False)
        yield manager.load([context.settings["task"]])


@contextmanager
def _building(context: StepContext, loader: Callable[..., Any]) -> Iterator[None]:
    name, planned, here = context.settings["task"], context.settings["harness"], harness_version()
    if here != planned:
        hint = f"Install lm-eval=={planned} where the jobs run." if here else INSTALL
        raise UserError(f"the study was planned with the harness {planned}, not {here}. {hint}")
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    _loaders.append(loader)
    try:
        with (
            overridden(datasets, "load_dataset", _load_dataset),
            overridden(sys, "dont_write_bytecode", True),
            # So that a task file's relative paths start at its own folder.
            chdir(context.paths.get("include", context.scratch)),
        ):
            yield
    except (
        ImportError,
        LookupError,
        TypeError,
        ValueError,
        FileNotFoundError,
        TemplateError,
    ) as error:
        raise UserError(f"the harness failed on {name}: {type(error).__name__}: {error}") from error
    except AssertionError as error:
        hint = "It does so for a choice that is empty, or longer than 'max_length'."
        raise UserError(f"the harness refuses {name}. {str(error) or hint}") from error
    finally:
        _loaders.pop()


def _load_dataset(*arguments: Any, **options: Any) -> Any:
    """A task's module may import this by name, and keep it beyond the step."""
    return (_loaders[-1] if _loaders else _LOAD_DATASET)(*arguments, **options)


def _record_name(path: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> str:
    return digest_of(json.dumps([path, arguments, options], sort_keys=True, default=str))


def _built_in_tasks() -> Path:
    import lm_eval.tasks

    return Path(lm_eval.tasks.__file__).parent


def _find_task(name: str, own: Path | None) -> Any:
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=own, include_defaults=False)
    if name not in manager.all_subtasks:
        manager = TaskManager(include_path=own)
    if name not in manager.all_tasks:
        hint = suggest(name, manager.all_tasks)
        hint = hint if hint.startswith("Did") else "'lm_eval ls tasks' lists them."
        raise UserError(f"the harness has no task '{name}', or can't parse its file. {hint}")
    return manager


def _refuse_unkeyed_files(own: Path | None, path: str, options: dict[str, Any]) -> None:
    """A change to a file outside `include_path` would leave old scores in place."""

    def flat(value: Any) -> list[str]:
        if isinstance(value, dict | list | tuple):
            items = value.values() if isinstance(value, dict) else value
            return [name for item in items for name in flat(item)]
        return [str(value)] if value else []

    for name in flat([path, options.get("data_files"), options.get("data_dir")]) if own else ():
        if own and "://" not in name and not Path(name).resolve().is_relative_to(own.resolve()):
            raise UserError(f"{name} lies outside 'include_path'. Move it into {own}.")


def _refuse_what_cannot_be_scored(name: str, loaded: dict[str, Any]) -> None:
    group, tasks = loaded["groups"].get(name), loaded["tasks"]
    if name not in tasks and not (group and group.has_aggregation):
        raise UserError(f"'{name}' has no score of its own. List its tasks: {name_some([*tasks])}.")
    for own_name, task in tasks.items():
        if getattr(task, "UNSAFE_CODE", False):
            hint = "Run it with the harness itself, in a sandbox."
            raise UserError(f"{own_name} executes the code that a model writes. {hint}")
