"""Resolves the datasets, tokenizers, models and plug-ins that an entry names into inputs."""

import os
import platform
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from makelm.config.datasets import NOMINAL_TOKEN_BYTES, Dataset, Filter
from makelm.config.document import Address
from makelm.config.training import Training
from makelm.errors import UserError, suggest
from makelm.planning.builder import Builder
from makelm.planning.cleaning import add_cleaning
from makelm.planning.corpus_files import corpus_format, list_corpus_files
from makelm.planning.example_sets import Survey, with_examples
from makelm.planning.fan_out import Config
from makelm.planning.model_checks import enforce
from makelm.planning.model_files import LISTINGS
from makelm.planning.runs import Model, in_arm, split_arm
from makelm.planning.steps import Input, Local, Requirement, StepType, Stored
from makelm.plugins import defines, modules_beside
from makelm.registry import plugin_reference


def download_step_type(name: str, function: str, rule: str, version: int = 1) -> StepType:
    return StepType(name, "download", version, function, rule, light=True, subfolder="files")


URL = download_step_type("url", "makelm.data.download.url:download_url", "download_url")
HUB_CORPUS = download_step_type(
    "hub_corpus", "makelm.data.download.hub_dataset:download_corpus", "download_dataset"
)
HUB_FILES = StepType(
    "hub_files", "download", 1, "makelm.data.download.hub_files:download_files",
    "download_dataset", light=True,
)  # fmt: skip
PYTHON_DOCS = download_step_type(
    "python_docs", "makelm.data.corpus.python_docs:write_python_docs", "download_dataset"
)
HUB_MODEL = download_step_type(
    "hub_model", "makelm.data.download.hub_model:download_model", "download_model"
)
HUB_TOKENIZER = download_step_type(
    "hub_tokenizer", "makelm.data.download.hub_model:download_tokenizer", "download_model"
)
NGC_MODEL = download_step_type(
    "ngc_model", "makelm.data.download.ngc:download_model", "download_model"
)

_NEEDS_NO_CODE = "makelm.planning.model_files:needs_no_code"
_NGC_NAME = re.compile(r"ngc://(?P<model>\w[\w.-]*(/\w[\w.-]*){1,2})(:(?P<version>\w[\w.+-]*))?")
_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?")


def existing_path(builder: Builder, written: str, place: str) -> Path:
    try:
        path = builder.document.resolve(written)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    if os.path.exists(path):  # noqa: PTH110 (unlike Path.exists, it takes an overlong name)
        return path
    missing = next(part for part in (path, *path.parents) if os.path.exists(part.parent))  # noqa: PTH110
    siblings = [other.name for other in missing.parent.iterdir()] if missing.parent.is_dir() else []
    hint = suggest(missing.name, siblings)
    if not hint.startswith("Did you mean"):
        hint = "Relative paths start at the study file's folder."
    raise UserError(f"{place}: {path} doesn't exist. {hint}")


def find_dataset(builder: Builder, config: Config[Any], field: Address, name: str) -> Dataset:
    if name not in builder.study.datasets:
        hint = suggest(name, builder.study.datasets)
        raise config.error(field, f"'{name}' is not under 'datasets'. {hint}")
    return builder.study.datasets[name]


def dataset_place(builder: Builder, name: str, field: str = "path") -> str:
    return builder.document.place(("datasets", name, field))


def dataset_notes(builder: Builder, names: list[str]) -> list[str]:
    notes = (builder.study.datasets[name].note for name in names)
    return list(dict.fromkeys(note for note in notes if note))


def url_input(builder: Builder, name: str) -> Stored:
    dataset = builder.study.datasets[name]
    return builder.add(
        URL, name, {"url": dataset.url, "sha256": str(dataset.sha256).lower()}
    ).output()


def corpus_input(builder: Builder, config: Config[Any], field: Address, name: str) -> Input:
    """The text of a dataset: local files, or the step that fetches it."""
    dataset = find_dataset(builder, config, field, name)
    if dataset.url:
        return url_input(builder, name)
    if dataset.builtin:
        return builder.add(PYTHON_DOCS, name, {"python": platform.python_version()}).output()
    if dataset.hf:
        fields = {"subset", "revision", "split", "text_column", "max_documents"}
        settings = {"repo": dataset.hf, **dataset.model_dump(include=fields)}
        if dataset.files or dataset.max_tokens:
            max_bytes = dataset.max_tokens and int(dataset.max_tokens * NOMINAL_TOKEN_BYTES)
            limits = {"files": dataset.files, "max_bytes": max_bytes}
            return builder.add(HUB_FILES, name, settings | limits).output("files")
        return builder.add(HUB_CORPUS, name, settings).output()
    if dataset.path is None:
        raise config.error(
            field, f"'{name}' holds token ids, and text is needed here. Use its text."
        )
    return local_input(
        builder, dataset.path, dataset_place(builder, name), list_corpus_files, corpus_format
    )


def local_input(
    builder: Builder,
    written: str,
    place: str,
    list_files: Callable[[Path], list[Path]] | None = None,
    tag: Callable[[Path], str] | None = None,
) -> Local:
    """A file, or those that `list_files` finds in a folder. For `tag` see `ContentCache.local`."""
    request = ("local", written, list_files, tag)
    if request not in builder.memo:
        path = existing_path(builder, written, place)
        try:
            files = list_files(path) if list_files else None
            builder.memo[request] = builder.content.local(path, files, tag)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
    source: Local = builder.memo[request]
    return source


def by_suffix(path: Path) -> str:
    """A `tag` for files whose ending alone decides how they are read."""
    return path.suffix.lower()


def plugin_inputs(builder: Builder, config: Config[Any]) -> dict[str, Input]:
    """The files of a user's own optimizer, schedule and objective, under those roles."""
    settings: Training = config.settings
    inputs: dict[str, Input] = {}
    for role, plugin in (
        ("optimizer", settings.optimizer.plugin),
        ("schedule", settings.schedule.plugin),
        ("objective", plugin_reference(config.entry.raw.get("objective"))),
    ):
        if plugin:
            inputs |= code_inputs(builder, *plugin, role, config.place(role))
    return inputs


def code_inputs(builder: Builder, file: str, name: str, role: str, place: str) -> dict[str, Local]:
    """A user's file that defines `name`, and the modules that it imports from beside it."""
    source = local_input(builder, file, place)
    try:
        defines(Path(source.root), name)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    return {role: source, **module_inputs(builder, source, role, place)}


def module_inputs(builder: Builder, script: Local, role: str, place: str) -> dict[str, Local]:
    """The modules that a user's script imports from beside it, if there are any."""
    if (request := ("modules", script.root)) not in builder.memo:
        path = Path(script.root)
        try:
            modules = builder.content.local(path.parent, modules_beside(path))
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        if modules.files:  # So that their pins are relative if the script's is.
            builder.document.resolve(str(Path(builder.document.spell(path)).parent))
        builder.memo[request] = replace(modules, listing="modules")
    return {f"modules.{role}": builder.memo[request]} if builder.memo[request].files else {}


def tokenizer_input(builder: Builder, config: Config[Any], field: Address, written: str) -> Input:
    """A folder, or a name on the hub with or without `hf://`."""
    if written.startswith("hf://") or not _looks_like_path(builder, written):
        return hub_input(builder, config, field, written, HUB_TOKENIZER)
    return _folder_input(builder, written, config.place(*field), "tokenizer")


def find_models(builder: Builder, config: Config[Any], field: Address, written: str) -> list[Model]:
    """What a model's name stands for: one model, or an entry's, one for each arm and seed."""
    name, _, part = written.partition("/")
    is_trusted = written in builder.study.trust_remote_code
    if written.startswith("hf://"):
        code = {"with_code": True} if is_trusted else {}
        return [Model(written, hub_input(builder, config, field, written, HUB_MODEL, **code))]
    if match := _NGC_NAME.fullmatch(written):
        return [Model(written, builder.add(NGC_MODEL, written, match.groupdict()).output())]
    if "://" in written:
        hint = "Write hf://namespace/name or ngc://org/[team/]name[:version]."
        raise config.error(field, f"'{written}' names no model that can be fetched. {hint}")
    if name in builder.entries and builder.entries[name].section != "evaluate":
        plain, levels = split_arm(written)
        models = builder.models_of(name)
        try:
            models = in_arm(models, lambda model: model.arm, levels)
        except UserError as error:
            raise config.error(field, f"'{name}': {error}") from None
        return _entry_models(models, config, field, plain.partition("/")[2])
    if _looks_like_path(builder, written):
        listing, place = "code" if is_trusted else "model", config.place(*field)
        source = _folder_input(builder, written, place, listing)
        if not is_trusted:
            enforce(Requirement("model", _NEEDS_NO_CODE, f"{place}: {written}"), Path(source.root))
        return [Model(written, source)]
    makers = [name for name, entry in builder.entries.items() if entry.section != "evaluate"]
    hint = f"If it is on the hub, write hf://{written}." if part else suggest(written, makers)
    raise config.error(
        field, f"'{written}' is no pretrain or finetune entry, and no folder. {hint}"
    )


def listed_models(builder: Builder, config: Config[Any]) -> list[Model]:
    """Every model that the configuration's `models` stands for."""
    return [
        model
        for index, written in enumerate(config.settings.models)
        for model in find_models(builder, config, ("models", index), written)
    ]


def model_requirement(config: Config[Any], model: Model, field: str, length: int) -> Requirement:
    """That the input `model` is a usable model which takes the `length` that `field` sets."""
    place = f"{config.place(field)}: {model.name}"
    return Requirement("model", "makelm.planning.model_checks:is_model", place, {"length": length})


def _entry_models(
    models: list[Model], config: Config[Any], field: Address, part: str
) -> list[Model]:
    finals = [model for model in models if model.snapshot is None]
    tasks = {model.task for model in finals if model.task}
    if part == "snapshots" and len(finals) < len(models):
        return [
            replace(model, arm={**model.arm, "pretrain_step": model.snapshot or "final"})
            for model in models
        ]
    if part and part not in tasks:
        parts = [*tasks, *(["snapshots"] if len(finals) < len(models) else [])]
        raise config.error(field, f"the entry has no '{part}'. {suggest(part, parts)}")
    if part:
        return [
            replace(model, name=f"{model.name}/{part}") for model in finals if model.task == part
        ]
    if len(tasks) > 1:
        return [replace(model, name=f"{model.name}/{model.task}") for model in finals]
    return finals


def _looks_like_path(builder: Builder, written: str) -> bool:
    if written.startswith(("/", ".", "~")) or not _HUB_NAME.fullmatch(written):
        return True
    return builder.document.resolve(written).exists()


def hub_input(
    builder: Builder,
    config: Config[Any],
    field: Address,
    written: str,
    kind: StepType,
    **settings: Any,
) -> Stored:
    match = _HUB_NAME.fullmatch(written.removeprefix("hf://"))
    if not match:
        raise config.error(
            field, f"'{written}' is no hub name. Write hf://namespace/name[@revision]."
        )
    return builder.add(kind, written, match.groupdict() | settings).output()


def _folder_input(builder: Builder, written: str, place: str, listing: str) -> Local:
    return replace(local_input(builder, written, place, LISTINGS[listing]), listing=listing)


def cleaned_corpus(
    builder: Builder, config: Config[Any], field: Address, name: str
) -> tuple[Input, dict[str, Any]]:
    """A dataset's text after its filters and MinHash, and the settings by which to read it."""
    dataset = find_dataset(builder, config, field, name)
    text = corpus_input(builder, config, field, name)
    filters: list[tuple[Filter, Mapping[str, Input]]] = []
    for index, one in enumerate(dataset.filters):
        address = ("datasets", name, "filters", index)
        if one.plugin:
            place = builder.document.place(address)
            filters.append((one, code_inputs(builder, *one.plugin, "code", place)))
        elif one.kind != "decontaminate":
            filters.append((one, {}))
        elif not isinstance(builder, Survey):
            filters.append(with_examples(builder, one, address))
    return add_cleaning(builder, name, dataset, text, filters)


def corpus_with_reading(
    builder: Builder, config: Config[Any], field: Address, name: str
) -> tuple[Input, dict[str, Any]]:
    """As `cleaned_corpus`, for the steps that also remove exact copies."""
    corpus, reading = cleaned_corpus(builder, config, field, name)
    return corpus, reading | {"deduplicate": builder.study.datasets[name].deduplicate is True}
