"""A model's answers to a user's own prompts."""

from collections.abc import Iterator
from typing import Any

from makelm.data.instructions.codec import Ids
from makelm.data.instructions.sft_examples import length_limit, question_ids
from makelm.data.instructions.sft_rows import Row, load_rows
from makelm.data.instructions.tuned_prompts import count_tuned_on
from makelm.evaluation.instructions.answering import Answerer, Questions
from makelm.models.text_models import TextModel
from makelm.store.context import StepContext
from makelm.study.sft_settings import DEFAULT_TEMPLATE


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

    warnings = list(_warnings(context, text_model, rows))
    return Questions(prompt, len(rows), f"lost their start, to fit in {limit} tokens", warnings)


def _warnings(context: StepContext, text_model: TextModel, rows: list[Row]) -> Iterator[str]:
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
