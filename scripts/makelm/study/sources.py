"""Resolves the datasets, tokenizers, models and plug-ins that an entry names into inputs."""

import os
import platform
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from makelm.errors import UserError, suggest
from makelm.plugins import defines
from makelm.study.builder import Builder
from makelm.study.checks import BASE_LINK, TOKENIZER_FILES, is_adapter
from makelm.study.corpus_files import corpus_format, list_corpus_files
from makelm.study.datasets import Dataset
from makelm.study.document import Address
from makelm.study.fan_out import Cell
from makelm.study.runs import Model
from makelm.study.steps import Input, Kind, Local, Requirement, Stored
from makelm.study.training import Training


def download_kind(name: str, function: str, rule: str, version: int = 1) -> Kind:
    return Kind(
        name, "download", version, f"makelm.data.{function}", rule, light=True, subfolder="files"
    )


URL = download_kind("url", "download.url:download_url", "download_url")
HUB_CORPUS = download_kind("hub_corpus", "download.hub_dataset:download_corpus", "download_dataset")
PYTHON_DOCS = download_kind(
    "python_docs", "corpus.python_docs:write_python_docs", "download_dataset"
)
HUB_MODEL = download_kind("hub_model", "download.hub_model:download_model", "download_model")
HUB_TOKENIZER = download_kind(
    "hub_tokenizer", "download.hub_model:download_tokenizer", "download_model"
)
NGC_MODEL = download_kind("ngc_model", "download.ngc:download_model", "download_model")

_NGC_NAME = re.compile(r"ngc://(?P<model>\w[\w.-]*(/\w[\w.-]*){1,2})(:(?P<version>\w[\w.+-]*))?")
_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?")
_SMALL_MODEL_FILES = (".json", ".txt", ".model", ".jinja")


def existing_path(builder: Builder, written: str, place: str) -> Path:
    try:
        path = builder.document.resolve(written)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    if os.path.exists(path):  # noqa: PTH110 (unlike Path.exists, it takes an overlong name)
        return path
    missing = next(part for part in (path, *path.parents) if os.path.exists(part.parent))  # noqa: PTH110
    siblings = [other.name for other in missing.parent.iterdir()] if missing.parent.is_dir() else []
    cure = suggest(missing.name, siblings)
    if not cure.startswith("Did you mean"):
        cure = "Relative paths start at the study file's folder."
    raise UserError(f"{place}: {path} doesn't exist. {cure}")


def find_dataset(builder: Builder, cell: Cell[Any], field: Address, name: str) -> Dataset:
    if name not in builder.study.datasets:
        cure = suggest(name, builder.study.datasets)
        raise cell.error(field, f"'{name}' is not under 'datasets'. {cure}")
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


def corpus_input(builder: Builder, cell: Cell[Any], field: Address, name: str) -> Input:
    """The text of a dataset: local files, or the step that fetches it."""
    dataset = find_dataset(builder, cell, field, name)
    if dataset.url:
        return url_input(builder, name)
    if dataset.builtin:
        return builder.add(PYTHON_DOCS, name, {"python": platform.python_version()}).output()
    if dataset.hf:
        fields = {"subset", "revision", "split", "text_column", "max_documents"}
        settings = {"repo": dataset.hf, **dataset.model_dump(include=fields)}
        return builder.add(HUB_CORPUS, name, settings).output()
    if dataset.path is None:
        raise cell.error(field, f"'{name}' holds token ids, and text is needed here. Use its text.")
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


def plugin_inputs(builder: Builder, cell: Cell[Any]) -> dict[str, Input]:
    """The files of a user's own optimizer and schedule, under those two roles."""
    settings: Training = cell.settings
    inputs: dict[str, Input] = {}
    for role, plugin in (
        ("optimizer", settings.optimizer.plugin),
        ("schedule", settings.schedule.plugin),
    ):
        if plugin:
            source = inputs[role] = local_input(builder, plugin[0], cell.place(role))
            try:
                defines(Path(source.root), plugin[1])
            except UserError as error:
                raise cell.error(role, str(error)) from None
    return inputs


def tokenizer_input(builder: Builder, cell: Cell[Any], field: Address, written: str) -> Input:
    """A folder, or a name on the hub with or without `hf://`."""
    if written.startswith("hf://") or not _looks_like_path(builder, written):
        return hub_input(builder, cell, field, written, HUB_TOKENIZER)
    return local_input(builder, written, cell.place(*field), _tokenizer_files)


def find_models(builder: Builder, cell: Cell[Any], field: Address, written: str) -> list[Model]:
    """What a model's name stands for: one model, or an entry's, one for each arm and seed."""
    name, _, part = written.partition("/")
    if written.startswith("hf://"):
        return [Model(written, hub_input(builder, cell, field, written, HUB_MODEL))]
    if match := _NGC_NAME.fullmatch(written):
        return [Model(written, builder.add(NGC_MODEL, written, match.groupdict()).output())]
    if "://" in written:
        cure = "Write hf://namespace/name or ngc://org/[team/]name[:version]."
        raise cell.error(field, f"'{written}' names no model that can be fetched. {cure}")
    if name in builder.entries and builder.entries[name].section != "evaluate":
        return _entry_models(builder.models_of(name), cell, field, part)
    if _looks_like_path(builder, written):
        return [Model(written, local_input(builder, written, cell.place(*field), _model_files))]
    makers = [name for name, entry in builder.entries.items() if entry.section != "evaluate"]
    cure = f"If it is on the hub, write hf://{written}." if part else suggest(written, makers)
    raise cell.error(field, f"'{written}' is no pretrain or finetune entry, and no folder. {cure}")


def listed_models(builder: Builder, cell: Cell[Any]) -> list[Model]:
    """Every model that the cell's `models` stands for."""
    return [
        model
        for index, written in enumerate(cell.settings.models)
        for model in find_models(builder, cell, ("models", index), written)
    ]


def model_requirement(cell: Cell[Any], model: Model, field: str, length: int) -> Requirement:
    """That the input `model` is a usable model which takes the `length` that `field` sets."""
    place = f"{cell.place(field)}: {model.name}"
    return Requirement("model", "makelm.study.checks:is_model", place, {"length": length})


def _entry_models(models: list[Model], cell: Cell[Any], field: Address, part: str) -> list[Model]:
    finals = [model for model in models if model.snapshot is None]
    tasks = {model.task for model in finals if model.task}
    if part == "snapshots" and len(finals) < len(models):
        return [
            replace(model, arm={**model.arm, "pretrain_step": model.snapshot or "final"})
            for model in models
        ]
    if part and part not in tasks:
        parts = [*tasks, *(["snapshots"] if len(finals) < len(models) else [])]
        raise cell.error(field, f"the entry has no '{part}'. {suggest(part, parts)}")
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
    builder: Builder, cell: Cell[Any], field: Address, written: str, kind: Kind
) -> Stored:
    match = _HUB_NAME.fullmatch(written.removeprefix("hf://"))
    if not match:
        raise cell.error(
            field, f"'{written}' is no hub name. Write hf://namespace/name[@revision]."
        )
    return builder.add(kind, written, match.groupdict()).output()


def _files_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise UserError(f"{folder} is a file. Give the folder that holds it.")
    return sorted(path for path in folder.iterdir() if path.is_file() and path.name[0] != ".")


def _tokenizer_files(folder: Path) -> list[Path]:
    others = (
        "config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
    )
    names = (*TOKENIZER_FILES, *others, "merges.txt")
    return [path for path in _files_in(folder) if path.name in names]


def _model_files(folder: Path) -> list[Path]:
    files = [
        path
        for path in _files_in(folder)
        if path.suffix in (*_SMALL_MODEL_FILES, ".safetensors") or path.match("pytorch_model*.bin")
    ]
    # A VAE's halves, and the model that an adapter sits on.
    names = ("decoder", "encoder", *([BASE_LINK] if is_adapter(folder) else []))
    parts = [folder / name for name in names if (folder / name).is_dir()]
    return files + [path for part in parts for path in _model_files(part)]
