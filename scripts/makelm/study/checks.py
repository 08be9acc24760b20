"""Requirements on a model's or tokenizer's folder, judged from its small JSON files alone."""

from pathlib import Path
from typing import Any

from makelm.errors import UserError
from makelm.files import read_json
from makelm.plugins import load_function
from makelm.study.steps import Requirement

TOKENIZER_FILES = (
    "tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "tokenizer.model",
    "sentencepiece.bpe.model", "spm.model",
)  # fmt: skip
ADAPTER_CONFIG = "adapter_config.json"
BASE_CONFIG = "base_config.json"
"""An adapter's folder has this in place of config.json, which would pass it off as whole."""
BASE_LINK = "base"
"""In an adapter's folder, the link to the model beneath it."""
# These number positions from the padding id upwards, which costs two of them.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "roberta-prelayernorm", "mpnet")


def enforce(requirement: Requirement, path: Path) -> None:
    try:
        load_function(requirement.function)(path, **requirement.arguments)
    except UserError as error:
        raise UserError(f"{requirement.place}: {error}") from None


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").exists()


def read_config(folder: Path, name: str = "config.json") -> dict[str, Any]:
    if name == "config.json" and is_adapter(folder):
        if not (folder / BASE_CONFIG).is_file():
            cure = "Merge it into its base model with peft, and use that folder."
            raise UserError(f"it is an adapter that makelm didn't write. {cure}")
        name = BASE_CONFIG
    try:
        return dict(read_json(folder / name))
    except FileNotFoundError:
        raise UserError(f"the model has no {name}. Use a Hugging Face model folder.") from None
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder / name} is not a JSON object: {error}") from None


def position_offset(model_type: str) -> int:
    return 2 if model_type in _OFFSET_POSITIONS else 0


def has_tokenizer(folder: Path) -> None:
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        raise UserError("it has no tokenizer files, such as tokenizer.json or vocab.txt. Add them.")


def is_model(folder: Path, length: int | None = None) -> None:
    """Weights, a tokenizer, and room for `length` tokens."""
    config = read_config(folder)
    if not any(folder.glob("*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
        raise UserError("the model has no model.safetensors or pytorch_model.bin. Convert it.")
    has_tokenizer(folder)
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    if length and positions:
        check_length(length, positions - position_offset(config.get("model_type", "")))


def check_length(length: int, positions: int) -> None:
    if length > positions:
        raise UserError(f"the model takes {positions} tokens, not {length}. Use {positions}.")


def has_mask_token(folder: Path) -> None:
    has_tokenizer(folder)
    texts = [path for path in folder.iterdir() if path.suffix in (".json", ".txt")]
    if any(folder.glob("*.model")):
        return  # SentencePiece tokenizers add their mask token in code.
    marks = (b"[MASK]", b"<mask>", b'"mask_token": "', b'"mask_token": {')
    if not any(mark in content for content in map(Path.read_bytes, texts) for mark in marks):
        cure = "Use one that has, such as google-bert/bert-base-uncased."
        raise UserError(f"the tokenizer has no mask token, which masked LM needs. {cure}")
