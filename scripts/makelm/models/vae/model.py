"""Optimus (Li et al., 2020): a BERT encoder and a GPT-2 decoder, joined by a Gaussian latent."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from makelm.models.attention import attention, dropout
from makelm.models.bert.fast_path import encode_at
from makelm.models.folders import HfModel
from makelm.models.vae.settings import Injection

Past = tuple[Tensor, Tensor]
"""One layer's keys and values, each (batch, heads, positions, width)."""

_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh")


class SentenceVae(nn.Module):
    def __init__(
        self, encoder: HfModel, decoder: HfModel, latent_size: int, injection: Injection
    ) -> None:
        """`encoder` is a BERT with its pooler, and `decoder` a GPT-2 with its head."""
        super().__init__()
        self.encoder, self.decoder, self.latent_size = encoder, decoder, latent_size
        width, layers = decoder.config.n_embd, decoder.config.n_layer
        shapes = {"posterior": (encoder.config.hidden_size, 2 * latent_size)}
        if injection != "embedding":
            shapes["memory"] = (latent_size, layers * width)
        if injection != "memory":
            shapes["embedding"] = (latent_size, width)
        maps = {name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()}
        for layer in maps.values():
            nn.init.normal_(layer.weight, std=decoder.config.initializer_range)
        self.latent = nn.ModuleDict(maps)

    @property
    def max_lengths(self) -> tuple[int, int]:
        """The longest sentence, with its markers, for the encoder and for the decoder."""
        return self.encoder.config.max_position_embeddings, self.decoder.config.n_positions

    def activation_checkpointing_enable(self, *arguments: Any, **options: Any) -> None:
        for half in (self.encoder, self.decoder):
            half.activation_checkpointing_enable(*arguments, **options)

    def encode(self, ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's mean and log-variance, in fp32."""
        first = ids.new_zeros(len(ids), 1)
        pooled = self.encoder.pooler(encode_at(self.encoder, first, ids, attention_mask=mask))
        mean, log_variance = self.latent["posterior"](pooled).float().chunk(2, -1)
        return mean, log_variance

    def decode(self, latent: Tensor, ids: Tensor, cache: list[Past] | None = None) -> Tensor:
        """The decoder's final states. Padding goes on the right, where nothing attends to it.

        A `cache`, empty at first, is kept up to date, so that the next call continues `ids`.
        """
        gpt = self.decoder.transformer
        states = gpt.wte(ids)
        latent = latent.to(states.dtype)
        pasts: list[Past | None] = [*cache] if cache else self._memory(latent)
        start = pasts[0][0].shape[2] if pasts[0] else 0
        places = torch.arange(start + ids.shape[1], device=ids.device)
        states = states + gpt.wpe(places[start:])
        if "embedding" in self.latent:
            states = states + self.latent["embedding"](latent)[:, None]
        states = dropout(states, gpt.drop.p, self.training)
        bias = torch.where(places <= places[start:, None], 0.0, -torch.inf)
        seen = []
        for block, past in zip(gpt.h, pasts, strict=True):
            arguments = (block, states, past, bias, gpt.config.activation_function in _TANH_GELUS)
            if block.gradient_checkpointing and self.training:
                states, past = checkpoint(_block, *arguments, use_reentrant=False)
            else:
                states, past = _block(*arguments)
            if cache is not None:
                seen.append(past)
        if cache is not None:
            cache[:] = seen
        final: Tensor = gpt.ln_f(states)
        return final

    def _memory(self, latent: Tensor) -> list[Past | None]:
        """For each layer one position before the text, whose key is also its value."""
        config = self.decoder.config
        if "memory" not in self.latent:
            return [None] * int(config.n_layer)
        slices = self.latent["memory"](latent).view(len(latent), config.n_layer, config.n_head, -1)
        return [(layer, layer) for layer in slices[:, :, :, None].unbind(1)]


def _block(
    block: Any, states: Tensor, past: Past | None, bias: Tensor, tanh_gelu: bool
) -> tuple[Tensor, Past]:
    heads, mlp, training = block.attn, block.mlp, block.training
    fused = heads.c_attn(block.ln_1(states)).view(*states.shape[:2], 3, -1, heads.head_dim)
    query, key, value = fused.permute(2, 0, 3, 1, 4).unbind()
    if past:
        key, value = torch.cat([past[0], key], 2), torch.cat([past[1], value], 2)
    if heads.scaling != heads.head_dim**-0.5:
        query = query * (heads.scaling * heads.head_dim**0.5)
    mixed = attention(query, key, value, bias, heads.attn_dropout.p if training else 0.0)
    mixed = heads.c_proj(mixed.transpose(1, 2).flatten(2).contiguous())
    states = states + dropout(mixed, heads.resid_dropout.p, training)
    inner = mlp.c_fc(block.ln_2(states))
    # transformers spells this one out in seven operations.
    inner = functional.gelu(inner, approximate="tanh") if tanh_gelu else mlp.act(inner)
    return states + dropout(mlp.c_proj(inner), mlp.dropout.p, training), (key, value)
