"""Tells VAEs from other models while planning, and checks their folders and halves."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from makelm.config.document import Address
from makelm.errors import UserError
from makelm.planning.builder import Builder
from makelm.planning.fan_out import Config
from makelm.planning.model_checks import is_model, read_config
from makelm.planning.runs import Model
from makelm.planning.sources import (
    find_models,
)
from makelm.planning.steps import Input, Local, Requirement, Stored


def is_vae(model: Model) -> bool:
    if isinstance(model.source, Local):
        return LATENT_FILE in model.source.files
    return model.sort == "VAE"


def is_vae_folder(folder: Path) -> bool:
    return (folder / LATENT_FILE).is_file()


def half_of(builder: Builder, config: Config[Any], field: Address, vae: Model, half: str) -> Input:
    """The folder `encoder` or `decoder` of a VAE, which is an ordinary model."""
    if isinstance(vae.source, Stored):
        return replace(vae.source, subpath=f"{vae.source.subpath}/{half}")
    assert vae.source
    (model,) = find_models(builder, config, field, str(Path(vae.source.root, half).absolute()))
    assert model.source
    return model.source


LATENT_FILE = "latent.safetensors"
_TYPES = {"encoder": ("bert", "megatron-bert"), "decoder": ("gpt2",)}


def is_half(folder: Path, half: str, length: int | None = None) -> None:
    """A model that can be a VAE's `encoder` or `decoder`."""
    if (folder / LATENT_FILE).is_file():
        raise UserError(f"it is a whole VAE. Name it as 'checkpoint', or its folder {half}/ here.")
    is_model(folder, length)
    config = read_config(folder)
    if (found := config.get("model_type")) not in _TYPES[half]:
        types = " or ".join(_TYPES[half])
        raise UserError(f"its type is '{found}'. Use a model of type {types} as the {half}.")
    if half == "encoder" and config.get("is_decoder"):
        raise UserError("it attends only to earlier tokens. Use a BERT without 'is_decoder'.")


def is_whole_vae(folder: Path, length: int | None = None) -> None:
    for name in (LATENT_FILE, *_TYPES):
        if not (folder / name).exists():
            hint = "Use an entry with 'objective: vae', or the folder that one saved."
            raise UserError(f"it is no VAE: it lacks {name}. {hint}")
    for half in _TYPES:
        try:
            is_half(folder / half, half, length)
        except UserError as error:
            raise UserError(f"in {half}/, {error}") from None


def vae_requirement(
    config: Config[Any], field: Address, model: Model, length: int | None = None
) -> Requirement:
    if not is_vae(model):
        hint = "Name an entry with 'objective: vae', or the folder that one saved."
        if length:
            hint += " A BERT goes under 'model.encoder', and a GPT-2 under 'model.decoder'."
        raise config.error(field, f"'{model.name}' is no VAE. {hint}")
    place = f"{config.place(*field)}: {model.name}"
    return Requirement(
        "model", "makelm.planning.vae_models:is_whole_vae", place, {"length": length}
    )
