"""Fills a step's folder with the files of its twin, as hard links where the disk has them.

Twins may differ in what doesn't shape the model. An amendment then makes up for the difference.

Keys hash the settings as they always have, so this serves only to find a step's twins.
"""

import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path, PurePath
from typing import Any

from makelm.errors import UserError
from makelm.files import read_json, write_json
from makelm.planning.architectures import architecture_of
from makelm.planning.content import checksum
from makelm.planning.model_checks import ADAPTER_CONFIG, BASE_LINK, read_config
from makelm.planning.model_files import is_template, tokenizer_files
from makelm.planning.pretraining import DEFAULT_POSITIONS
from makelm.planning.step_types import step_type_named
from makelm.planning.steps import Step, digest_of
from makelm.store.builds import Build
from makelm.store.context import StepContext
from makelm.store.manifest import Manifest, output_digest
from makelm.store.store import HISTORY, IDS, ROW_LOSSES

Inputs = dict[str, dict[str, Any]]
"""As a manifest records them."""
Values = dict[str, Any]

_INIT_STD = 0.02


def can_be_linked(twin: Build) -> bool:
    """Whether its files are all there, and it links to nothing but the base of its adapter."""
    manifest = twin.manifest
    if output_digest(manifest.outputs, manifest.result) != manifest.digest:
        return False
    if "tuning" in manifest.inputs:  # It only scores answers, and links to the tuned model.
        return False
    paths = ((twin.folder / name, listed["bytes"]) for name, listed in manifest.outputs.items())
    return all(path.is_file() and path.stat().st_size == size for path, size in paths)


def link_outputs(twin: Build, folder: Path) -> None:
    for name in twin.manifest.outputs:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(twin.folder / name, folder / name)
        except OSError:
            shutil.copyfile(twin.folder / name, folder / name)
    for name in (HISTORY, ROW_LOSSES, IDS):
        if (twin.folder / name).exists():
            shutil.copyfile(twin.folder / name, folder / name)


def point_adapters_at_base(twin: Manifest, context: StepContext) -> dict[str, dict[str, Any]]:
    """The twin's own base may be cleaned away. Lists the outputs that changed."""
    changed = {}
    for name in twin.outputs:
        path = context.folder / name
        if path.name != ADAPTER_CONFIG:
            continue
        start = context.paths["model"].resolve()
        is_stored = start.is_relative_to(context.workdir)
        target = os.path.relpath(start, path.parent.resolve()) if is_stored else start
        path.with_name(BASE_LINK).symlink_to(target)
        config = read_json(path)
        named = config["base_model_name_or_path"]
        if Path(named).is_absolute() and named != str(start):
            # As a new file, so the twin's stays as it is.
            write_json(path, config | {"base_model_name_or_path": str(start)})
            changed[name] = {"bytes": path.stat().st_size, "checksum": checksum(path)}
    return changed


def amendment(step: Step, context: StepContext, inputs: Inputs, twin: Manifest) -> str | None:
    """The function, if one is needed, that takes the context and the twin's result once its files
    are linked. It returns the step's result, or None if the step must run after all. It must
    replace files, never write into them."""

    def differs(role: str) -> bool:
        return bool(inputs[role]["digest"] != twin.inputs[role]["digest"])

    reuse, now, had = step.kind.reuse, step.keyed_settings, twin.keyed_settings
    changed = [name for name in reuse.settings if now.get(name) != had.get(name)]
    if changed or any(map(differs, reuse.roles)):
        return reuse.amend
    if twin.stage == "pretrain" and twin.status == "ok" and "tokenizer" in inputs:
        folder = context.paths["tokenizer"]
        own = (str(path.relative_to(folder)) for path in tokenizer_files(folder))
        saved = ("/".join(PurePath(name).parts[1:]) for name in twin.outputs)
        if differs("tokenizer") and any(map(is_template, (*own, *saved))):
            return "makelm.models.folders:save_templates"
    return None


def likeness(kind: str, version: int, settings: Values, roles: Collection[str]) -> str:
    """The same for steps that may be twins. `same_settings` has the last word."""
    step_type = step_type_named(kind)
    apart = (*step_type.reuse.model_defaults, *step_type.reuse.settings)
    resolved = {name: value for name, value in settings.items() if name not in apart}
    if step_type.stage == "pretrain" and not {"model", "encoder", "decoder"} & set(roles):
        resolved["model"] = _without_defaults(settings["model"], settings.get("sequence_length", 0))
    return digest_of([kind, version, resolved])


def same_settings(step: Step, twin: Manifest, model: Path | None) -> bool:
    """For two of one likeness that start from the same `model`. If that is not at hand yet,
    whether they may be the same."""
    for name in step.kind.reuse.model_defaults:
        values = {step.keyed_settings.get(name), twin.keyed_settings.get(name)}
        if len(values) == 1:
            continue
        if None not in values:
            return False
        if name == "max_length":  # The result has the length that was used.
            if step.keyed_settings.get(name, 0) != twin.result.get(name):
                return False
        elif model and values != {None, _own_dropout(model)}:
            return False
    return True


def _without_defaults(model: Values, sequence_length: int) -> Values:
    defaults: Values = {"max_positions": max(DEFAULT_POSITIONS, sequence_length)}
    rates = architecture_of(model.get("type")).dropout
    if rates and not model.keys() & {"config", "decoder_config"}:
        defaults |= {
            "dropout": max(rates.values()),
            "init_std": _INIT_STD,
            "kv_heads": model.get("heads"),
        }
    return {name: value for name, value in model.items() if defaults.get(name) != value}


def _own_dropout(model: Path) -> float | None:
    """The model's one rate. Only of known types, since a config may leave out some of its own."""
    try:
        config = read_config(model)
    except UserError:
        return None
    if not (usual := architecture_of(config.get("model_type")).dropout):
        return None
    rates = {
        value
        for name, value in {**usual, **config}.items()
        if re.search("dropout|pdrop", name) and type(value) in (int, float)
    }
    return rates.pop() if len(rates) == 1 else None
