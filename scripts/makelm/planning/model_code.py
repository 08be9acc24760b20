"""Which models' folders have code of their own, and whether it may run: only if it is in a key."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from makelm.errors import UserError
from makelm.planning.architectures import built_in_types, transformers_types
from makelm.plugins import blaming, modules_beside

PLUGIN_MODULE = "modeling_plugin"
"""In the folder of a model that a plug-in made."""
OPT_IN = (
    "If you trust that code, list the model under the study's 'trust_remote_code', or give "
    "'makelm generate' --trust-remote-code."
)

_trusted: list[Path] = []


def own_classes(config: Mapping[str, Any]) -> dict[str, str]:
    """`module.Class` by the name of the `Auto...` class that it stands in for."""
    named = config.get("auto_map")
    pairs = named.items() if isinstance(named, dict) else ()
    return {auto: str(own) for auto, own in pairs if auto.startswith(("AutoModel", "AutoConfig"))}


def code_files(folder: Path, config: Mapping[str, Any]) -> list[Path]:
    modules = {own.rpartition(".")[0] for own in own_classes(config).values()}
    named = [path for path in folder.glob("*.py") if path.stem in modules]
    return sorted({*named, *(module for path in named for module in modules_beside(path))})


def is_plugin_model(config: Mapping[str, Any]) -> bool:
    return any(own.startswith(f"{PLUGIN_MODULE}.") for own in own_classes(config).values())


def refuse_without_code(config: Mapping[str, Any]) -> None:
    """Many models on the hub still carry the code that transformers has since taken in."""
    model_type, classes = config.get("model_type"), own_classes(config).values()
    is_other = classes and model_type not in built_in_types()
    known = transformers_types("CONFIG_MAPPING_NAMES") if is_other else ()
    if is_plugin_model(config) or (known and model_type not in known):
        if elsewhere := next((own for own in classes if "--" in own), None):
            hint = "Copy its files into the model's folder, and name them in 'auto_map'."
            raise UserError(f"the model's code, {elsewhere}, is in another repository. {hint}")
        raise UserError(f"the model needs code of its own, {min(classes)}. {OPT_IN}")


@contextmanager
def trusting(folders: Iterable[Path]) -> Iterator[None]:
    """Meanwhile, models in exactly these folders are loaded with their own code."""
    before = len(_trusted)
    _trusted.extend(folders)
    try:
        with blaming(folder / f"{PLUGIN_MODULE}.py" for folder in _trusted):
            yield
    finally:
        del _trusted[before:]


def is_trusted(folder: Path) -> bool:
    return folder in _trusted
