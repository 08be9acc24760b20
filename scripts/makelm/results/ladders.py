"""One arm's runs at several sizes and budgets, the law that fits them, and its check."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from makelm.planning.runs import Labels
from makelm.results.laws import NUM_REFITS, Array, Law, fit_law

SCALE_STEP = 1.2
"""Sizes or budgets that differ by less than this factor count as the same scale."""
# In doublings. Less than this beside the main trend, and size and tokens can't be told apart.
_LEAST_SPREAD = 0.2
_SPARE_POINTS = 2


@dataclass(frozen=True)
class Point:
    parameters: float
    tokens: float
    flops: float
    loss: float
    by_seed: dict[int, float]


@dataclass(frozen=True, eq=False)
class Arm:
    labels: Labels
    name: str
    points: list[Point]
    """By compute."""
    examples: Any = None
    """Scores compare only where this is the same."""
    seed: int = 0

    @cached_property
    def has_two_terms(self) -> bool:
        """Whether the runs tell the effect of size from that of tokens."""
        logs = np.log2([[point.parameters, point.tokens] for point in self.points])
        if len(logs) < 5 + _SPARE_POINTS or any(len(set(one.round(1))) < 3 for one in logs.T):
            return False
        return bool(np.linalg.eigvalsh(np.cov(logs.T))[0] > _LEAST_SPREAD**2)

    @cached_property
    def law(self) -> Law | None:
        """In parameters and tokens or, failing that, in compute along the best runs."""
        if len(self.fitted) < 3 + _SPARE_POINTS:
            return None
        variables, losses = self.variables(self.fitted), [point.loss for point in self.fitted]
        shifts = 0.0 if self._seed_noise is None else self._seed_noise.mean(1)
        return fit_law(variables, losses, seed=self.seed, shifts=shifts)

    @cached_property
    def fitted(self) -> list[Point]:
        """A law in compute would be misled by models that are far too small or too large."""
        if self.has_two_terms or len({round(math.log2(p.parameters), 1) for p in self.points}) == 1:
            return self.points
        return [
            p for n, p in enumerate(self.points) if all(p.loss < q.loss for q in self.points[:n])
        ]

    def variables(self, points: Sequence[Point]) -> Array:
        return np.array(
            [[p.parameters, p.tokens] if self.has_two_terms else [p.flops] for p in points]
        )

    @cached_property
    def left_out(self) -> float:
        """The largest run's loss, as the others predict it."""
        *others, largest = self.fitted
        law = fit_law(self.variables(others), [point.loss for point in others], refits=0)
        return float(law.predict(self.variables([largest]))[0, 0])

    @cached_property
    def flops_per_parameter_token(self) -> float:
        largest = max(self.points, key=lambda point: point.parameters)
        return largest.flops / largest.parameters / largest.tokens

    @cached_property
    def residuals(self) -> Array:
        """Of each fitted run's log loss about the law."""
        assert self.law
        by_law = self.law.predict(self.variables(self.fitted))[0]
        return np.asarray(np.log([point.loss for point in self.fitted] / by_law))

    @cached_property
    def noise(self) -> Array:
        """(refits, fitted runs): errors in log loss. With one seed, all that the law leaves
        unexplained counts as noise."""
        if self._seed_noise is not None:
            return self._seed_noise
        assert self.law
        random, count = np.random.default_rng([self.seed, 1]), len(self.fitted)
        freedom = random.chisquare(count - self.law.rows.shape[1], (NUM_REFITS, 1))
        spread = np.sqrt((self.residuals**2).sum() / freedom)
        return np.asarray(spread * random.standard_normal((NUM_REFITS, count)))

    @cached_property
    def _seed_noise(self) -> Array | None:
        """A seed's luck is shared by its runs, and by other arms, which draw the same numbers."""
        seeds = sorted(set.intersection(*(set(point.by_seed) for point in self.fitted)))
        if (count := len(seeds)) < 2:
            return None
        logs = np.log([[point.by_seed[seed] for point in self.fitted] for seed in seeds])
        random = np.random.default_rng(seeds)
        normal = random.standard_normal((NUM_REFITS, count)) @ (logs - logs.mean(0))
        return np.asarray(normal / np.sqrt(count * random.chisquare(count - 1, (NUM_REFITS, 1))))
