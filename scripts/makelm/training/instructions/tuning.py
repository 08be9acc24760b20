"""One trial of instruction tuning, whatever its examples come from."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from makelm.config.instructions import InstructionTuning
from makelm.data.instructions.codec import Example
from makelm.data.instructions.rows import InstructionRow
from makelm.data.instructions.tuned_prompts import record_prompts
from makelm.files import write_json
from makelm.models.adapters import AdapterConfig, add_lora, add_p_tuning, save_tuned
from makelm.models.generation import save_end_ids
from makelm.models.text_models import TUNING_FILE, TextModel, load_text_model
from makelm.planning.architectures import architecture_of
from makelm.planning.model_checks import FP16_WARNING
from makelm.store.context import StepContext
from makelm.store.execute import mark_diverged
from makelm.training.continuation import seed_after
from makelm.training.engine import Engine
from makelm.training.engines import make_engine
from makelm.training.instructions.objective import (
    AnswerDataLoader,
    Answering,
    can_pack,
    require_causal,
)
from makelm.training.instructions.validation import RowExamples, Validation, loss_scores
from makelm.training.loop import Diverged, Loop, seed_rng

log = logging.getLogger(__name__)

# A CPU gains nothing from wider passes, and short ones need little padding.
_TOKENS_PER_PASS_ON_CPU = 768


@dataclass(frozen=True)
class Lessons:
    example: Callable[[int, int], Example]
    """Takes an example's number and the epoch."""
    count: int
    validation: RowExamples
    validation_rows: str
    """Identifies them, whatever the model."""
    cut_means: str
    """What happened to an example that was too long."""
    record: dict[str, Any]
    """For the saved model's `TUNING_FILE`."""
    facts: dict[str, Any] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    own_rows: Sequence[InstructionRow] = ()
    """A user's rows, whose prompts the saved model remembers."""
    are_known: bool = False
    """Whether the starting model has been tuned on some of them."""


def fp16_warnings(model: Any, engine: Engine) -> list[str]:
    overflows = architecture_of(model.config.model_type).overflows_in_fp16
    return [FP16_WARNING] if overflows and engine.precision == "fp16" else []


def show_warnings(context: StepContext, warnings: Sequence[str]) -> None:
    for warning in warnings:
        log.warning("Warning: %s: %s", context.name, warning)


def tune_model(
    context: StepContext, settings: InstructionTuning, read: Callable[[TextModel], Lessons]
) -> dict[str, Any]:
    seed, paths = context.settings["seed"], context.paths
    text_model = load_text_model(paths["model"], paths.get("base"), dropout=settings.dropout)
    model = text_model.model
    require_causal(model)
    parameters = sum(weight.numel() for weight in model.parameters())
    seed_rng(seed)
    adapter = _add_adapter(model, settings)
    trained = {name: one.numel() for name, one in model.named_parameters() if one.requires_grad}
    named = model.named_parameters(remove_duplicate=False)
    changing = [name for name, weight in named if weight.requires_grad]
    lessons, objective = read(text_model), Answering(model)
    warnings, pack_size = list(lessons.warnings), settings.pack_size
    if pack_size and not can_pack(objective, text_model.codec):
        warnings.append(f"'{model.config.model_type}' can't keep packed rows apart: not packed.")
        pack_size = None
    order = seed_after(paths["model"], seed) if lessons.are_known else seed
    feed = AnswerDataLoader(lessons.example, lessons.count, settings.batch_size, order, pack_size)
    context = _with_short_passes(context, pack_size or feed.mean_length)
    engine = make_engine(context, objective, settings.precision, settings)
    warnings += fp16_warnings(model, engine)
    show_warnings(context, warnings)
    loop = Loop(context, settings, engine, feed)
    validation = Validation(loop, settings, lessons.validation, changing)
    try:
        state = loop.run([_count_examples, *([validation] if lessons.validation else [])])
        step, losses, best = validation.finish() if lessons.validation else (state.step, {}, {})
        weights = engine.weights() | best
        if not engine.is_rank_zero:
            return {}
        if not all(weights[name].isfinite().all() for name in trained):
            raise Diverged("its weights were not finite")
        scores = losses and loss_scores(
            context.folder, "validation", lessons.validation, losses, lessons.validation_rows
        )
    except Diverged as error:
        return mark_diverged(context, str(error)) if engine.is_rank_zero else {}
    folder = save_tuned(context, model, weights, adapter, merge=settings.lora.merge)
    if lessons.record["format"] == "chat":
        save_end_ids(text_model, folder)
    write_json(folder / TUNING_FILE, lessons.record)
    record_prompts(folder, lessons.own_rows, paths["model"])
    seen, cut = state.kept["examples"], state.kept["cut"]
    if cut:
        warnings.append(f"In training, {cut:,} of {seen:,} examples {lessons.cut_means}.")
        show_warnings(context, warnings[-1:])
    return {
        "status": "ok", "scores": scores or [], "steps": state.step, "kept_step": step,
        "stopped_early": state.stopped, "tokens": state.tokens, "parameters": parameters,
        "trained_parameters": sum(trained.values()), "train_examples": lessons.count,
        "truncated_examples": cut, "warnings": warnings + state.warnings, **lessons.facts,
    }  # fmt: skip


def _add_adapter(model: Any, settings: InstructionTuning) -> AdapterConfig | None:
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    if settings.method == "p_tuning":
        return add_p_tuning(model, settings.p_tuning, task)
    return add_lora(model, settings.lora, task) if settings.method == "lora" else None


def _with_short_passes(context: StepContext, row_length: float) -> StepContext:
    resources = context.resources
    if resources.gpus or resources.micro_batch_size:
        return context
    size = max(1, round(_TOKENS_PER_PASS_ON_CPU / row_length))
    return replace(context, resources=resources.model_copy(update={"micro_batch_size": size}))


def _count_examples(loop: Loop) -> None:
    assert isinstance(loop.feed, AnswerDataLoader)
    state = loop.state
    examples = [one for row in loop.feed.rows(state.step - 1) for one in row] if state.step else []
    state.kept["examples"] = state.kept.get("examples", 0) + len(examples)
    state.kept["cut"] = state.kept.get("cut", 0) + sum(example.is_cut for example in examples)
