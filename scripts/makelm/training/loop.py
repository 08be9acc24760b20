"""The one training loop. A resumed run equals an unbroken one, bit for bit."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import torch

from makelm.config.training import Training
from makelm.planning.decisions import RUNG
from makelm.store.context import StepContext
from makelm.store.store import remove
from makelm.store.time_limits import LIMITS, Paused
from makelm.store.trunks import add_point
from makelm.training.checkpoints import Action, Checkpoints, Stopping
from makelm.training.engine import SKIPPED, Engine
from makelm.training.objective import DataLoader, Tensors
from makelm.training.optimizers import make_schedule, warmup_length
from makelm.training.progress import Progress

log = logging.getLogger(__name__)

_POINTS_PER_CURVE = 100
_MAX_LOG_INTERVAL = 100
_TIMED_LOG_INTERVAL = 10
# A run that ends this many times above its first loss has blown up, though not to infinity.
_BLOW_UP = 1000
# fp16 skips a few updates while it finds its loss scale. More than this share is worth a note.
_USUAL_SKIPS = 0.05


class Diverged(Exception):
    """Training gave no usable model. The message says how that showed."""


@dataclass
class State:
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    stopped: bool = False
    """Set by a hook to end the run early."""
    history: list[dict[str, Any]] = field(default_factory=list)
    pending: dict[str, float] = field(default_factory=dict)
    """Sums since the last point of the curve."""
    kept: dict[str, Any] = field(default_factory=dict)
    """For hooks: plain values that must survive a restart."""
    reached: dict[str, dict[str, float]] = field(default_factory=dict)
    """By key, in order: the `tokens` and `seconds` up to which each step has taken this run."""

    @property
    def warnings(self) -> list[str]:
        """For the step's result, from where they reach the tables."""
        if (skipped := self.kept.get(SKIPPED, 0)) <= _USUAL_SKIPS * self.step:
            return []
        return [f"fp16 skipped {skipped:,} of {self.step:,} updates, whose gradients overflowed."]


Hook = Callable[["Loop"], None]
"""Called on every process before the first update and after each one, before its checkpoint."""


def total_steps(settings: Training, feed: DataLoader) -> int | None:
    """None for a budget in hours."""
    if settings.epochs:
        return max(1, math.ceil(round(settings.epochs * feed.steps_per_epoch, 6)))
    if settings.tokens:
        return math.ceil(settings.tokens / feed.tokens_per_step)
    return settings.steps


def seed_rng(*numbers: int) -> None:
    """Start torch's generators from these numbers alone."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0])
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.manual_seed(seed)


class Loop:
    def __init__(
        self,
        context: StepContext,
        settings: Training,
        engine: Engine,
        feed: DataLoader,
        saves: Mapping[int, str] | None = None,
    ) -> None:
        """`saves` names what hooks put in the scratch folder, by the update at which they do."""
        self.context, self.settings, self.engine, self.feed = context, settings, engine, feed
        self.total_steps = total_steps(settings, feed)
        self.state = State()
        self._length = self.total_steps or settings.hours or 0.0
        self._rate = make_schedule(
            settings.schedule, settings.learning_rate, self._length,
            timed=not self.total_steps, plugin_file=context.paths.get("schedule"),
        )  # fmt: skip
        self._checkpoints = Checkpoints(
            context.scratch,
            settings.checkpoint_interval,
            runs_user_code="optimizer" in context.paths,
        )
        usual = self.total_steps // _POINTS_PER_CURVE if self.total_steps else _TIMED_LOG_INTERVAL
        self._log_interval = settings.log_interval or min(_MAX_LOG_INTERVAL, max(1, usual))
        self._sums: Tensors = {}
        self._stopping = Stopping(self._checkpoints, engine.state_bytes)
        # How many updates are the same under any longer budget.
        self._trunk_end = 0
        if self.total_steps and engine.broadcast(bool(context.trunk)):
            self._trunk_end = settings.schedule.cooldown_start(self.total_steps)
        # A rung stops here, though hooks see a run that goes on.
        self._rung_end = math.inf
        if self.total_steps and RUNG in context.settings:
            self._rung_end = math.ceil(round(context.settings[RUNG] * self.total_steps, 6))
        self._resume(saves or {})
        self._progress = Progress(context, self.state.history, active=engine.is_rank_zero)

    @property
    def position(self) -> float:
        return self.state.step if self.total_steps else self.state.seconds / 3600

    @property
    def finished(self) -> bool:
        return self.state.stopped or self.position >= self._length

    def record(self, **values: float) -> dict[str, Any]:
        """Add a point to the curves. Every process must call this."""
        self._settle()
        return self._add_point(values)

    def _add_point(self, values: dict[str, float]) -> dict[str, Any]:
        state = self.state
        point = {
            "step": state.step,
            "tokens": state.tokens,
            "seconds": round(state.seconds, 3),
            **values,
        }
        state.history.append(point)
        self._progress.record(point)
        return point

    def run(self, hooks: Sequence[Hook] = ()) -> State:
        """Train to the end of the budget, or raise `Diverged`, or `Paused` at a time limit."""
        outcome = "failed"
        try:
            with LIMITS.deferring():
                self._train(hooks)
            outcome = "finished"
        except Diverged:
            outcome = "diverged"
            raise
        except Paused:
            outcome = "paused"
            raise
        finally:
            self._progress.close(outcome)
        return self.state

    def save_checkpoint(self) -> None:
        started = time.monotonic()
        self._settle()
        state = self.state
        state.reached[self.context.key] = {"tokens": state.tokens, "seconds": state.seconds}
        saved = {"engine": self.engine.state(), "loop": asdict(self.state)}
        if self.engine.is_rank_zero:
            self._checkpoints.save(self.state.step, saved, started)
            LIMITS.record_time()

    def _train(self, hooks: Sequence[Hook]) -> None:
        state = self.state
        self._check_warmup()
        with self._stopping.timing():
            for hook in hooks if state.step == 0 else ():
                hook(self)
        self.engine.objective.train()
        self._share()  # A kill may have come between the checkpoint and its sharing.
        origin = time.monotonic() - state.seconds
        while not self.finished and state.step < self._rung_end:
            with self._stopping.timing():
                rate = self._update()
                if state.step % self._log_interval == 0 or state.step == self.total_steps:
                    self._settle()  # The clock must not run ahead of a GPU.
                state.seconds = time.monotonic() - origin
                if not self.total_steps:
                    state.seconds = self.engine.broadcast(state.seconds)
                if state.step % self._log_interval == 0 or self.finished:
                    self._log(rate)
                for hook in hooks:
                    hook(self)
            if self._is_at_fork():
                self.save_checkpoint()
                self._share()
            self._save_or_stop()
        self._settle()
        self._report_skips()
        self._check_outcome()
        self.engine.record_peak_memory()
        self.context.measurements.update(
            train_seconds=round(state.seconds, 3), tokens_per_second=state.tokens / state.seconds
        )
        if others := {key: one for key, one in state.reached.items() if key != self.context.key}:
            self.context.measurements["inherited"] = others

    def _is_at_fork(self) -> bool:
        """Whether other steps may want to go on from here."""
        state = self.state
        ends_rung = self._rung_end < math.inf and (state.stopped or state.step == self._rung_end)
        return ends_rung or 0 < state.step == self._trunk_end

    def _share(self) -> None:
        """Leave the checkpoint just saved for other steps, if they can use it."""
        context, step = self.context, self.state.step
        trunk = context.trunk if step <= self._trunk_end else context.rungs
        if trunk and self.engine.is_rank_zero and self._is_at_fork():
            add_point(trunk, step, self._checkpoints.path_at(step), context.key)

    def _check_warmup(self) -> None:
        warmup = warmup_length(self.settings.schedule, self._length)
        if warmup and self.total_steps == 1:
            self._note(
                "Warning: warmup gives the only update the learning rate 0, so nothing is learned. "
                "Train for longer, or set the warmup in 'schedule' to 0"
            )
        elif warmup >= self._length:
            self._note(
                "Warning: warmup outlasts the run, so the peak learning rate is never reached"
            )

    def _save_or_stop(self) -> None:
        engine, step = self.engine, self.state.step
        action = engine.all_reduce_max(
            self._stopping.action(step, finished=self.finished, is_rank_zero=engine.is_rank_zero)
        )
        if action >= Action.SAVE:
            self.save_checkpoint()
        if action > Action.SAVE:
            engine.gather(None)  # The first rank to end takes rank 0 with it.
            self._note(f"saved a checkpoint at step {step}, since time is up")
            if action == Action.TIME_OUT:
                raise LIMITS.timed_out(self.context.resources.timeout)
            raise Paused

    def _resume(self, saves: Mapping[int, str]) -> None:
        engine, context = self.engine, self.context
        ends = ((context.trunk, self._trunk_end), (context.rungs, math.inf))
        trunks = {trunk: min(end, self._rung_end) for trunk, end in ends if trunk}
        found = self._checkpoints.furthest(trunks, saves) if engine.is_rank_zero else None
        if path := engine.broadcast(found):
            saved = self._checkpoints.load(path, mapped=engine.is_sharded)
            self.engine.load_state(saved["engine"])
            self.state = State(**saved["loop"])
            self._note(f"continuing from the checkpoint at step {self.state.step}")
        for updates, name in saves.items() if engine.is_rank_zero else ():
            if updates > self.state.step:  # Left by a kill. It must not get onto the trunk.
                remove(context.scratch / name)

    def _update(self) -> float:
        step, rate = self.state.step, self._rate(self.position)
        # Dropout is seeded afresh at each step, so checkpoints need no generator state.
        seed_rng(self.context.settings["seed"], step + 1, self.engine.rng_rank)
        self.engine.objective.begin_update(self.position, self._length)
        samples = self.feed.samples(step)
        if step + 1 != self.total_steps:
            self.engine.prefetch(self.feed, step + 1)
        for name, value in self.engine.update(samples, self.feed.collate, rate).items():
            self._sums[name] = self._sums.get(name, 0) + value.double()
        self.state.step += 1
        return rate

    def _settle(self) -> None:
        """Move the sums to the host. Done rarely, since it waits for the device."""
        state, own = self.state, {name: float(value) for name, value in self._sums.items()}
        self._sums = {}
        for sums in self.engine.gather(own):
            state.tokens += round(sums.get("tokens", 0))
            if SKIPPED in sums:
                state.kept[SKIPPED] = state.kept.get(SKIPPED, 0) + round(sums.pop(SKIPPED))
            for name, value in sums.items():
                state.pending[name] = state.pending.get(name, 0.0) + value
        if not math.isfinite(state.pending.get("loss", 0.0)):
            raise Diverged(f"the loss was not finite by step {state.step}")

    def _log(self, rate: float) -> None:
        if not self.total_steps:
            self._settle()  # Only the clock has just said that this is the last step.
        state = self.state
        sums, state.pending = state.pending, {}
        targets, tokens = sums.pop("targets"), sums.pop("tokens")
        since = next(
            (point["seconds"] for point in reversed(state.history) if "loss" in point), 0.0
        )
        means = {name: total / max(1, targets) for name, total in sums.items()}
        speed = tokens / max(state.seconds - since, 1e-3)
        point = self._add_point(means | {"learning_rate": rate, "tokens_per_second": speed})
        left = state.seconds * max(0.0, self._length / self.position - 1)
        self._progress.show(point, self.total_steps, left)

    def _report_skips(self) -> None:
        state = self.state
        if SKIPPED not in state.kept:
            return
        skipped = self.context.measurements[SKIPPED] = state.kept[SKIPPED]
        if skipped:
            self._note(
                f"Warning: fp16 skipped {skipped:,} of {state.step:,} updates, whose gradients "
                "overflowed. 'precision: bf16' and fp32 skip none"
            )

    def _check_outcome(self) -> None:
        losses = [point["loss"] for point in self.state.history if "loss" in point]
        if losses and losses[-1] > _BLOW_UP * max(1.0, losses[0]):
            raise Diverged(f"the loss rose from {losses[0]:.3g} to {losses[-1]:.3g}")

    def _note(self, message: str) -> None:
        if self.engine.is_rank_zero:
            log.info("%s: %s", self.context.name, message)
