"""Means and differences with 95% intervals, p-values, and Holm's correction."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

ALPHA = 0.05
SMALLEST_P = 1e-12
MAX_SEEDS = 100
_POWER = 0.8
# Spread below this share of the values is rounding, and must not pass for certainty.
_ROUNDING = 1e-10


@dataclass(frozen=True)
class Noise:
    """One source of an estimate's variance, with the degrees of freedom it was measured on."""

    variance: float
    freedom: int
    is_of_seeds: bool = True
    of_each_seed: float = 0.0
    """Of the examples' noise: the variance from which of them one seed happens to get right."""
    averaged: float = 0.0
    """How much of that is left in `variance`, which is of the mean over the seeds at hand."""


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

    @property
    def over_seeds(self) -> "Estimate":
        """As if the examples were so many that they added no doubt."""
        return Estimate(self.value, tuple(one for one in self.noises if one.is_of_seeds))

    def p_value(self) -> float | None:
        """The level at which the interval just reaches zero, so the two never disagree."""
        if not self.noises:
            return None
        from scipy.optimize import brentq

        def excess(log_alpha: float) -> float:
            return (self.margin(math.exp(log_alpha)) or 0.0) - abs(self.value)

        lowest = math.log(SMALLEST_P)
        if excess(0.0) >= 0:
            return 1.0
        return math.exp(brentq(excess, lowest, 0.0) if excess(lowest) > 0 else lowest)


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
        factor = arm.units / (arm.units - 1)
        variance = float(np.var(own_draws - base_draws, ddof=1)) * factor
        sides = [list(arm.resampled.values()), list(baseline.resampled.values())]
        if paired:
            sides = [[draws - baseline.resampled[seed] for seed, draws in arm.resampled.items()]]
        luck = [(_disagreement(side) * factor, len(side)) for side in sides]
        noise = Noise(
            variance,
            min(arm.units, len(own_draws)) - 1,
            is_of_seeds=False,
            of_each_seed=sum(each for each, _ in luck),
            averaged=sum(each / seeds for each, seeds in luck),
        )
        noises += _unless_rounding(noise, scale)
    gap = fmean(own) - fmean(base)
    return Estimate(gap if abs(gap) > _ROUNDING * scale else 0.0, noises)


def seeds_needed(estimate: Estimate, alpha: float) -> int | None:
    """The seeds in all with which four studies in five would find a gap of this size, if it and
    the spread are as measured. The examples stay the same. None if `MAX_SEEDS` are too few."""
    from scipy.special import stdtrit

    had = [noise.freedom + 1 for noise in estimate.noises if noise.is_of_seeds]
    for seeds in range(min(had) + 1, MAX_SEEDS + 1) if had else ():
        later = _with_seeds(estimate, seeds)
        luck = math.sqrt(sum(noise.variance for noise in later.noises if noise.is_of_seeds))
        if abs(estimate.value) >= (later.margin(alpha) or 0.0) + stdtrit(seeds - 1, _POWER) * luck:
            return seeds
    return None


def _with_seeds(estimate: Estimate, seeds: int) -> Estimate:
    def later(one: Noise) -> Noise:
        if one.is_of_seeds:
            return Noise(one.variance * (one.freedom + 1) / seeds, seeds - 1)
        lasting = max(0.0, one.variance - one.averaged)
        return Noise(lasting + one.of_each_seed / seeds, one.freedom, is_of_seeds=False)

    return Estimate(estimate.value, tuple(map(later, estimate.noises)))


def _disagreement(by_seed: Sequence[NDArray[np.float64]]) -> float:
    """The variance between seeds in how a resample moves their scores."""
    if len(by_seed) < 2:
        return 0.0
    moves = np.array(by_seed) - np.mean(by_seed, axis=1, keepdims=True)
    return float(np.var(moves, axis=0, ddof=1).mean())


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
