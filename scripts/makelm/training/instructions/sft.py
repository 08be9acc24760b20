"""Tunes a model on a user's own rows, or measures its loss on them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from makelm.data.instructions.codec import Example
from makelm.data.instructions.sft_examples import PLAIN_CHAT_TEMPLATE, encode_row, length_limit
from makelm.data.instructions.sft_rows import Row, load_rows
from makelm.errors import UserError, name_some
from makelm.files import read_json
from makelm.models.text_models import TUNING_FILE, TextModel, load_text_model
from makelm.store.context import StepContext
from makelm.store.execute import mark_diverged
from makelm.study.sft_settings import SftLoss, SftTuning
from makelm.training.engines import make_engine
from makelm.training.instructions.objective import Answering, require_causal
from makelm.training.instructions.tuning import Lessons, fp16_warnings, show_warnings, tune_model
from makelm.training.instructions.validation import loss_scores, measure
from makelm.training.loop import Diverged


def tune(context: StepContext) -> dict[str, Any]:
    settings = SftTuning.pick(context.settings)
    result = tune_model(context, settings, partial(_lessons, context, settings))
    if result.get("status") != "ok":
        return result
    folder = context.folder / "model"
    is_chat = read_json(folder / TUNING_FILE)["format"] == "chat"
    if is_chat and not (folder / "chat_template.jinja").exists():
        (folder / "chat_template.jinja").write_text(PLAIN_CHAT_TEMPLATE)
    return result


def measure_loss(context: StepContext) -> dict[str, Any]:
    settings, split = SftLoss.pick(context.settings), context.settings["split"]
    text_model = load_text_model(context.paths["model"], context.paths.get("base"))
    require_causal(text_model.model)
    limit = length_limit(settings.max_length, text_model.positions, text_model.codec)
    examples, warnings = _encode(text_model, load_rows(context.paths["rows"]), limit, split)
    engine = make_engine(context, Answering(text_model.model), settings.precision)
    warnings += fp16_warnings(text_model.model, engine)
    show_warnings(context, warnings)
    losses = measure(engine, examples)
    if not engine.is_leader:
        return {}
    rows = context.input_results["rows"]["fingerprint"]
    try:
        scores = loss_scores(context.folder, split, examples, losses, rows)
    except Diverged as error:
        return mark_diverged(context, str(error))
    return {"status": "ok", "scores": scores, "warnings": warnings}


def _lessons(context: StepContext, settings: SftTuning, text_model: TextModel) -> Lessons:
    limit = length_limit(settings.max_length, text_model.positions, text_model.codec)
    rows, held_out = (load_rows(context.paths[split]) for split in ("train", "validation"))
    encoded, warnings = _encode(text_model, rows, limit, "training")
    validation, more = _encode(text_model, held_out, limit, "validation")
    questions = {row.question for row in rows}
    if known := sum(row.question in questions for row in held_out):
        more.append(f"{known:,} of {len(held_out):,} validation prompts are training prompts too.")
    examples = [example for example in encoded if example]
    is_chat = 2 * sum(row.messages is not None for row in rows) > len(rows)
    form = {"format": "chat"} if is_chat else {"format": "template"}
    return Lessons(
        lambda number, _: examples[number],
        len(examples),
        validation,
        context.input_results["validation"]["fingerprint"],
        f"were shortened to {limit} tokens",
        {**text_model.tuning, **form, "prompt_template": settings.prompt_template},
        {"dropped_examples": len(rows) - len(examples), "max_length": limit},
        [*warnings, *more],
        rows,
    )


def _encode(
    text_model: TextModel, rows: Sequence[Row], limit: int, title: str
) -> tuple[list[Example | None], list[str]]:
    """Each row's example, or None if it has no room for its answer, and a warning about those."""
    codec = text_model.codec
    examples = [encode_row(codec, row, limit) for row in rows]
    lost = [f"({row.place})" for row, example in zip(rows, examples, strict=True) if not example]
    if len(lost) == len(rows):
        raise UserError(
            f"no {title} row has room for its answer in {limit} tokens. Raise max_length."
        )
    warning = (
        f"{len(lost):,} of {len(rows):,} {title} rows have no room for their answer in {limit} "
        f"tokens, and are left out of the loss: {name_some(lost, 3)}."
    )
    return examples, [warning] if lost else []
