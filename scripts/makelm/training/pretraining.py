"""What every pretraining objective does around the loop: held-out loss, snapshots and saving."""

import hashlib
import logging
import math
import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from makelm.errors import UserError
from makelm.metrics.scores import make_scores, write_examples
from makelm.planning.flops import Flops
from makelm.planning.pretraining import Pretraining
from makelm.plugins import load_function
from makelm.store.context import StepContext
from makelm.store.execute import mark_diverged
from makelm.store.store import remove
from makelm.training.engine import Collate, Engine
from makelm.training.engines import make_engine
from makelm.training.gpu.availability import require_usable_gpu
from makelm.training.gpu.compiling import giving_up_on_failure, has_failed, is_worth_compiling
from makelm.training.loop import Diverged, Loop, total_steps
from makelm.training.objective import DataLoader, LossModule, Tensors
from makelm.training.progress import describe_speed, speed, work_and_peak

log = logging.getLogger(__name__)

_MAX_EVAL_INTERVAL = 1000
_EVALUATIONS_PER_RUN = 4
_TIMED_EVAL_INTERVAL = 500

Save = Callable[[Tensors, Path], None]
"""Writes the model with these weights to a folder."""


@dataclass(frozen=True)
class HeldOut:
    """Fixed examples. The objective gives each one's summed loss and its count of targets as
    `example_loss` and `example_targets`."""

    split: str
    samples: Sequence[int]
    collate: Collate

    def measure(self, engine: Engine, batch_size: int) -> tuple[float, Tensors]:
        rows = engine.collect(
            self.samples, self.collate, ("example_loss", "example_targets"), batch_size
        )
        loss = float(
            rows["example_loss"].double().sum() / rows["example_targets"].sum().clamp(min=1)
        )
        if not math.isfinite(loss):
            raise Diverged("the held-out loss was not finite")
        return loss, rows

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for sample in self.samples:
            for _, values in sorted(self.collate([sample]).tensors.items()):
                digest.update(values.numpy().tobytes())
        return digest.hexdigest()[:20]


def run_pretraining(
    context: StepContext,
    settings: Pretraining,
    objective: LossModule,
    feed: DataLoader,
    held_out: Sequence[HeldOut],
    save: Save,
) -> dict[str, Any]:
    """The first held-out set is scored along the way, and all of them at the end."""
    parameters = sum(parameter.numel() for parameter in objective.parameters())
    flops = objective.flops(settings)
    if "objective" in context.paths:
        load_function("makelm.own_code.steps:use_own_loss")(context, objective)
        flops = None  # It may run the model any number of times.
    settings = _with_budget_in_tokens(context, settings, parameters, flops)
    snapshots, last = settings.snapshots or (), total_steps(settings, feed)
    if last and max(snapshots, default=0) >= last:
        hint = "List only steps before the last in 'snapshots'."
        raise UserError(f"{context.name}: its budget comes to {last:,} steps. {hint}")
    is_open = context.resources.gpus and context.resources.compile is None
    if flops and is_open and objective.path:
        context = _compiled_if_long(context, settings, feed, flops)
    engine = make_engine(context, objective, settings.precision, settings)
    if flops:
        context.measurements.update(work_and_peak(flops, context.resources, engine))
    loop = Loop(context, settings, engine, feed, {step: f"snapshot-{step}" for step in snapshots})
    usual = (
        math.ceil(loop.total_steps / _EVALUATIONS_PER_RUN)
        if loop.total_steps
        else _TIMED_EVAL_INTERVAL
    )
    interval = settings.eval_interval or min(_MAX_EVAL_INTERVAL, usual)

    def validate(loop: Loop) -> None:
        step = loop.state.step
        if (step % interval == 0 or step in snapshots) and not loop.finished:
            loss, _ = held_out[0].measure(engine, settings.batch_size)
            loop.state.kept.setdefault("initial_loss", loss)
            _record(loop, loss)

    def snapshot(loop: Loop) -> None:
        if loop.state.step in snapshots:
            weights, folder = engine.weights(), context.scratch / f"snapshot-{loop.state.step}"
            if engine.is_rank_zero:
                remove(folder)
                save(weights, folder)

    try:
        with giving_up_on_failure(context) if is_open else nullcontext():
            state = loop.run([validate, snapshot])
        measured = [examples.measure(engine, settings.batch_size) for examples in held_out]
    except Diverged as error:
        return mark_diverged(context, str(error)) if engine.is_rank_zero else {}
    _record(loop, measured[0][0])
    weights = engine.weights()
    if not engine.is_rank_zero:
        return {}
    rate = context.measurements["tokens_per_second"]
    context.measurements.update(reached := speed(context.measurements, rate))
    log.info("%s: trained at %s tokens/s%s", context.name, f"{rate:,.0f}", describe_speed(reached))
    save(weights, context.folder / "model")
    snapshots = [step for step in snapshots if step < state.step]  # A rung ends early.
    for step in snapshots:
        # Copied, not moved: until the manifest exists, a restart needs them where they are.
        shutil.copytree(context.scratch / f"snapshot-{step}", context.folder / f"snapshot-{step}")
    scores = []
    for examples, (loss, rows) in zip(held_out, measured, strict=True):
        columns = {
            "loss": rows["example_loss"].tolist(),
            "targets": rows["example_targets"].tolist(),
        }
        write_examples(context.folder, examples.split, {"index": examples.samples, **columns})
        scores += make_scores(
            examples.split, {"loss": loss}, len(examples.samples), examples.fingerprint()
        )
    tokens_at = {point["step"]: point["tokens"] for point in state.history}
    seen = {"snapshots": {str(step): tokens_at[step] for step in sorted(snapshots)}}
    return {
        "status": "ok",
        "scores": scores,
        "initial_loss": state.kept["initial_loss"],
        "steps": state.step,
        "tokens": state.tokens,
        **(seen if snapshots else {}),
        **({"warnings": state.warnings} if state.warnings else {}),
        "epochs": state.step / feed.steps_per_epoch,
        "parameters": parameters,
        "corpora": [context.input_results.get(role, {}) for role in context.roles("corpus")],
    }


def _with_budget_in_tokens(
    context: StepContext, settings: Pretraining, parameters: int, flops: Flops | None
) -> Pretraining:
    """For the budgets that depend on the model."""
    if settings.tokens_per_parameter:
        tokens = settings.tokens_per_parameter * parameters
    elif not settings.flops:
        return settings
    elif flops:
        tokens = settings.flops / flops.training()
    else:
        hint = "Give the budget in 'tokens'."
        raise UserError(f"{context.name}: this model's FLOPs can't be counted. {hint}")
    return settings.model_copy(update={"tokens": max(1, round(tokens))})


def _compiled_if_long(
    context: StepContext, settings: Pretraining, feed: DataLoader, flops: Flops
) -> StepContext:
    require_usable_gpu()
    per_update, steps = flops.training() * feed.tokens_per_step, total_steps(settings, feed)
    if has_failed(context) or not is_worth_compiling(
        context.resources, per_update, steps, settings.hours
    ):
        return context
    log.info("%s: compiling, so the first update takes a minute or more", context.name)
    return replace(context, resources=context.resources.model_copy(update={"compile": True}))


def _record(loop: Loop, loss: float) -> None:
    loop.record(validation_loss=loss)
    if loop.engine.is_rank_zero:
        log.info("%s: step %d, held-out loss %.3f", loop.context.name, loop.state.step, loss)
