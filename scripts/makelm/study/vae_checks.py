"""What a VAE's folder holds, and requirements on it and on the models that it starts from."""

from pathlib import Path

from makelm.errors import UserError
from makelm.study.checks import is_model, read_config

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
            cure = "Use an entry with 'objective: vae', or the folder that one saved."
            raise UserError(f"it is no VAE: it lacks {name}. {cure}")
    for half in _TYPES:
        try:
            is_half(folder / half, half, length)
        except UserError as error:
            raise UserError(f"in {half}/, {error}") from None
