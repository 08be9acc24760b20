"""Floating-point operations in training, counting matmuls alone, and devices' peaks.

A multiply-add is two operations and the backward pass is twice the forward pass. Attention counts
in full, causal or not, as in Megatron's formula (Narayanan et al., 2021).
"""

import re
from dataclasses import dataclass

# The makers' dense peaks in TFLOP/s, as (fp32, bf16 or fp16). The first match counts.
_PEAK_TFLOPS = {
    "B200": (None, 2250.0),
    "H[12]00 NVL": (60.0, 835.0),
    "H100 PCIe": (51.0, 756.0),
    "G?H[12]00": (67.0, 989.0),
    "A100": (19.5, 312.0),
    "L40S": (91.6, 362.0),
    "A64FX": (6.144, None),  # A whole node of Fugaku at 2.0 GHz.
}


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    """With its padding."""
    gated: bool = False
    """Three feed-forward matrices in place of two."""
    attention_size: int | None = None
    """The width of all query heads, if it isn't `hidden_size`."""
    key_value_size: int | None = None
    """The width of all key heads, if it isn't that of the queries."""
    counted: "Flops | None" = None
    """For a plug-in, whose layers no formula knows: those of a token in pretraining."""

    @property
    def layer_weights(self) -> int:
        """In the matrices of all layers."""
        queries = self.attention_size or self.hidden_size
        feed_forward = (3 if self.gated else 2) * self.intermediate_size
        attention = 2 * (queries + (self.key_value_size or queries))
        return self.layers * self.hidden_size * (attention + feed_forward)


@dataclass(frozen=True)
class Flops:
    """One forward pass, for each token of the input."""

    layers: float
    head: float

    def training(self, *, recomputed: bool = False) -> float:
        """Forward and backward. Activation checkpointing runs the layers once more."""
        return (4 if recomputed else 3) * self.layers + 3 * self.head


def decoder_flops(shape: Shape, length: int) -> Flops:
    """A GPT on rows of `length` tokens."""
    head = 2 * shape.hidden_size * shape.vocab_size
    return shape.counted or Flops(shape.layers * _layer(shape, length), head)


def encoder_flops(shape: Shape, length: int, scored: float) -> Flops:
    """A BERT whose last layer and masked-LM head run at the share `scored` of the positions."""
    if shape.counted:  # A classifier has no vocabulary.
        return Flops(shape.counted.layers, shape.counted.head if shape.vocab_size else 0)
    layers = (shape.layers - 1) * _layer(shape, length) + _layer(shape, length, scored)
    return Flops(layers, scored * 2 * shape.hidden_size * (shape.hidden_size + shape.vocab_size))


def _layer(shape: Shape, length: int, asking: float = 1.0) -> float:
    width = shape.hidden_size
    queries = shape.attention_size or width
    keys_and_values = 4 * width * (shape.key_value_size or queries)
    attention = 4 * queries * (width + length)
    feed_forward = (6 if shape.gated else 4) * width * shape.intermediate_size
    return keys_and_values + asking * (attention + feed_forward)


def peak_tflops(device_name: str, precision: str) -> float | None:
    """None for a device, or a precision on it, whose peak isn't known."""
    if "MIG" in device_name:  # A slice of a GPU bears the whole one's name.
        return None
    for pattern, (single, half) in _PEAK_TFLOPS.items():
        if re.search(rf"\b{pattern}\b", device_name):
            if precision == "tf32":
                return half and half / 2
            return single if precision == "fp32" else half
    return None
