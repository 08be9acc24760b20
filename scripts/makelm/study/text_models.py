"""Whether a model can write answers, and has room for them, judged from its config."""

from pathlib import Path
from typing import Any

from makelm.errors import UserError
from makelm.study.checks import ADAPTER_CONFIG, is_adapter, is_model, read_config

T5_TYPES = ("t5", "mt5", "umt5")
FP16_WARNING = "T5 overflows in fp16. Use 'precision: bf16', or fp32 on a GPU without it."
_NO_WRITERS = ("ForMaskedLM", "ForPreTraining", "Classification", "ForQuestionAnswering")


def position_limit(config: dict[str, Any]) -> int | None:
    """T5's positions are relative, though its config may still name a length."""
    if config.get("model_type") in T5_TYPES:
        return None
    return config.get("max_position_embeddings") or config.get("n_positions")


def virtual_tokens_of(folder: Path) -> int:
    adapter = read_config(folder, ADAPTER_CONFIG) if is_adapter(folder) else {}
    return int(adapter.get("num_virtual_tokens", 0))


def check_room(limit: int | None, parts: dict[str, int], *, is_encoder_decoder: bool) -> None:
    """`parts` are lengths by the settings that give them. The last is the answer's."""
    items = list(parts.items())
    for together in [items[:-1], items[-1:]] if is_encoder_decoder else [items]:
        if limit and (total := sum(length for _, length in together)) > limit:
            terms = " + ".join(f"{name} {length}" for name, length in together if length)
            cure = f"Lower that by {total - limit}."
            raise UserError(f"the model takes {limit} tokens, fewer than {terms}. {cure}")


def writes_text(folder: Path, lengths: list[Any], to_tune: bool) -> None:
    """`lengths` has pairs of name and length, for `check_room`."""
    is_model(folder)
    config = read_config(folder)
    for name in config.get("architectures") or ():
        if name.endswith(_NO_WRITERS):
            cure = "Use a causal LM or an encoder-decoder, such as GPT-2 or T5."
            raise UserError(f"it is a {name}, which writes no text. {cure}")
    virtual = virtual_tokens_of(folder)
    if virtual and to_tune:
        raise UserError("virtual tokens can't be tuned further. Start from the model beneath them.")
    check_room(
        position_limit(config),
        {"its virtual tokens": virtual, **dict(lengths)},
        is_encoder_decoder=bool(config.get("is_encoder_decoder")),
    )
