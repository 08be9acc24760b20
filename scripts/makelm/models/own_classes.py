"""Loads a model's own class, from a plug-in or a saved model. Its `own_code` has the files to save.

No `Auto...` class is asked, since one remembers an earlier step's code and writes to a cache.
"""

import logging
import tokenize
from pathlib import Path
from typing import Any

import transformers

from makelm.errors import UserError
from makelm.models import modeling_plugin
from makelm.planning import model_code
from makelm.planning.model_checks import read_config
from makelm.planning.model_code import PLUGIN_MODULE
from makelm.plugins import load_plugin, modules_beside

log = logging.getLogger(__name__)


def plugin_class(file: Path, name: str, auto_class: Any) -> Any:
    """`auto_class` is the one that it will be loaded by."""
    own = load_plugin(file, name)
    is_model = isinstance(own, type) and issubclass(own, transformers.PreTrainedModel)
    if not (is_model and own.config_class) or own.__module__.startswith("transformers."):
        hint = "Derive it from transformers.PreTrainedModel or a stock model, with a config_class."
        raise UserError(f"{file}: {name} is not a model class of your own. {hint}")
    # The file's own name is in no key.
    files = {"__plugin__.py": file}
    files |= {str(path.relative_to(file.parent)): path for path in modules_beside(file)}
    is_causal = auto_class is transformers.AutoModelForCausalLM
    lines = [Path(modeling_plugin.__file__).read_text(), "", f"export({name!r}, {is_causal}, {{"]
    for title, path in files.items():
        with tokenize.open(path) as source:
            lines += [f"    {title!r}: [", *(f"        {line!r}," for line in source), "    ],"]
    own.own_code = {f"{PLUGIN_MODULE}.py": "\n".join([*lines, "})", ""]).encode()}
    own._auto_class = own.config_class._auto_class = None  # Or transformers would save it too.
    own.own_auto_map = {
        "AutoConfig": f"{PLUGIN_MODULE}.{name}Config",
        auto_class.__name__: f"{PLUGIN_MODULE}.{name}",
        **{f"AutoModel{head}": f"{PLUGIN_MODULE}.{name}{head}" for head in modeling_plugin.HEADS},
    }
    return own


def class_for(auto_class: Any, folder: Path) -> Any:
    """The folder's own class in place of an `Auto...` class, where it has code that may run."""
    if issubclass(auto_class, transformers.PreTrainedModel):
        return auto_class
    try:
        config = read_config(folder)
        classes, role = model_code.own_classes(config), auto_class.__name__
        files = model_code.code_files(folder, config) if model_code.is_trusted(folder) else []
        if not files:
            model_code.refuse_without_code(config)
    except UserError as error:
        raise UserError(f"{folder}: {error}") from None
    if not files or (role == "AutoConfig" and role not in classes):
        if role in classes and role != "AutoConfig":
            log.warning(
                "Warning: %s: transformers' class runs in place of the model's own, %s. %s",
                folder, classes[role], model_code.OPT_IN,
            )  # fmt: skip
        return auto_class
    module, _, name = classes.get(role, "").rpartition(".")
    if (file := folder / f"{module}.py") not in files:
        raise UserError(f"{folder}: the model's own code has no class for {role}. Use another.")
    own = load_plugin(file, name)
    own.own_code = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    return own


def save_own_code(model: Any, folder: Path) -> None:
    for name, content in getattr(model, "own_code", {}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
