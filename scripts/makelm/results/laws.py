"""Fits loss = E + A / N^alpha + B / D^beta (Hoffmann et al., 2022), or the same with one term.

The fit minimises the summed Huber loss of the residuals in log loss. All starts, and all of the
bootstrap's refits, are solved at once by reweighted Levenberg-Marquardt steps.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Interval = tuple[float, float, float]
"""An estimate, and the ends of its 95% interval."""

NUM_REFITS = 400
_DELTA = 1e-3
_EXPONENTS = (0.02, 3.0)
_GRID_STEPS = 25
# With fewer points, most resamples lack a size or a budget, so the noise is drawn anew instead.
_POINTS_TO_RESAMPLE = 50


@dataclass(frozen=True)
class Law:
    """Rows of log E, then log A and the exponent of each term, for variables over `centres`.

    The first row is the fit, and the others are the bootstrap's.
    """

    rows: Array
    centres: Array

    @property
    def floor(self) -> Array:
        return np.asarray(np.exp(self.rows[:, 0]))

    @property
    def exponents(self) -> Array:
        return self.rows[:, 2::2]

    @property
    def factors(self) -> Array:
        return np.asarray(np.exp(self.rows[:, 1::2] + self.exponents * self.centres))

    @property
    def coefficients(self) -> dict[str, Array]:
        factors = dict(zip("AB", self.factors.T, strict=False))
        return {
            "E": self.floor,
            **factors,
            **dict(zip(("alpha", "beta"), self.exponents.T, strict=False)),
        }

    @np.errstate(over="ignore")  # A refit may put the best split at an absurd size.
    def predict(self, variables: ArrayLike) -> Array:
        """From (points, terms) to (rows, points)."""
        return np.asarray(_terms(self.rows, np.log(variables) - self.centres).sum(2))

    def best_parameters(self, product_: float) -> Array:
        """For a law of parameters and tokens, given what the two multiply to."""
        (a, b), (alpha, beta) = self.factors.T, self.exponents.T
        return np.asarray(
            np.exp((np.log(alpha * a / beta / b) + beta * np.log(product_)) / (alpha + beta))
        )


def fit_law(
    variables: ArrayLike,
    losses: ArrayLike,
    *,
    seed: int = 0,
    shifts: ArrayLike = 0.0,
    refits: int = NUM_REFITS,
) -> Law:
    """`variables` is (points, terms). `shifts` has a further error in log loss for each refit,
    which all its points share."""
    logs, observed = np.log(np.asarray(variables, float)), np.log(np.asarray(losses, float))
    centres, (count, terms) = logs.mean(0), logs.shape
    logs, lowest = logs - centres, float(np.exp(observed.min()))
    starts = np.array(
        [
            [
                np.log(floor * lowest),
                *(v for e in powers for v in (np.log((1.1 - floor) * lowest / terms), e)),
            ]
            for floor in (0.05, 0.5, 0.9)
            for powers in product((0.1, 0.4, 1.0), repeat=terms)
        ]
    )
    solved, costs = _solve(starts, logs, observed, np.ones(count), iterations=400)
    best = solved[[costs.argmin()]]
    if not refits:
        return Law(best, centres)
    random, fitted = np.random.default_rng(seed), np.log(_terms(best, logs).sum(2))
    if count >= _POINTS_TO_RESAMPLE:
        weights = random.multinomial(count, np.full(count, 1 / count), refits)
        redrawn = np.tile(observed, (refits, 1))
    else:
        # The noise itself is known only from a few degrees of freedom, as in a t interval.
        spread = np.sqrt(
            ((observed - fitted) ** 2).sum() / random.chisquare(count - best.size, refits)
        )
        weights = np.ones((refits, count))
        redrawn = fitted + spread[:, None] * random.standard_normal((refits, count))
    redrawn += np.reshape(shifts, (-1, 1))
    again, costs = _solve(best.repeat(refits, 0), logs, redrawn, weights, iterations=80)
    if count < _POINTS_TO_RESAMPLE:
        # Few runs can put the fit at an edge, such as E = 0, that no refit from there leaves.
        afresh, lower = _solve(
            _starts_by_grid(logs, redrawn), logs, redrawn, weights, iterations=40
        )
        again = np.where((lower < costs)[:, None], afresh, again)
    return Law(np.concatenate([best, again]), centres)


def interval(values: Array) -> Interval:
    """Of a quantity that is given for each of a law's rows."""
    low, high = np.nanquantile(values[1:], [0.025, 0.975], method="nearest")
    return float(values[0]), float(min(low, values[0])), float(max(high, values[0]))


def _starts_by_grid(logs: Array, observed: Array) -> Array:
    """A row for each row of `observed`. Given its exponents, the law is linear in the rest."""
    grid = np.array(list(product(np.geomspace(*_EXPONENTS, _GRID_STEPS), repeat=logs.shape[1])))
    powers = np.insert(np.exp(-grid[:, None] * logs), 0, 1, axis=2)
    losses = np.exp(observed).T
    factors = (np.linalg.pinv(powers) @ losses).clip(1e-4 * losses.min())
    best = ((powers @ factors - losses) ** 2).sum(1).argmin(0)
    logged = np.log(factors[best, :, np.arange(len(best))])
    return np.asarray(np.insert(logged, np.arange(2, logged.shape[1] + 1), grid[best], axis=1))


def _terms(rows: Array, logs: Array) -> Array:
    """(rows, points, 1 + terms), with E first."""
    floor = np.broadcast_to(rows[:, None, :1], (len(rows), len(logs), 1))
    powers = rows[:, None, 1::2] - rows[:, None, 2::2] * logs
    return np.asarray(np.exp(np.concatenate([floor, powers], 2)))


def _solve(
    rows: Array, logs: Array, observed: Array, weights: Array, iterations: int
) -> tuple[Array, Array]:
    def measure(rows: Array) -> tuple[Array, Array, Array]:
        terms = _terms(rows, logs)
        total = terms.sum(2)
        size = np.abs(residuals := np.log(total) - observed)
        huber = np.where(size < _DELTA, size**2 / 2, _DELTA * (size - _DELTA / 2))
        return terms / total[..., None], residuals, (weights * huber).sum(1)

    damping = np.full(len(rows), 1e-3)
    shares, residuals, costs = measure(rows)
    for _ in range(iterations):
        slopes = np.empty((*residuals.shape, rows.shape[1]))
        slopes[..., 0], slopes[..., 1::2] = shares[..., 0], shares[..., 1:]
        slopes[..., 2::2] = -shares[..., 1:] * logs
        reweighted = slopes.mT * (weights * _DELTA / np.abs(residuals).clip(_DELTA))[:, None]
        curvature = reweighted @ slopes + damping[:, None, None] * np.eye(rows.shape[1])
        steps = np.linalg.solve(curvature, reweighted @ residuals[..., None])[..., 0]
        tried = rows - steps.clip(-1, 1)
        tried[:, 2::2] = tried[:, 2::2].clip(*_EXPONENTS)
        rows = np.where((is_better := measure(tried)[2] < costs)[:, None], tried, rows)
        damping = np.where(is_better, damping / 5, damping * 5).clip(1e-12, 1e6)
        shares, residuals, costs = measure(rows)
    return rows, costs
