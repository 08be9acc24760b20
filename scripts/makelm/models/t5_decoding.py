"""Greedy decoding over the modules of transformers' T5, with the answers that `generate` gives.

On a CPU the encoder sees no padding, position biases are made once, and a finished row leaves the
batch at once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from makelm.models.text_models import embed


class T5Decoder:
    """One batch. `step` takes each row's last token and returns the logits of its next one."""

    def __init__(self, model: Any, prompts: Sequence[list[int]], steps: int) -> None:
        self._model, self._place = model, 0
        device, longest = model.device, max(map(len, prompts))
        bias = _first_attention(model.encoder).compute_bias(longest, longest).contiguous()
        self._bias = _first_attention(model.decoder).compute_bias(steps, steps).contiguous()
        self._mask = _padding_mask(prompts, device)
        self._cross: list[Tensor] = []
        """For each layer, keys and values: (2, rows, heads, positions, width)."""
        size = 1 if device.type == "cpu" else len(prompts)
        for first in range(0, len(prompts), size):
            states = self._encode(prompts[first : first + size], bias)
            for layer, block in enumerate(model.decoder.block):
                heads = block.layer[1].EncDecAttention
                for side, projection in enumerate((heads.k, heads.v)):
                    values = _split(heads, projection(states))
                    if layer == len(self._cross):
                        shape = (2, len(prompts), heads.n_heads, longest, values.shape[-1])
                        self._cross.append(values.new_zeros(shape))
                    self._cross[layer][side, first : first + size, :, : states.shape[1]] = values
        self._own = [kept.new_empty(*kept.shape[:3], steps, kept.shape[4]) for kept in self._cross]

    def step(self, tokens: Tensor) -> Tensor:
        model, place = self._model, self._place
        self._place += 1
        states = model.decoder.embed_tokens(tokens[:, None])
        bias = self._bias[:, :, place : place + 1, : place + 1]
        for block, own, cross in zip(model.decoder.block, self._own, self._cross, strict=True):
            first, second, last = block.layer
            heads, normed = first.SelfAttention, first.layer_norm(states)
            own[0, :, :, place : place + 1] = _split(heads, heads.k(normed))
            own[1, :, :, place : place + 1] = _split(heads, heads.v(normed))
            states = states + _attend(heads, normed, *own[:, :, :, : place + 1], bias)
            normed = second.layer_norm(states)
            states = states + _attend(second.EncDecAttention, normed, *cross, self._mask)
            states = states + _feed_forward(model.config, last, states)
        states = model.decoder.final_layer_norm(states[:, 0])
        if model.config.scale_decoder_outputs:
            states = states * model.config.d_model**-0.5
        logits: Tensor = model.lm_head(states)
        return logits

    def keep(self, rows: list[int]) -> None:
        """Go on with these rows. One that changes its place must come from beyond the last."""
        for place, row in enumerate(rows):
            if place != row:
                self._mask[place] = self._mask[row]
                for own, cross in zip(self._own, self._cross, strict=True):
                    own[:, place, :, : self._place] = own[:, row, :, : self._place]
                    cross[:, place] = cross[:, row]
        self._mask = self._mask[: len(rows)]
        self._own = [kept[:, : len(rows)] for kept in self._own]
        self._cross = [kept[:, : len(rows)] for kept in self._cross]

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


def _first_attention(stack: Any) -> Any:
    return stack.block[0].layer[0].SelfAttention


def _padding_mask(prompts: Sequence[list[int]], device: torch.device) -> Tensor:
    lengths = torch.tensor([len(prompt) for prompt in prompts])
    is_padding = torch.arange(int(lengths.max())) >= lengths[:, None]
    return torch.where(is_padding, -torch.inf, 0.0)[:, None, None].to(device)


def _split(heads: Any, values: Tensor) -> Tensor:
    return values.view(*values.shape[:2], -1, heads.key_value_proj_dim).transpose(1, 2)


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
