"""Which files of a model's or tokenizer's folder are read. Notes and a trainer's logs are not."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

from makelm.errors import UserError
from makelm.planning.model_checks import BASE_LINK, TOKENIZER_FILES, is_adapter, read_config
from makelm.planning.model_code import code_files, refuse_without_code

TEMPLATES_FOLDER = "additional_chat_templates"
TUNED_PROMPTS = "tuned_prompts.npy"

# All that a tokenizer class of `transformers` names as one of its files.
_VOCABULARY = re.compile(
    r"(.*vocab.*|merges|dict)\.(txt|json)|.*\.(model|spm|tokenizer)|bpe\.codes"
    r"|(tokenizer.*|special_tokens_map|added_tokens|config|tekken|normalizer|emoji|byte_maps"
    r"|word_shape|word_pronunciation)\.json"
)
_TEMPLATE = re.compile(rf"chat_template\.(jinja|json)|{TEMPLATES_FOLDER}/.*\.jinja")
_MODEL = re.compile(
    r".*\.safetensors|pytorch_model.*\.bin|.*(config.*|\.index|tuning)\.json|" + TUNED_PROMPTS
)
_PARTS = re.compile(rf"((encoder|decoder|{BASE_LINK})/)*")
# In the order in which they are loaded. A folder may hold the same weights in several forms.
_WEIGHT_FILES = ("model.safetensors", "model-*-of-*.safetensors", "*.safetensors")


def is_vocabulary(name: str) -> bool:
    """Whether the file has a say in how text becomes token ids."""
    return "/" not in name and bool(_VOCABULARY.fullmatch(name))


def is_template(name: str) -> bool:
    return bool(_TEMPLATE.fullmatch(name))


def is_tokenizer_file(name: str) -> bool:
    return is_vocabulary(name) or is_template(name)


def is_model_file(name: str) -> bool:
    """`name` is the path below the model's folder."""
    own = _PARTS.sub("", name, count=1)
    return is_tokenizer_file(own) or bool(_MODEL.fullmatch(own))


def is_model_file_or_code(name: str) -> bool:
    return is_model_file(name) or name.endswith(".py")


def was_always_hashed(listing: str, name: str) -> bool:
    """Release 0.1.0 read some files that it left out of its keys and pins."""
    if listing == "tokenizer":
        settings = ("config", "tokenizer_config", "special_tokens_map", "added_tokens")
        return name in (*TOKENIZER_FILES, "merges.txt", *(f"{stem}.json" for stem in settings))
    if listing == "model":
        path, suffixes = PurePath(name), (".json", ".txt", ".model", ".jinja", ".safetensors")
        is_listed = path.suffix in suffixes or path.match("pytorch_model*.bin")
        return is_listed and path.parent.name != TEMPLATES_FOLDER
    return listing != "modules"


def tokenizer_files(folder: Path) -> list[Path]:
    return _files_in(folder, is_tokenizer_file)


def model_files(folder: Path) -> list[Path]:
    # A VAE's halves, and the model that an adapter sits on.
    names = ("decoder", "encoder", *([BASE_LINK] if is_adapter(folder) else []))
    parts = [folder / name for name in names if (folder / name).is_dir()]
    own = _files_in(folder, is_model_file)
    return own + [path for part in parts for path in model_files(part)]


def needs_no_code(folder: Path) -> None:
    refuse_without_code(_config_if_any(folder))


def _config_if_any(folder: Path) -> dict[str, Any]:
    try:
        return read_config(folder)
    except UserError:
        return {}  # A VAE has none. For others, a later check says what is wrong.


LISTINGS: dict[str, Callable[[Path], list[Path]]] = {
    "model": model_files,
    "code": lambda folder: model_files(folder) + code_files(folder, _config_if_any(folder)),
    "tokenizer": tokenizer_files,
}


def _files_in(folder: Path, is_read: Callable[[str], bool]) -> list[Path]:
    if not folder.is_dir():
        raise UserError(f"{folder} is a file. Give the folder that holds it.")
    paths = [*sorted(folder.iterdir()), *sorted(folder.glob(f"{TEMPLATES_FOLDER}/*"))]
    visible = (path for path in paths if path.is_file() and path.name[0] != ".")
    return [path for path in visible if is_read(str(path.relative_to(folder)))]


def count_parameters(folder: Path) -> int:
    """From the headers of safetensors files. Pickled weights are taken to be fp32."""
    if is_adapter(folder) and (folder / BASE_LINK).is_dir():
        return count_parameters(folder / BASE_LINK)
    count = 0
    found = (list(folder.glob(pattern)) for pattern in _WEIGHT_FILES)
    for path in next(filter(None, found), []):
        with path.open("rb") as handle:
            length = min(int.from_bytes(handle.read(8), "little"), path.stat().st_size)
            header = json.loads(handle.read(length))
        header.pop("__metadata__", None)
        count += sum(math.prod(tensor["shape"]) for tensor in header.values())
    return count or sum(path.stat().st_size for path in folder.glob("pytorch_model*.bin")) // 4
