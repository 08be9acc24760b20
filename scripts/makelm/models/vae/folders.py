"""Builds, loads and saves a VAE: `encoder/`, `decoder/` and `latent.safetensors`."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM

from makelm.data.tokenizers.loading import load_hf_tokenizer
from makelm.data.tokenizers.sentences import ADDED_MARKERS, SentenceTokenizer, TokenizerPair
from makelm.errors import UserError
from makelm.models.configs import new_config
from makelm.models.folders import HfModel, load_config, load_model, save_model
from makelm.models.own_classes import class_for
from makelm.models.vae.model import SentenceVae
from makelm.models.vae.settings import Injection, VaeArchitecture
from makelm.planning.vae_models import LATENT_FILE

_CLASSES = {"encoder": AutoModel, "decoder": AutoModelForCausalLM}


def load_tokenizers(folder: Path) -> TokenizerPair:
    return TokenizerPair.load(folder / "encoder", folder / "decoder")


def new_vae(
    architecture: VaeArchitecture,
    tokenizers: TokenizerPair,
    folders: Mapping[str, Path],
    positions: int,
) -> SentenceVae:
    """A half that `folders` names starts from there. The rest is drawn from torch's generator."""
    halves = []
    for half, model_type in (("encoder", "bert"), ("decoder", "gpt2")):
        tokenizer: SentenceTokenizer = getattr(tokenizers, half)
        if half in folders:
            model = _load_half(folders[half], half, architecture)[0]
            if tokenizer.added_ids:
                _add_markers(model, tokenizer)
        else:
            shape = architecture.model_copy(update={"config": _fields(architecture, half)})
            config = new_config(shape, model_type, tokenizer.files, positions)
            model = _CLASSES[half].from_config(config)
        halves.append(model)
    return SentenceVae(halves[0], halves[1], architecture.latent_size, architecture.injection)


def load_vae(folder: Path, changes: VaeArchitecture | None = None) -> SentenceVae:
    """`changes` may set dropout and config fields. The latent's shape is that of its weights."""
    path, hint = folder / LATENT_FILE, "Copy the model's folder again."
    halves = []
    for half in _CLASSES:
        model, new = _load_half(folder / half, half, changes)
        if new:
            raise UserError(f"{folder / half} lacks the weight {min(new)}. {hint}")
        halves.append(model)
    try:
        weights = load_file(path)
        routes: list[Injection] = ["memory", "embedding"]
        routes = [route for route in routes if f"{route}.weight" in weights]
        size = len(weights["posterior.weight"]) // 2
        vae = SentenceVae(halves[0], halves[1], size, routes[0] if len(routes) == 1 else "both")
        vae.latent.load_state_dict(weights)
    except (OSError, SafetensorError, KeyError, RuntimeError):
        raise UserError(f"{path} is damaged, or belongs to another model. {hint}") from None
    return vae.eval()


def save_vae(
    vae: SentenceVae,
    weights: dict[str, torch.Tensor],
    tokenizers: TokenizerPair,
    tokenizer_folders: tuple[Path, Path],
    folder: Path,
) -> None:
    def part(name: str) -> dict[str, torch.Tensor]:
        owned = [key for key in weights if key.startswith(f"{name}.")]
        return {key.removeprefix(f"{name}."): weights[key] for key in owned}

    for_encoder, for_decoder = tokenizer_folders
    save_model(vae.encoder, part("encoder"), for_encoder, folder / "encoder")
    with tempfile.TemporaryDirectory(dir=folder) as extended:
        if tokenizers.decoder.added_ids:
            tokenizer = load_hf_tokenizer(for_decoder)
            # One at a time, since transformers would number them in an order of its own.
            for role, token in ADDED_MARKERS.items():
                tokenizer.add_special_tokens({role: token})
            tokenizer.save_pretrained(extended)
            for_decoder = Path(extended)
        save_model(
            vae.decoder, part("decoder"), for_decoder, folder / "decoder", takes_prompts=False
        )
    latent = {name: values.cpu().contiguous() for name, values in part("latent").items()}
    save_file(latent, folder / LATENT_FILE)


def _fields(architecture: VaeArchitecture, half: str) -> dict[str, Any] | None:
    return architecture.config if half == "encoder" else architecture.decoder_config


def _load_half(
    folder: Path, half: str, changes: VaeArchitecture | None
) -> tuple[HfModel, set[str]]:
    config = load_config(
        folder,
        dropout=changes.dropout if changes else None,
        fields=_fields(changes, half) if changes else None,
    )
    if class_for(_CLASSES[half], folder) is not _CLASSES[half]:
        raise UserError(f"{folder}: a VAE would skip the model's own code. Use a stock {half}.")
    return load_model(_CLASSES[half], folder, config)


@torch.no_grad()
def _add_markers(decoder: HfModel, tokenizer: SentenceTokenizer) -> None:
    """Random rows would outscore all of GPT-2's tokens, whose logits are near -100."""
    size, old_end = tokenizer.files.vocab_size, decoder.config.eos_token_id
    known = min(tokenizer.added_ids)
    if size > decoder.config.vocab_size:
        decoder.resize_token_embeddings(size, mean_resizing=False)
    for table in (decoder.get_input_embeddings().weight, decoder.get_output_embeddings().weight):
        table[list(tokenizer.added_ids)] = table[:known].mean(0)
        if isinstance(old_end, int) and old_end < known:
            table[[tokenizer.first_id, tokenizer.last_id]] = table[old_end].clone()
    for config in (decoder.config, decoder.generation_config):
        config.pad_token_id, config.bos_token_id, config.eos_token_id = tokenizer.added_ids
