"""Which examples a trial trains and is scored on. They depend on `subset_seed` alone."""

import numpy as np

from makelm.config.head_tuning import HeadTuning, Scoring
from makelm.errors import UserError
from makelm.training.sampling import Indices

_TRAIN, _DEV = 0, 1


def dev_examples(size: int, settings: Scoring) -> Indices:
    order = np.random.default_rng([settings.subset_seed, _DEV]).permutation(size)
    return np.sort(order[: settings.max_eval_examples])


def train_and_holdout(classes: Indices, settings: HeadTuning) -> tuple[Indices, Indices]:
    """`classes` has each example's class, or zeros if it has none. Small subsets nest in large."""
    order = np.random.default_rng([settings.subset_seed, _TRAIN]).permutation(len(classes))
    held = (
        max(1, round(settings.holdout_fraction * len(order)))
        if settings.select_on == "holdout"
        else 0
    )
    holdout, rest = order[:held], order[held:]
    if not len(rest):
        raise UserError("no training example is left. Lower 'holdout_fraction', or add examples.")
    per_label = getattr(settings, "examples_per_label", None)
    if per_label or settings.train_fraction:
        members = [rest[classes[rest] == label] for label in np.unique(classes)]
        share = settings.train_fraction
        rest = np.concatenate([group[: _quota(len(group), share, per_label)] for group in members])
    return np.sort(rest[: settings.max_train_examples]), np.sort(holdout)


def _quota(available: int, share: float | None, per_label: int | None) -> int:
    if share:
        return max(1, round(share * available))
    assert per_label
    if per_label > available:
        message = f"one class has only {available} training examples"
        raise UserError(f"{message}. Lower 'examples_per_label' from {per_label}.")
    return per_label
