"""Puts peft's adapters into a model, and saves what was tuned in the form that peft loads.

The model stays the Hugging Face class that it was, so engines and objectives need no special case.
"""

import copy
import os
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from makelm.config.training import Lora, PTuning
from makelm.errors import UserError, suggest
from makelm.models.adapter_files import ADAPTER_WEIGHTS, PEFT_PREFIX, VIRTUAL_TOKENS
from makelm.models.folders import HfModel, load_model, save_model, save_tokenizer
from makelm.models.own_classes import save_own_code
from makelm.planning.model_checks import BASE_CONFIG, BASE_LINK
from makelm.planning.model_code import trusting
from makelm.store.context import StepContext

AdapterConfig = Any
Weights = dict[str, torch.Tensor]

# NeMo's names, as the model families of transformers spell them.
_ROLES = {
    "linear_qkv": "q k v [qkv]_proj [qkv]_lin qkv_proj c_attn query key value query_key_value",
    "linear_proj": "o o_proj out_proj out_lin attn.c_proj attention.output.dense attention.dense",
    "linear_fc1": "wi wi_[01] c_fc gate_proj up_proj gate_up_proj fc1 lin1 intermediate.dense "
    "dense_h_to_4h",
    "linear_fc2": "wo mlp.c_proj down_proj fc2 lin2 *[0-9].output.dense dense_4h_to_h",
}


def add_lora(model: HfModel, lora: Lora, task: str, new: Collection[str] = ()) -> AdapterConfig:
    """Freeze the model, but for the adapters and the weights `new`, which are saved with them."""
    import peft

    whole = sorted({_saved_module(model, name) for name in new})
    # A classifier may hold a whole language model.
    outputs = [
        one.get_output_embeddings()
        for one in (model, model.base_model)
        if hasattr(one, "get_output_embeddings")
    ]
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module not in outputs
        and f"{name}.weight" not in new
    }
    targets = _targets(list(layers), lora.target_modules)
    config = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, lora_dropout=lora.dropout, target_modules=targets,
        fan_in_fan_out=all(isinstance(layers[name], Conv1D) for name in targets),
    )  # fmt: skip
    peft.inject_adapter_in_model(config, model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = ".lora_" in name or name in new
    saved = copy.deepcopy(config)
    saved.task_type, saved.modules_to_save, saved.target_modules = task, whole or None, targets
    # With this attribute, transformers would save any state as an adapter.
    del model.peft_config
    return saved


def add_p_tuning(model: HfModel, p_tuning: PTuning, task: str) -> AdapterConfig:
    """Freeze the model, and give it a `prompt_encoder` that makes the virtual tokens."""
    import peft

    config = peft.PromptEncoderConfig(
        task_type=task, num_virtual_tokens=p_tuning.virtual_tokens, num_transformer_submodules=1,
        token_dim=model.get_input_embeddings().embedding_dim,
        encoder_hidden_size=p_tuning.hidden_size, num_layers=model.config.num_hidden_layers,
        num_attention_heads=model.config.num_attention_heads,
    )  # fmt: skip
    model.requires_grad_(False)
    model.prompt_encoder = peft.PromptEncoder(config)
    model.virtual_tokens = p_tuning.virtual_tokens
    return config


def save_tuned(
    context: StepContext,
    model: HfModel,
    weights: Weights,
    adapter: AdapterConfig | None,
    *,
    merge: bool,
) -> Path:
    """Fill the step's folder `model`: with the whole model, or with the adapter alone."""
    start, folder = context.paths["model"], context.folder / "model"
    if adapter is None:
        save_model(model, weights, start, folder)
    elif merge and adapter.peft_type == "LORA":
        _save_adapter(context, model, weights, adapter, folder / "adapter")
        with trusting([folder / "adapter"]):
            merged, _ = load_model(type(model), folder / "adapter")
        save_model(merged, merged.state_dict(), start, folder)
    else:
        _save_adapter(context, model, weights, adapter, folder)
    return folder


def _save_adapter(
    context: StepContext, model: HfModel, weights: Weights, adapter: AdapterConfig, folder: Path
) -> None:
    start, config = context.paths["model"].resolve(), copy.deepcopy(adapter)
    folder.mkdir(parents=True)
    if config.peft_type == "LORA":
        whole = tuple(f"{name}." for name in config.modules_to_save or ())
        tensors = {
            PEFT_PREFIX + name.replace(".default.", "."): value.cpu().contiguous()
            for name, value in weights.items()
            if ".lora_" in name or name.startswith(whole)
        }
    else:
        tensors = {VIRTUAL_TOKENS: _virtual_tokens(config, weights)}
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    download = context.input_results.get("model", {})
    config.base_model_name_or_path = download.get("repo") or str(start)
    config.revision, config.inference_mode = download.get("revision"), True
    config.save_pretrained(folder)
    model.config.architectures, model.config.dtype = [type(model).__name__], torch.float32
    model.config.to_json_file(folder / BASE_CONFIG)
    save_own_code(model, folder)
    is_stored = start.is_relative_to(context.workdir.resolve())
    (folder / BASE_LINK).symlink_to(
        os.path.relpath(start, folder.resolve()) if is_stored else start
    )
    save_tokenizer(start, folder)


def _virtual_tokens(config: AdapterConfig, weights: Weights) -> torch.Tensor:
    """From a fresh copy of the network, since an engine may hold only part of the trained one."""
    import peft

    encoder, prefix = peft.PromptEncoder(config), "prompt_encoder."
    encoder.load_state_dict({name: weights[prefix + name] for name in encoder.state_dict()})
    with torch.no_grad():
        tokens: torch.Tensor = encoder(torch.arange(config.num_virtual_tokens))
    return tokens


def _saved_module(model: HfModel, weight: str) -> str:
    """peft takes a head as a whole. A new pooler lies within the base model."""
    first = weight.partition(".")[0]
    return weight.rpartition(".")[0] if first == model.base_model_prefix else first


def _targets(layers: list[str], patterns: list[str] | None) -> list[str]:
    chosen = set()
    for written in patterns or ["*"]:
        roles = [ends for role, ends in _ROLES.items() if fnmatchcase(role, written.split(".")[-1])]
        stem = written.removesuffix(written.split(".")[-1])
        endings = [written, *(stem + end for ends in roles for end in ends.split())]
        found = [
            name for name in layers if any(fnmatchcase(f".{name}", f"*.{end}") for end in endings)
        ]
        if not found:
            hint = suggest(written, {*_ROLES, *(name.rpartition(".")[2] for name in layers)})
            raise UserError(f"lora.target_modules: the model has no layer '{written}'. {hint}")
        chosen.update(found)
    return sorted(chosen)
