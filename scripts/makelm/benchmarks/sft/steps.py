"""Tunes a model on a user's own rows, measures its loss on them, and answers their prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from makelm.benchmarks.sft.conversations import answer_places, encode_rows, length_limit
from makelm.benchmarks.sft.settings import SftLoss, SftTuning
from makelm.config.instructions import DEFAULT_TEMPLATE
from makelm.config.resources import Resources
from makelm.data.instructions.chat_templates import PLAIN_CHAT_TEMPLATE, question_ids
from makelm.data.instructions.codec import Example, Ids
from makelm.data.instructions.rows import InstructionRow, load_rows
from makelm.data.instructions.tuned_prompts import count_tuned_on
from makelm.data.tokenizers.lost_text import count_lost_text_of, report_lost_text
from makelm.errors import UserError, name_some
from makelm.files import read_json, read_lines, write_lines
from makelm.models.text_models import TUNING_FILE, TextModel, load_text_model
from makelm.store.context import StepContext
from makelm.store.execute import mark_diverged
from makelm.store.store import HISTORY
from makelm.training.engines import make_engine
from makelm.training.instructions.answering import Answerer, Questions
from makelm.training.instructions.objective import Answering, require_causal
from makelm.training.instructions.tuning import Lessons, fp16_warnings, show_warnings, tune_model
from makelm.training.instructions.validation import (
    loss_scores,
    measure,
    record_losses,
    would_end_alike,
)
from makelm.training.loop import Diverged

_SPLIT = "validation"


def tune(context: StepContext) -> dict[str, Any]:
    settings = SftTuning.pick(context.settings)
    result = tune_model(context, settings, partial(_lessons, context, settings))
    if result.get("status") != "ok":
        return result
    if settings.early_stopping:
        record_losses(context, load_rows(context.paths["validation"]))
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
    if not engine.is_rank_zero:
        return {}
    rows = context.input_results["rows"]["fingerprint"]
    try:
        scores = loss_scores(context.folder, split, examples, losses, rows)
    except Diverged as error:
        return mark_diverged(context, str(error))
    return {"status": "ok", "scores": scores, "warnings": warnings}


def overlap_warnings(
    rows: Sequence[InstructionRow], held_out: Sequence[InstructionRow]
) -> list[str]:
    questions = {row.question for row in rows}
    known = sum(row.question in questions for row in held_out)
    warning = f"{known:,} of {len(held_out):,} validation prompts are training prompts too."
    return [warning] if known else []


def _lessons(context: StepContext, settings: SftTuning, text_model: TextModel) -> Lessons:
    limit = length_limit(settings.max_length, text_model.positions, text_model.codec)
    rows, held_out = (load_rows(context.paths[split]) for split in ("train", "validation"))
    encoded, warnings = _encode(text_model, rows, limit, "training")
    validation, more = _encode(text_model, held_out, limit, "validation")
    more += overlap_warnings(rows, held_out)
    examples = [example for each in encoded for example in each]
    is_chat = 2 * sum(row.messages is not None for row in rows) > len(rows)
    form = {"format": "chat"} if is_chat else {"format": "template"}
    return Lessons(
        lambda number, _: examples[number],
        len(examples),
        validation,
        context.input_results["validation"]["fingerprint"],
        f"were shortened to {limit} tokens",
        {**text_model.tuning, **form, "prompt_template": settings.prompt_template},
        {"dropped_examples": encoded.count([]), "max_length": limit},
        [*warnings, *more],
        rows,
        are_known=bool(count_tuned_on(context.paths["model"], rows)),
    )


def _encode(
    text_model: TextModel, rows: Sequence[InstructionRow], limit: int, title: str
) -> tuple[list[list[Example]], list[str]]:
    """Each row's examples, and warnings about all that the loss leaves out."""
    examples, omissions = encode_rows(text_model.codec, rows, limit)
    lost = [f"({row.place})" for row, each in zip(rows, examples, strict=True) if not each]
    if len(lost) == len(rows):
        raise UserError(
            f"no {title} row has room for its answer in {limit} tokens. Raise max_length."
        )
    warning = (
        f"{len(lost):,} of {len(rows):,} {title} rows have no room for their answer in {limit} "
        f"tokens, and are left out of the loss: {name_some(lost, 3)}."
    )
    answers = sum(len(answer_places(row)) for row in rows)
    more = [
        f"Of {answers:,} answers in the {title} conversations, {count:,} {fate}."
        for fate, count in omissions.items()
    ]
    return examples, [warning, *more] if lost else more


def answer(context: StepContext) -> dict[str, Any]:
    return Answerer(context, _questions).do_rest()


def answer_part(context: StepContext) -> dict[str, Any]:
    return Answerer(context, _questions).do_part()


def _questions(context: StepContext, text_model: TextModel) -> Questions:
    settings, codec, positions = context.settings, text_model.codec, text_model.positions
    rows = load_rows(context.paths["test"])
    limit = length_limit(settings["max_length"], positions, codec)
    if positions and not codec.has_encoder:
        limit = min(limit, positions - codec.virtual_tokens - settings["max_new_tokens"])

    def prompt(number: int) -> tuple[Ids, bool]:
        ids = question_ids(codec, rows[number])
        return codec.keep_end(ids, limit), len(ids) > limit

    turns = (turn["content"] or "" for row in rows for turn in row.messages or ())
    texts = [*turns, *(row.prompt + row.answer for row in rows if row.prompt)]
    report_lost_text(context, count_lost_text_of(text_model.tokenizer, texts), "the answered rows")
    warnings = list(_warnings(context, text_model, rows))
    return Questions(prompt, len(rows), f"lost their start, to fit in {limit} tokens", warnings)


def _warnings(
    context: StepContext, text_model: TextModel, rows: list[InstructionRow]
) -> Iterator[str]:
    if known := count_tuned_on(context.paths["model"], rows):
        yield (
            f"The model was tuned on {known:,} of {len(rows):,} answered prompts, which flatters "
            "its scores. Remove them from the training rows."
        )
    tuned_for_chat = not text_model.tuning or text_model.tuning.get("format") == "chat"
    expects_chat = text_model.tokenizer.chat_template and tuned_for_chat
    is_bare = context.settings["prompt_template"] == DEFAULT_TEMPLATE
    if expects_chat and is_bare and any(row.messages is None for row in rows):
        yield (
            "The prompts bypass the model's chat template, and a chat model may then answer "
            "nothing. For a fair score, write the rows as 'messages'."
        )


def revalidate(context: StepContext, result: dict[str, Any]) -> dict[str, Any] | None:
    if result["status"] != "ok":  # The other rows may be why.
        return None
    rows, held_out = (load_rows(context.paths[split]) for split in ("train", _SPLIT))
    stopping = SftTuning.pick(context.settings).early_stopping
    if stopping and not would_end_alike(context, held_out, stopping, result):
        return None
    (context.folder / f"examples-{_SPLIT}.jsonl").unlink()
    given = context.resources
    scoring = replace(
        context,
        settings=context.settings | {"split": _SPLIT},
        paths={"model": context.folder / "model", "rows": context.paths[_SPLIT]},
        input_results={"rows": context.input_results[_SPLIT]},
        # The job's other ranks wait.
        resources=Resources(
            threads=given.threads, gpus=min(1, given.gpus), micro_batch_size=given.micro_batch_size
        ),
        measurements={},
    )
    measured = measure_loss(scoring)
    if measured["status"] != "ok":
        return None
    # What was measured along the way was measured on the other rows.
    context.measurements.pop("initial_loss", None)
    if (history := context.folder / HISTORY).exists():
        write_lines(history, [one for one in read_lines(history) if "validation_loss" not in one])
    kept = (warning for warning in result["warnings"] if f" {_SPLIT} " not in warning)
    warnings = [*kept, *measured["warnings"], *overlap_warnings(rows, held_out)]
    return result | {"scores": measured["scores"], "warnings": list(dict.fromkeys(warnings))}
