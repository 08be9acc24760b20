"""Validation loss, and early stopping that keeps the best weights."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from makelm.data.instructions.codec import Example
from makelm.files import atomic
from makelm.study.instruction_settings import InstructionTuning
from makelm.study.steps import digest_of
from makelm.training.engine import Engine
from makelm.training.instructions.batches import collate
from makelm.training.loop import Diverged, Loop
from makelm.training.objective import Tensors
from makelm.training.scores import make_scores, write_examples

log = logging.getLogger(__name__)

Losses = dict[str, list[float]]
"""For each example, its summed `loss` and its number of `targets`."""

_BATCH_SIZE = 8
_LONGEST_INTERVAL = 1000
_TIMED_INTERVAL = 100


def measure(engine: Engine, examples: Sequence[Example | None]) -> Losses:
    """An example that is None has no targets."""
    kept = {place: example for place, example in enumerate(examples) if example}
    order = sorted(kept, key=lambda place: -len(kept[place]))
    rows = engine.collect(
        order, lambda part: collate([[kept[place]] for place in part], packed=False),
        ["example_loss", "example_targets"], _BATCH_SIZE,
    )  # fmt: skip
    losses: Losses = {}
    for name in ("loss", "targets"):
        values = dict(zip(order, rows[f"example_{name}"].tolist(), strict=True))
        losses[name] = [values.get(place, 0) for place in range(len(examples))]
    return losses


def mean_loss(losses: Losses) -> float:
    mean = sum(losses["loss"]) / sum(losses["targets"])
    return mean if math.isfinite(mean) else math.inf


def loss_scores(
    folder: Path, split: str, examples: Sequence[Example | None], losses: Losses, rows: object
) -> list[dict[str, Any]]:
    """Losses compare only on the same `rows`, and only if their answers have the same tokens."""
    if mean_loss(losses) == math.inf:
        raise Diverged(f"the {split} loss was not finite")
    write_examples(folder, split, losses)
    targets = [example.tokens[example.scored].tolist() for example in examples if example]
    fingerprint = digest_of([rows, targets])
    return make_scores(split, {"loss": mean_loss(losses)}, len(targets), fingerprint, task="all")


class Validation:
    """A hook of the loop. The best weights lie in a file of their own, beside the checkpoints."""

    def __init__(
        self, loop: Loop, settings: InstructionTuning, examples: Sequence[Example | None],
        trained: Sequence[str],
    ) -> None:  # fmt: skip
        """`trained` names the weights that change."""
        self._loop, self._examples, self._trained = loop, examples, trained
        self._stopping, self._path = settings.early_stopping, loop.context.scratch / "best.pt"
        quarter = math.ceil(loop.total_steps / 4) if loop.total_steps else _TIMED_INTERVAL
        usual = min(quarter, math.ceil(loop.feed.steps_per_epoch), _LONGEST_INTERVAL)
        self._interval = settings.eval_interval or usual

    def __call__(self, loop: Loop) -> None:
        state, kept = loop.state, loop.state.kept
        if not state.step or state.step % self._interval or loop.finished:
            return
        losses = self._measure()
        if not self._stopping:
            return
        loss = mean_loss(losses)
        if loss < kept.get("best_loss", math.inf):
            kept["best_loss"] = loss
            weights = loop.engine.weights()
            if loop.engine.is_leader:
                best = {name: weights[name] for name in self._trained}
                with atomic(self._path) as path:
                    torch.save({"step": state.step, "losses": losses, "weights": best}, path)
        if loss < kept.get("loss_to_beat", math.inf):
            kept["loss_to_beat"], kept["misses"] = loss - self._stopping.min_delta, 0
        else:
            kept["misses"] = kept.get("misses", 0) + 1
        state.stopped = kept["misses"] >= self._stopping.patience

    def finish(self) -> tuple[int, Losses, Tensors]:
        """The step to keep, its losses, and those of its weights that are not the last ones."""
        state = self._loop.state
        has_best = "best_loss" in state.kept
        last = None if state.stopped and has_best else self._measure()
        if has_best and self._loop.engine.is_leader:
            best = torch.load(self._path, "cpu", weights_only=True)
            if last is None or mean_loss(best["losses"]) < mean_loss(last):
                return best["step"], best["losses"], best["weights"]
        return state.step, last or {}, {}

    def _measure(self) -> Losses:
        loop, losses = self._loop, measure(self._loop.engine, self._examples)
        if (loss := mean_loss(losses)) < math.inf:
            loop.record(validation_loss=loss)
        if loop.engine.is_leader:
            log.info("%s: step %d, validation loss %.4f", loop.context.name, loop.state.step, loss)
        return losses
