"""Loads a model that answers prompts: a causal LM or an encoder-decoder, with its adapter."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from makelm.data.instructions.codec import Codec
from makelm.data.tokenizers.loading import load_hf_tokenizer
from makelm.errors import UserError
from makelm.files import read_json
from makelm.models.adapter_files import ADAPTER_WEIGHTS, VIRTUAL_TOKENS, base_of
from makelm.models.folders import HfModel, load_config, load_model
from makelm.models.own_classes import class_for
from makelm.planning.model_checks import position_limit, virtual_tokens_of

TUNING_FILE = "tuning.json"
"""In a tuned model's folder: the form of its prompts, and the NI tasks that it has seen."""


@dataclass(frozen=True)
class TextModel:
    model: HfModel
    tokenizer: Any
    tuning: dict[str, Any]

    @property
    def codec(self) -> Codec:
        model = self.model
        start = None
        if model.config.is_encoder_decoder:
            start = model.generation_config.decoder_start_token_id
            start = model.config.decoder_start_token_id if start is None else start
        return Codec(self.tokenizer, start, getattr(model, "virtual_tokens", 0))

    @property
    def positions(self) -> int | None:
        return position_limit(self.model.config.to_dict())


def load_text_model(
    folder: Path, base: Path | None = None, *, dropout: float | None = None
) -> TextModel:
    config = load_config(folder, dropout=dropout)
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    if count := virtual_tokens_of(folder):
        model, new = load_model(class_for(auto_class, folder), base or base_of(folder), config)
        saved = load_file(folder / ADAPTER_WEIGHTS)[VIRTUAL_TOKENS]
        model.prompt_encoder = torch.nn.Embedding.from_pretrained(saved)  # type: ignore[no-untyped-call]
        model.virtual_tokens = count
    else:
        model, new = load_model(auto_class, folder, config, base)
    if new:
        hint = "Use a model that was trained to write text."
        raise UserError(f"{folder} has no output layer: it lacks {min(new)}. {hint}")
    tuning = read_json(folder / TUNING_FILE) if (folder / TUNING_FILE).is_file() else {}
    return TextModel(model, load_hf_tokenizer(folder), tuning)


def embed(model: HfModel, ids: Tensor) -> Tensor:
    """The embeddings of a prompt's ids, of which the negative ones are virtual tokens."""
    owner = model.get_encoder() if model.config.is_encoder_decoder else model
    embedded: Tensor = owner.get_input_embeddings()(ids.clamp(min=0))
    if not (count := getattr(model, "virtual_tokens", 0)):
        return embedded
    virtual = model.prompt_encoder(torch.arange(count, device=ids.device)).to(embedded.dtype)
    return torch.where(ids[..., None] < 0, virtual[(-1 - ids).clamp(min=0)], embedded)


def model_input(model: HfModel, ids: Tensor) -> dict[str, Tensor]:
    has_virtual = getattr(model, "virtual_tokens", 0)
    return {"inputs_embeds": embed(model, ids)} if has_virtual else {"input_ids": ids}
