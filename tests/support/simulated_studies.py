"""Studies with a known truth, put through the report's own bootstrap and interval.

`python tests/support/simulated_studies.py` prints the table in docs/results.md.
"""

from dataclasses import dataclass

import numpy as np

from makelm.metrics.metric import Metric
from makelm.results.intervals import Sample, difference
from makelm.results.resampling import resample

STUDIES, TUNING_SEEDS, EXAMPLES = 2000, 2, 100


@dataclass(frozen=True)
class World:
    """Standard deviations of one arm's score, in points, by their source."""

    pretraining: float = 0.2
    tuning: float = 0.2
    examples: float = 0.2


WORLDS = {
    "pretraining": World(pretraining=1.0),
    "fine-tuning": World(tuning=1.0),
    "examples": World(examples=1.0),
}


def draw_arm(random, world, seeds, mean):
    """Which examples suit an arm is the same for all its seeds: more seeds can't average it out."""
    suits = random.normal(0, world.examples * EXAMPLES**0.5, EXAMPLES)
    pretraining = random.normal(0, world.pretraining, (seeds, 1, 1))
    tuning = random.normal(0, world.tuning, (seeds, TUNING_SEEDS, 1))
    luck = random.normal(0, 0.1 * EXAMPLES**0.5, (seeds, TUNING_SEEDS, EXAMPLES))
    return (mean + suits + pretraining + tuning + luck).mean(1)


def as_sample(scores):
    """A mean's resamples are linear in it, so one call stands for all the seeds' own."""
    score = {"metric": "m", "value": scores.mean(), "fingerprint": ""}
    resampled = resample({"m": scores.mean(0)}, score, Metric("m", higher_is_better=True))
    return Sample(dict(enumerate(scores.mean(1).tolist())), {0: resampled.values}, resampled.units)


def simulate(name, seeds, gap):
    """The shares of studies whose interval holds the true gap, and whose p is under 0.05.

    `gap` counts standard deviations of one seed's score, with all sources of variance together.
    """
    world = WORLDS[name]
    random = np.random.default_rng([seeds, gap, list(WORLDS).index(name)])
    gap *= (world.pretraining**2 + world.tuning**2 / TUNING_SEEDS + world.examples**2) ** 0.5
    covered = called = 0
    for _ in range(STUDIES):
        # Both arms find the same examples hard, and share some of each seed's luck.
        shared = random.normal(0, 20, EXAMPLES) + random.normal(0, 1, (seeds, 1))
        arm, baseline = (draw_arm(random, world, seeds, 70 + shift) + shared for shift in (gap, 0))
        estimate = difference(as_sample(arm), as_sample(baseline), paired=True)
        covered += abs(estimate.value - gap) <= estimate.margin()
        called += estimate.p_value() < 0.05
    return covered / STUDIES, called / STUDIES


if __name__ == "__main__":
    for name in WORLDS:
        for seeds in (3, 5):
            (_, false), (covered, found) = simulate(name, seeds, 0), simulate(name, seeds, 3)
            print(f"| {name} | {seeds} | {covered:.1%} | {false:.1%} | {found:.1%} |")
