"""A model's answers to the test instances of Super-NaturalInstructions."""

from typing import Any

from makelm.data.instructions.codec import Ids
from makelm.data.instructions.ni_instances import items_of, load_tasks
from makelm.data.instructions.ni_prompts import prompt_ids
from makelm.errors import UserError, name_some
from makelm.evaluation.instructions.answering import Answerer, Questions
from makelm.models.text_models import TextModel
from makelm.store.context import StepContext
from makelm.study.ni_settings import NiPrompts


def answer(context: StepContext) -> dict[str, Any]:
    return Answerer(context, _questions).do_rest()


def answer_part(context: StepContext) -> dict[str, Any]:
    return Answerer(context, _questions).do_part()


def _questions(context: StepContext, text_model: TextModel) -> Questions:
    settings, codec = NiPrompts.pick(context.settings), text_model.codec
    tasks, limit = load_tasks(context.paths["test"]), settings.max_source_length
    if seen := sorted({task.name for task in tasks} & set(text_model.tuning.get("ni_tasks", ()))):
        cure = "Score it on other tasks, or on the track that it was tuned for."
        raise UserError(f"the model was tuned on the test task {name_some(seen)}. {cure}")
    items = items_of(tasks)

    def prompt(number: int) -> tuple[Ids, bool]:
        made, ids = prompt_ids(codec, items[number], settings.encoding, limit)
        return ids, made.is_cut

    return Questions(prompt, len(items), f"lost their end to max_source_length {limit}")
