"""Greedy decoding over the modules of transformers' T5, with the answers that `generate` gives.

On a CPU the encoder sees no padding, position biases are made once, a prompt is never projected
into keys and values for the decoder, and a finished row leaves the batch at once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from makelm.models.fast_paths import Seq2SeqPath, split_heads
from makelm.models.text_models import embed

# Tokens. The encoder's bias has a square for each head of each row.
_ENCODED_AT_ONCE = 16384


class T5Decoder:
    """One batch. `step` takes each row's last token and returns the logits of its next one."""

    def __init__(self, model: Any, prompts: Sequence[list[int]], steps: int) -> None:
        self._model, self._place = model, 0
        device, longest = model.device, max(map(len, prompts))
        bias = _first_attention(model.encoder).compute_bias(longest, longest).contiguous()
        self._bias = _first_attention(model.decoder).compute_bias(steps, steps).contiguous()
        self._mask = _padding_mask(prompts, device)
        self._lengths = [len(prompt) for prompt in prompts]
        self._encoded = bias.new_zeros(len(prompts), longest, model.config.d_model)
        size = 1 if device.type == "cpu" else max(1, _ENCODED_AT_ONCE // longest)
        for first in range(0, len(prompts), size):
            states = self._encode(prompts[first : first + size], bias)
            self._encoded[first : first + size, : states.shape[1]] = states
        if torch.is_autocast_enabled(device.type):
            self._encoded = self._encoded.to(torch.get_autocast_dtype(device.type))
        shape = (2, len(prompts), model.config.num_heads, steps, model.config.d_kv)
        self._own = [self._encoded.new_empty(shape) for _ in model.decoder.block]
        """For each layer, the answers' keys and values."""

    def step(self, tokens: Tensor) -> Tensor:
        model, place = self._model, self._place
        self._place += 1
        states = model.decoder.embed_tokens(tokens[:, None])
        bias = self._bias[:, :, place : place + 1, : place + 1]
        for block, own in zip(model.decoder.block, self._own, strict=True):
            first, second, last = block.layer
            heads, normed = first.SelfAttention, first.layer_norm(states)
            own[0, :, :, place : place + 1] = _split(heads, heads.k(normed))
            own[1, :, :, place : place + 1] = _split(heads, heads.v(normed))
            keys, values = own[:, :, :, : place + 1]
            states = states + _attend(heads, normed, keys, values, bias)
            states = states + self._read_prompts(second.EncDecAttention, second.layer_norm(states))
            states = states + _feed_forward(model.config, last, states)
        states = model.decoder.final_layer_norm(states[:, 0])
        if model.config.scale_decoder_outputs:
            states = states * model.config.d_model**-0.5
        logits: Tensor = model.lm_head(states)
        return logits

    def keep(self, rows: list[int]) -> None:
        """Go on with these rows. One that changes its place must come from beyond the last."""
        if moves := [(place, row) for place, row in enumerate(rows) if place != row]:
            gaps, moved = torch.tensor(moves).to(self._mask.device, non_blocking=True).T
            self._mask[gaps], self._encoded[gaps] = self._mask[moved], self._encoded[moved]
            for own in self._own:
                own[:, gaps, :, : self._place] = own[:, moved, :, : self._place]
        self._lengths = [self._lengths[row] for row in rows]
        self._mask = self._mask[: len(rows), :, :, : max(self._lengths)].contiguous()
        self._encoded = self._encoded[: len(rows), : max(self._lengths)]
        self._own = [own[:, : len(rows)] for own in self._own]

    def _read_prompts(self, heads: Any, normed: Tensor) -> Tensor:
        """Cross-attention, with the key and value matrices applied to the one new position.

        Answers are far shorter than prompts, so this is less work, and needs no cache.
        """
        shape = (heads.n_heads, heads.key_value_proj_dim, -1)
        queries = heads.q(normed).view(len(normed), *shape[:2])
        queries = torch.einsum("bhd,hdm->bhm", queries, heads.k.weight.view(shape))
        encoded = self._encoded[:, None]
        mixed = functional.scaled_dot_product_attention(
            queries[:, None], encoded, encoded, self._mask.to(queries.dtype), scale=1.0
        )
        values = torch.einsum("bhm,hdm->bhd", mixed[:, 0], heads.v.weight.view(shape))
        output: Tensor = heads.o(values.reshape(len(normed), 1, -1))
        return output

    def _encode(self, prompts: Sequence[list[int]], bias: Tensor) -> Tensor:
        model = self._model
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True)
        states, length = embed(model, ids.to(model.device)), ids.shape[1]
        bias = bias[:, :, :length, :length]
        if len(prompts) > 1:
            bias = bias + _padding_mask(prompts, model.device)
        for first, last in (block.layer for block in model.encoder.block):
            heads, normed = first.SelfAttention, first.layer_norm(states)
            keys, values = _split(heads, heads.k(normed)), _split(heads, heads.v(normed))
            states = states + _attend(heads, normed, keys, values, bias)
            states = states + _feed_forward(model.config, last, states)
        encoded: Tensor = model.encoder.final_layer_norm(states)
        return encoded


class T5Path(Seq2SeqPath):
    decoder = T5Decoder

    def applies(self, config: Any) -> bool:
        return bool(config.model_type == "t5")


def _first_attention(stack: Any) -> Any:
    return stack.block[0].layer[0].SelfAttention


def _padding_mask(prompts: Sequence[list[int]], device: torch.device) -> Tensor:
    lengths = torch.tensor([len(prompt) for prompt in prompts])
    is_padding = torch.arange(int(lengths.max())) >= lengths[:, None]
    return torch.where(is_padding, -torch.inf, 0.0)[:, None, None].to(device)


def _split(heads: Any, values: Tensor) -> Tensor:
    return split_heads(values, heads.key_value_proj_dim)


def _attend(heads: Any, normed: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    queries = _split(heads, heads.q(normed))
    mixed = functional.scaled_dot_product_attention(
        queries, keys, values, bias.to(queries.dtype), scale=1.0
    )
    output: Tensor = heads.o(mixed.transpose(1, 2).flatten(2))
    return output


def _feed_forward(config: Any, layer: Any, states: Tensor) -> Tensor:
    dense, normed = layer.DenseReluDense, layer.layer_norm(states)
    if config.is_gated_act and config.dense_act_fn == "gelu_new":
        # transformers spells this one out in eight operations.
        inner = functional.gelu(dense.wi_0(normed), approximate="tanh").mul_(dense.wi_1(normed))
        output: Tensor = dense.wo(inner)
    else:
        output = dense(normed)
    return output
