"""Loads and saves Hugging Face model folders. No code from a folder is ever run."""

from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch
import transformers
from torch import nn

from makelm.data.tokenizer_files import load_hf_tokenizer
from makelm.errors import UserError
from makelm.models.adapter_files import base_of, merge_adapter
from makelm.models.configs import set_dropout, set_fields
from makelm.study.checks import BASE_CONFIG, is_adapter

# An `Auto...` class of transformers, and a model that it makes. Neither is usefully typed.
AutoClass = Any
HfModel = Any


def load_config(
    folder: Path, *, dropout: float | None = None, fields: dict[str, Any] | None = None
) -> Any:
    source = folder / BASE_CONFIG if is_adapter(folder) else folder
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(
            f"{folder}: transformers can't read this model: {_first_line(error)}"
        ) from error
    set_dropout(config, dropout)
    set_fields(config, fields or {})
    return config


def load_model(
    auto_class: AutoClass, folder: Path, config: Any = None, base: Path | None = None
) -> tuple[HfModel, set[str]]:
    """The model in fp32, and the names of the weights that the folder lacked and that are new.

    A LoRA adapter is merged into the model beneath it, which is `base` or the one it links to.
    """
    if is_adapter(folder):
        model, new = load_model(auto_class, base or base_of(folder), config or load_config(folder))
        return model, new - merge_adapter(model, folder)
    try:
        model, report = auto_class.from_pretrained(
            folder, config=config or load_config(folder), dtype=torch.float32, weights_only=True,
            trust_remote_code=False, output_loading_info=True, ignore_mismatched_sizes=True,
        )  # fmt: skip
    except (OSError, ValueError) as error:
        message = f"{folder} can't be loaded by {auto_class.__name__}: {_first_line(error)}"
        raise UserError(message) from error
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    # Silently random layers would give a plausible, wrong score. A pooler belongs to the head.
    if lacking := sorted(name for name in new if name.startswith(body) and "pooler" not in name):
        raise UserError(
            f"{folder} lacks {len(lacking)} of the model's weights, such as {lacking[0]}, or has "
            "them in another shape. Check that config.json belongs to these weights."
        )
    return model, new


def reset_head(model: HfModel) -> set[str]:
    """Draw anew every linear layer outside the base model, and return their weights' names."""
    std = getattr(model.config, "initializer_range", 0.02)
    body = {id(module) for module in model.base_model.modules()}
    names = set()
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and id(module) not in body:
            nn.init.normal_(module.weight, std=std)
            if cast(Any, module).bias is not None:
                nn.init.zeros_(module.bias)
            names |= {f"{name}.{part}" for part, _ in module.named_parameters()}
    return names


def save_model(
    model: HfModel, weights: dict[str, torch.Tensor], tokenizer: Path, folder: Path
) -> None:
    """A folder that plain transformers loads: config, `weights` as safetensors, and tokenizer."""
    # Our models are never wrapped, and looking for wrappers imports DeepSpeed, which takes seconds.
    with mock.patch("transformers.modeling_utils.unwrap_model", lambda model, **_: model):
        model.save_pretrained(folder, state_dict=weights)
    # transformers writes the type of the live model, which ZeRO may hold in fewer bits.
    model.config.dtype = torch.float32
    model.config.save_pretrained(folder)
    save_tokenizer(tokenizer, folder)


def save_tokenizer(tokenizer: Path, folder: Path) -> None:
    loaded = load_hf_tokenizer(tokenizer)
    for name in ("is_local", "local_files_only"):
        loaded.init_kwargs.pop(name, None)
    loaded.save_pretrained(folder)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
