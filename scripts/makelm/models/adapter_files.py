"""Reads the adapters that tuning saves. Unlike writing them, this doesn't load peft."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from makelm.errors import UserError
from makelm.planning.model_checks import ADAPTER_CONFIG, BASE_LINK, read_config

ADAPTER_WEIGHTS = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
VIRTUAL_TOKENS = "prompt_embeddings"


def base_of(folder: Path) -> Path:
    link = folder / BASE_LINK
    if not link.is_dir():
        origin = read_config(folder, ADAPTER_CONFIG).get("base_model_name_or_path")
        hint = f"Make {link} a link to the folder of that model."
        raise UserError(f"{folder} is an adapter for {origin}, which is not at hand. {hint}")
    return link


def merge_adapter(model: Any, folder: Path) -> set[str]:
    """Add a LoRA adapter into `model`'s weights. Returns the names of those that it replaced."""
    settings = read_config(folder, ADAPTER_CONFIG)
    if settings["peft_type"] != "LORA":
        hint = "Score it under 'benchmark: ni' or 'sft', or tune with another method."
        raise UserError(f"{folder} holds virtual tokens, which work only before a prompt. {hint}")
    saved = {
        name.removeprefix(PEFT_PREFIX): value
        for name, value in load_file(folder / ADAPTER_WEIGHTS).items()
    }
    own, replaced = dict(model.named_parameters()), set()
    with torch.no_grad():
        for name, value in saved.items():
            if (layer := name.removesuffix(".lora_A.weight")) != name:
                if f"{layer}.weight" not in own:
                    hint = "Tune it with 'lora: {merge: true}'."
                    raise UserError(f"{folder} adapts {layer}, which this model lacks. {hint}")
                scale = settings["lora_alpha"] / settings["r"]
                change = saved[f"{layer}.lora_B.weight"] @ value * scale
                is_linear = isinstance(model.get_submodule(layer), torch.nn.Linear)
                own[f"{layer}.weight"] += change if is_linear else change.T
            elif name in own and own[name].shape == value.shape:
                own[name].copy_(value)
                replaced.add(name)
    return replaced
