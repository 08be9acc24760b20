"""Means and differences with 95% intervals, p-values, and Holm's correction."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

ALPHA = 0.05
SMALLEST_P = 1e-12
# Spread below this share of the values is rounding, and must not pass for certainty.
_ROUNDING = 1e-10
_HALVINGS = 32


@dataclass(frozen=True)
class Noise:
    """One source of an estimate's variance, with the degrees of freedom it was measured on."""

    variance: float
    freedom: int


@dataclass(frozen=True)
class Estimate:
    value: float
    noises: tuple[Noise, ...]
    """Only those above zero. With none there is neither an interval nor a p-value."""

    def margin(self, alpha: float = ALPHA) -> float | None:
        """Half the interval. Each source has its own t quantile, and they add in quadrature:
        pooling their degrees of freedom would trust three seeds that agree by chance."""
        if not self.noises:
            return None
        from scipy.special import stdtrit

        squares = (stdtrit(noise.freedom, alpha / 2) ** 2 * noise.variance for noise in self.noises)
        return math.sqrt(sum(squares))

    def p_value(self) -> float | None:
        """The level at which the interval just reaches zero, so the two never disagree."""
        if not self.noises:
            return None
        low, high = math.log(SMALLEST_P), 0.0
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            if (self.margin(math.exp(middle)) or 0.0) < abs(self.value):
                high = middle
            else:
                low = middle
        return math.exp(high)


@dataclass(frozen=True)
class Sample:
    """One arm's score for each replicate, and on resamples of the examples that all arms share."""

    values: Mapping[int, float]
    resampled: Mapping[int, NDArray[np.float64]] | None = None
    units: int = 0
    """How many examples, or groups of them, were resampled."""


def mean_of(values: Sequence[float]) -> Estimate:
    return Estimate(fmean(values), _seed_noise(values, max(map(abs, values))))


def difference(arm: Sample, baseline: Sample, *, paired: bool) -> Estimate:
    """`arm` minus `baseline`. Paired samples have the same replicates."""
    own, base = list(arm.values.values()), list(baseline.values.values())
    scale = max(map(abs, own + base))
    if paired:
        gaps = [value - baseline.values[seed] for seed, value in arm.values.items()]
        noises = _seed_noise(gaps, scale)
    else:
        noises = _seed_noise(own, scale) + _seed_noise(base, scale)
    if arm.resampled and baseline.resampled and arm.units > 1:
        own_draws, base_draws = (
            np.mean(list(draws.values()), axis=0) for draws in (arm.resampled, baseline.resampled)
        )
        # A bootstrap's variance is too small by (n - 1) / n, which matters with a few tasks.
        variance = float(np.var(own_draws - base_draws, ddof=1)) * arm.units / (arm.units - 1)
        noises += _unless_rounding(Noise(variance, min(arm.units, len(own_draws)) - 1), scale)
    gap = fmean(own) - fmean(base)
    return Estimate(gap if abs(gap) > _ROUNDING * scale else 0.0, noises)


def holm(p_values: Sequence[float]) -> list[float]:
    adjusted, highest = [1.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        highest = max(highest, min(1.0, (len(p_values) - rank) * p_values[index]))
        adjusted[index] = highest
    return adjusted


def _seed_noise(values: Sequence[float], scale: float) -> tuple[Noise, ...]:
    if len(values) < 2:
        return ()
    variance = float(np.var(values, ddof=1)) / len(values)
    return _unless_rounding(Noise(variance, len(values) - 1), scale)


def _unless_rounding(noise: Noise, scale: float) -> tuple[Noise, ...]:
    return (noise,) if math.sqrt(noise.variance) > _ROUNDING * scale else ()
