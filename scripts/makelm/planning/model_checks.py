"""Requirements on a model's or tokenizer's folder, judged from its small JSON files alone."""

from pathlib import Path
from typing import Any

from makelm.errors import UserError
from makelm.files import read_json
from makelm.planning.architectures import architecture_of
from makelm.planning.model_code import code_files, own_classes, refuse_without_code
from makelm.planning.steps import Requirement
from makelm.plugins import load_function

TOKENIZER_FILES = (
    "tokenizer.json", "vocab.txt", "vocab.json", "spiece.model", "tokenizer.model",
    "sentencepiece.bpe.model", "spm.model",
)  # fmt: skip
ADAPTER_CONFIG = "adapter_config.json"
BASE_CONFIG = "base_config.json"
"""An adapter's folder has this in place of config.json, which would pass it off as whole."""
BASE_LINK = "base"
"""In an adapter's folder, the link to the model beneath it."""
# These number positions from the padding id upwards, which with RoBERTa's costs two of them.
_OFFSET_POSITIONS = (
    "camembert", "data2vec-text", "esm", "ibert", "longformer", "luke", "mpnet", "roberta",
    "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod",
)  # fmt: skip
FP16_WARNING = "T5 overflows in fp16. Use 'precision: bf16', or fp32 on a GPU without it."
_NO_WRITERS = ("ForMaskedLM", "ForPreTraining", "Classification", "ForQuestionAnswering")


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
            hint = "Merge it into its base model with peft, and use that folder."
            raise UserError(f"it is an adapter that makelm didn't write. {hint}")
        name = BASE_CONFIG
    try:
        return dict(read_json(folder / name))
    except FileNotFoundError:
        raise UserError(f"the model has no {name}. Use a Hugging Face model folder.") from None
    except (ValueError, TypeError) as error:
        raise UserError(f"{folder / name} is not a JSON object: {error}") from None


def position_offset(model_type: str) -> int:
    return 2 if model_type in _OFFSET_POSITIONS else 0


def usable_positions(config: dict[str, Any]) -> int | None:
    """The longest input that the model takes, if it has a limit."""
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    if not positions or positions < 0:
        return None
    is_rotary = config.get("position_embedding_type") == "rotary"
    offset = 0 if is_rotary else position_offset(config.get("model_type", ""))
    return int(positions) - (offset and max(offset, (config.get("pad_token_id") or 0) + 1))


def saved_as(config: dict[str, Any]) -> list[str]:
    """The model's class. One of its own may have any name, so its `Auto...` class comes too."""
    names, own = config.get("architectures") or (), own_classes(config).items()
    return [*names, *(auto for auto, place in own if place.rpartition(".")[2] in names)]


def is_causal_lm(folder: Path) -> bool:
    if not any((folder / name).is_file() for name in ("config.json", BASE_CONFIG)):
        return False
    names = saved_as(read_config(folder))
    return any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in names)


def has_tokenizer(folder: Path) -> None:
    if not any((folder / name).exists() for name in TOKENIZER_FILES):
        raise UserError("it has no tokenizer files, such as tokenizer.json or vocab.txt. Add them.")


def is_model(folder: Path, length: int | None = None) -> None:
    """Weights, a tokenizer, and room for `length` tokens."""
    config = read_config(folder)
    if not any(folder.glob("*.safetensors")) and not any(folder.glob("pytorch_model*.bin")):
        raise UserError("the model has no model.safetensors or pytorch_model.bin. Convert it.")
    has_tokenizer(folder)
    if not code_files(folder, config):
        refuse_without_code(config)
    if length and (positions := usable_positions(config)):
        check_length(length, positions)


def check_length(length: int, positions: int) -> None:
    if length > positions:
        raise UserError(f"the model takes {positions} tokens, not {length}. Use {positions}.")


def has_mask_token(folder: Path) -> None:
    has_tokenizer(folder)
    settings = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
    texts = [path for path in folder.iterdir() if path.name in (*TOKENIZER_FILES, *settings)]
    if any(folder.glob("*.model")):
        return  # SentencePiece tokenizers add their mask token in code.
    marks = (b"[MASK]", b"<mask>", b'"mask_token": "', b'"mask_token": {')
    if not any(mark in content for content in map(Path.read_bytes, texts) for mark in marks):
        hint = "Use one that has, such as google-bert/bert-base-uncased."
        raise UserError(f"the tokenizer has no mask token, which masked LM needs. {hint}")


TRAINED_LENGTH = "training_sequence_length"
"""The field of a saved config that says how many of its positions a model has learnt."""


def position_limit(config: dict[str, Any]) -> int | None:
    """T5's positions are relative, though its config may still name a length."""
    if architecture_of(config.get("model_type")).positions == "relative":
        return None
    return usable_positions(config)


def virtual_tokens_of(folder: Path) -> int:
    adapter = read_config(folder, ADAPTER_CONFIG) if is_adapter(folder) else {}
    return int(adapter.get("num_virtual_tokens", 0))


def check_room(limit: int | None, parts: dict[str, int], *, is_encoder_decoder: bool) -> None:
    """`parts` are lengths by the settings that give them. The last is the answer's."""
    items = list(parts.items())
    for together in [items[:-1], items[-1:]] if is_encoder_decoder else [items]:
        if limit and (total := sum(length for _, length in together)) > limit:
            terms = " + ".join(f"{name} {length}" for name, length in together if length)
            hint = f"Lower that by {total - limit}."
            raise UserError(f"the model takes {limit} tokens, fewer than {terms}. {hint}")


def writes_text(folder: Path, lengths: list[Any], to_tune: bool) -> None:
    """`lengths` has pairs of name and length, for `check_room`."""
    is_model(folder)
    config = read_config(folder)
    for name in saved_as(config):
        if name.endswith(_NO_WRITERS):
            hint = "Use a causal LM or an encoder-decoder, such as GPT-2 or T5."
            raise UserError(f"it is a {name}, which writes no text. {hint}")
    virtual = virtual_tokens_of(folder)
    if virtual and to_tune:
        raise UserError("virtual tokens can't be tuned further. Start from the model beneath them.")
    check_room(
        position_limit(config),
        {"its virtual tokens": virtual, **dict(lengths)},
        is_encoder_decoder=bool(config.get("is_encoder_decoder")),
    )
