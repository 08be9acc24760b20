"""Loads and saves Hugging Face model folders. A folder's code runs only if it is trusted."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import nn

from makelm.data.tokenizers.loading import load_hf_tokenizer
from makelm.data.tokenizers.prompts import close_texts, open_prompts
from makelm.errors import UserError
from makelm.models.adapter_files import base_of, merge_adapter
from makelm.models.configs import set_dropout, set_fields
from makelm.models.own_classes import class_for, save_own_code
from makelm.overrides import overridden
from makelm.planning.model_checks import BASE_CONFIG, is_adapter, is_causal_lm, read_config
from makelm.planning.model_code import code_files
from makelm.planning.model_files import is_template, tokenizer_files
from makelm.store.context import StepContext

# An `Auto...` class of transformers, and a model that it makes. Neither is usefully typed.
AutoClass = Any
HfModel = Any


def load_config(
    folder: Path, *, dropout: float | None = None, fields: dict[str, Any] | None = None
) -> Any:
    source = folder / BASE_CONFIG if is_adapter(folder) else folder
    config_class = class_for(transformers.AutoConfig, folder)
    try:
        config = config_class.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(
            f"{folder}: transformers can't read this model: {_first_line(error)}"
        ) from error
    set_dropout(config, dropout)
    set_fields(config, fields or {})
    return config


def check_fields(folder: Path, fields: dict[str, Any]) -> None:
    if not code_files(folder, read_config(folder)):  # Or they are checked as the step starts.
        load_config(folder, fields=fields)


def load_model(
    auto_class: AutoClass, folder: Path, config: Any = None, base: Path | None = None
) -> tuple[HfModel, set[str]]:
    """The model in fp32, and the names of the weights that the folder lacked and that are new.

    A LoRA adapter is merged into the model beneath it, which is `base` or the one it links to.
    """
    auto_class = class_for(auto_class, folder)
    if is_adapter(folder):
        model, new = load_model(auto_class, base or base_of(folder), config or load_config(folder))
        return model, new - merge_adapter(model, folder)
    config = config or load_config(folder)
    model, report = _from_pretrained(auto_class, folder, config)
    is_misnamed = any(name.startswith("model.") for name in report["unexpected_keys"])
    if is_misnamed and model.base_model_prefix == "transformer":
        # For question answering, Llama and its kin give their body another name than elsewhere.
        renamed = {r"^model\.": "transformer."}
        model, report = _from_pretrained(auto_class, folder, config, key_mapping=renamed)
        model._weight_conversions = None  # Or it would be saved under names that it can't load.
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    body = "" if model.base_model is model else f"{model.base_model_prefix}."
    # Silently random layers would give a plausible, wrong score. A pooler belongs to the head.
    if lacking := sorted(name for name in new if name.startswith(body) and "pooler" not in name):
        raise UserError(
            f"{folder} lacks {len(lacking)} of the model's weights, such as {lacking[0]}, or has "
            "them in another shape. Check that config.json belongs to these weights."
        )
    return model, new


def _from_pretrained(auto_class: AutoClass, folder: Path, config: Any, **more: Any) -> Any:
    try:
        return auto_class.from_pretrained(
            folder, config=config, dtype=torch.float32, weights_only=True,
            trust_remote_code=False, output_loading_info=True, ignore_mismatched_sizes=True,
            use_kernels=False,  # Or on a GPU it would fetch kernels from the hub, and run them.
            **more,
        )  # fmt: skip
    except (OSError, ValueError) as error:
        message = f"{folder} can't be loaded by {auto_class.__name__}: {_first_line(error)}"
        raise UserError(message) from error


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
    model: HfModel,
    weights: dict[str, torch.Tensor],
    tokenizer: Path,
    folder: Path,
    *,
    takes_prompts: bool = True,
) -> None:
    """A folder that plain transformers loads: config, `weights` as safetensors, and tokenizer."""
    save_weights(model, weights, folder)
    save_tokenizer(tokenizer, folder, takes_prompts=takes_prompts)


def save_weights(model: HfModel, weights: dict[str, torch.Tensor], folder: Path) -> None:
    """With the config, and the model's own code if it has any."""
    # Our models are never wrapped, and looking for wrappers imports DeepSpeed, which takes seconds.
    with overridden(transformers.modeling_utils, "unwrap_model", lambda model, **_: model):
        model.save_pretrained(folder, state_dict=weights)
    # transformers writes the type of the live model, which ZeRO may hold in fewer bits.
    model.config.dtype = torch.float32
    model.config.save_pretrained(folder)
    save_own_code(model, folder)


def save_tokenizer(tokenizer: Path, folder: Path, *, takes_prompts: bool = True) -> None:
    """For the model whose config is in `folder`. A VAE's decoder takes no prompts."""
    loaded = load_hf_tokenizer(tokenizer)
    for name in ("is_local", "local_files_only"):
        loaded.init_kwargs.pop(name, None)
    is_prompted = takes_prompts and is_causal_lm(folder)
    if not is_prompted:
        close_texts(loaded)
    loaded.save_pretrained(folder)
    if is_prompted:
        open_prompts(folder)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def save_templates(context: StepContext, result: dict[str, Any]) -> dict[str, Any]:
    saved = context.scratch / "tokenizer"
    shutil.rmtree(saved, ignore_errors=True)
    save_tokenizer(context.paths["tokenizer"], saved)
    for model in (path.parent for path in context.folder.glob("*/config.json")):
        for name in _templates(model):
            (model / name).unlink()
        for name in _templates(saved):
            (model / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(saved / name, model / name)
    return result


def _templates(folder: Path) -> Iterator[str]:
    return filter(is_template, (str(path.relative_to(folder)) for path in tokenizer_files(folder)))
