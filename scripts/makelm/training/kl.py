"""A VAE's KL term, and its cyclical weight (Fu et al., 2019) as Optimus computes it."""

import math

import torch
from torch import Tensor

from makelm.study.vae_settings import Kl


def kl_by_dimension(mean: Tensor, log_variance: Tensor) -> Tensor:
    """From the standard normal prior, in nats."""
    return (mean.square() + torch.expm1(log_variance) - log_variance) / 2


def beyond_free_bits(kl: Tensor, free_bits: float) -> Tensor:
    """For each sentence, the sum over those dimensions that exceed `free_bits`."""
    return kl.masked_fill(kl <= free_bits, 0.0).sum(-1)


def beta_at(kl: Kl, position: float, length: float, *, timed: bool = False) -> float:
    """The weight after `position` of `length` updates or, with `timed`, hours."""
    period = length / kl.cycles
    zero = round(period * kl.ratio_zero, 9)
    if timed:
        offset = position % period
    else:
        step, steps = int(position), int(length)
        cycle = ((step + 1) * kl.cycles - 1) // steps
        offset, zero = step - cycle * steps // kl.cycles, math.ceil(zero)
    if offset < zero:
        return 0.0
    rise = period * kl.ratio_increase
    return kl.beta * min(1.0, (offset - zero) / rise) if rise else kl.beta
