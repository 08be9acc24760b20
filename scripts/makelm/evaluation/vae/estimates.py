"""Estimates for Gaussian posteriors under a standard normal prior, in nats and in float64."""

import math

import torch
from torch import Tensor

# Burda et al., 2016.
ACTIVE_VARIANCE = 0.01
_PAIRS_AT_ONCE = 1 << 22


def log_prior_ratio(mean: Tensor, log_variance: Tensor, noise: Tensor) -> Tensor:
    """log p(z) - log q(z|x) at z = mean + deviation * noise, summed over the last axis."""
    mean, log_variance, noise = mean.double(), log_variance.double(), noise.double()
    latent = mean + (log_variance / 2).exp() * noise
    return (noise.square() + log_variance - latent.square()).sum(-1) / 2


def log_likelihood(losses: Tensor, log_ratios: Tensor) -> Tensor:
    """The importance-weighted log p(x), from -log p(x|z) and `log_prior_ratio` at each draw."""
    return (log_ratios - losses.double()).logsumexp(-1) - math.log(losses.shape[-1])


def mutual_information(mean: Tensor, log_variance: Tensor, noise: Tensor) -> float:
    """The mean of log q(z|x) - log q(z), with q(z) the mixture of all the posteriors given.

    Optimus replaces the first term by its expectation. Taking both at the same draw has the same
    expectation, varies far less, and never exceeds the logarithm of the number of sentences.
    """
    log_variance = log_variance.double()
    mean = mean.double() - mean.double().mean(0)
    precision = (-log_variance).exp()
    latent = mean + (log_variance / 2).exp() * noise.double()
    # The square is expanded, so that all pairs are one matrix product.
    factors = torch.cat([-precision / 2, mean * precision], 1)
    constants = -(mean.square() * precision + log_variance).sum(1) / 2
    count, total = len(mean), 0.0
    rows = max(1, _PAIRS_AT_ONCE // count)
    for start in range(0, count, rows):
        drawn = latent[start : start + rows]
        densities = torch.cat([drawn.square(), drawn], 1) @ factors.T + constants
        total += float((densities.diagonal(start) - densities.logsumexp(1)).sum())
    return total / count + math.log(count)


def active_units(mean: Tensor) -> int:
    """The dimensions whose posterior mean varies between sentences."""
    return int((mean.double().var(0) >= ACTIVE_VARIANCE).sum())
