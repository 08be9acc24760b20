"""Validation loss, and early stopping that keeps the best weights."""

import logging
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from makelm.config.instructions import EarlyStopping, InstructionTuning
from makelm.data.instructions.codec import Example
from makelm.data.instructions.rows import InstructionRow
from makelm.files import atomic, read_json, read_lines, write_json
from makelm.metrics.scores import make_scores, write_examples
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext
from makelm.store.store import HISTORY, ROW_LOSSES
from makelm.training.engine import Engine
from makelm.training.instructions.objective import collate
from makelm.training.loop import Diverged, Loop
from makelm.training.objective import Tensors

Losses = dict[str, list[float]]
"""For each row, its summed `loss` and its number of `targets`."""
log = logging.getLogger(__name__)

RowExamples = Sequence[Sequence[Example]]
"""Each row's examples: mostly one, none if it has no room, and perhaps more for a conversation."""

_BATCH_SIZE = 8
_LONGEST_INTERVAL = 1000
_TIMED_INTERVAL = 100


def mean_loss(losses: Losses) -> float:
    mean = sum(losses["loss"]) / sum(losses["targets"])
    return mean if math.isfinite(mean) else math.inf


def judge(loss: float, kept: dict[str, Any], stopping: EarlyStopping) -> tuple[bool, bool]:
    """Whether it is the best loss so far, and whether to stop. `kept` is the memory of that."""
    if is_best := loss < kept.get("best_loss", math.inf):
        kept["best_loss"] = loss
    if loss < kept.get("loss_to_beat", math.inf):
        kept["loss_to_beat"], kept["misses"] = loss - stopping.min_delta, 0
    else:
        kept["misses"] = kept.get("misses", 0) + 1
    return is_best, kept["misses"] >= stopping.patience


def note_losses(context: StepContext, step: int, losses: Losses) -> None:
    is_finite = mean_loss(losses) < math.inf
    write_json(context.scratch / f"losses-{step}.json", losses if is_finite else None)


def record_losses(context: StepContext, rows: Sequence[InstructionRow]) -> None:
    """At the end of a run. One that went on from an older checkpoint lacks some, and gets none."""
    paths = context.scratch.glob("losses-*.json")
    noted = {int(path.stem.partition("-")[2]): read_json(path) for path in paths}
    points = read_lines(context.folder / HISTORY)
    steps = [point["step"] for point in points if "validation_loss" in point]
    if steps and sorted(noted) == steps:
        record = {"rows": list(map(_name, rows)), "losses": sorted(noted.items())}
        write_json(context.folder / ROW_LOSSES, record)


def would_end_alike(
    context: StepContext,
    rows: Sequence[InstructionRow],
    stopping: EarlyStopping,
    result: dict[str, Any],
) -> bool:
    """Whether the recorded run, validated on `rows`, would have stopped and chosen as it did."""
    if not (context.folder / ROW_LOSSES).exists():
        return False
    record = read_json(context.folder / ROW_LOSSES)
    known = {name: place for place, name in enumerate(record["rows"])}
    places = [known.get(_name(row)) for row in rows]
    if None in places or not any(record["losses"][0][1]["targets"][place] for place in places):
        return False
    curve = {
        step: mean_loss({name: [each[place] for place in places] for name, each in losses.items()})
        for step, losses in record["losses"]
    }
    kept: dict[str, Any] = {}
    best, last = None, result["steps"]
    for step, loss in curve.items():
        if step == last and not result["stopped_early"]:
            return bool(result["kept_step"] == (best if best and curve[best] < loss else last))
        is_best, stops = judge(loss, kept, stopping)
        best = step if is_best else best
        if stops:
            return bool((step, best) == (last, result["kept_step"]))
    return False


def _name(row: InstructionRow) -> str:
    return digest_of([row.prompt, row.answer, row.messages, row.tools])


def measure(engine: Engine, examples: RowExamples) -> Losses:
    owned = [(row, example) for row, each in enumerate(examples) for example in each]
    owned.sort(key=lambda pair: -len(pair[1]))
    outputs = engine.collect(
        range(len(owned)), lambda part: collate([owned[one][1:] for one in part], packed=False),
        ["example_loss", "example_targets"], _BATCH_SIZE,
    )  # fmt: skip
    losses: Losses = {}
    for name in ("loss", "targets"):
        losses[name] = [0] * len(examples)
        for (row, _), value in zip(owned, outputs[f"example_{name}"].tolist(), strict=True):
            losses[name][row] += value
    return losses


def loss_scores(
    folder: Path, split: str, examples: RowExamples, losses: Losses, rows: object
) -> list[dict[str, Any]]:
    """Losses compare only on the same `rows`, and only if their answers have the same tokens."""
    if mean_loss(losses) == math.inf:
        raise Diverged(f"the {split} loss was not finite")
    write_examples(folder, split, losses)
    targets = [
        [token for one in each for token in one.tokens[one.scored].tolist()]
        for each in examples
        if each
    ]
    fingerprint = digest_of([rows, targets])
    return make_scores(split, {"loss": mean_loss(losses)}, len(targets), fingerprint, task="all")


class Validation:
    """A hook of the loop. The best weights lie in a file of their own, beside the checkpoints."""

    def __init__(
        self, loop: Loop, settings: InstructionTuning, examples: RowExamples,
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
        if not state.step:
            kept["initial_loss"] = min(
                mean_loss(measure(loop.engine, self._examples)), sys.float_info.max
            )
        if not state.step or state.step % self._interval or loop.finished:
            return
        losses = self._measure()
        if not self._stopping:
            return
        is_best, state.stopped = judge(mean_loss(losses), kept, self._stopping)
        if is_best:
            weights = loop.engine.weights()
            if loop.engine.is_rank_zero:
                best = {name: weights[name] for name in self._trained}
                with atomic(self._path) as path:
                    torch.save({"step": state.step, "losses": losses, "weights": best}, path)

    def finish(self) -> tuple[int, Losses, Tensors]:
        """The step to keep, its losses, and those of its weights that are not the last ones."""
        state = self._loop.state
        has_best = "best_loss" in state.kept
        if "initial_loss" in state.kept:
            self._loop.context.measurements["initial_loss"] = state.kept["initial_loss"]
        last = None if state.stopped and has_best else self._measure()
        if has_best and self._loop.engine.is_rank_zero:
            best = torch.load(self._path, "cpu", weights_only=True)
            if last is None or mean_loss(best["losses"]) < mean_loss(last):
                return best["step"], best["losses"], best["weights"]
        return state.step, last or {}, {}

    def _measure(self) -> Losses:
        loop, losses = self._loop, measure(self._loop.engine, self._examples)
        if (loss := mean_loss(losses)) < math.inf:
            loop.record(validation_loss=loss)
        if loop.engine.is_rank_zero:
            log.info("%s: step %d, validation loss %.4f", loop.context.name, loop.state.step, loss)
            if self._stopping:
                note_losses(loop.context, loop.state.step, losses)
        return losses
