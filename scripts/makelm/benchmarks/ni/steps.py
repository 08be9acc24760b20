"""Tunes a model on tasks of Super-NaturalInstructions, and answers their test instances."""

from functools import partial
from typing import Any

from makelm.benchmarks.ni.instances import Item, items_of, load_tasks
from makelm.benchmarks.ni.prompts import drawn_encoding, prompt_ids
from makelm.benchmarks.ni.settings import Encoding, NiPrompts, NiTuning
from makelm.data.instructions.codec import Codec, Example, Ids
from makelm.data.instructions.subsets import draw
from makelm.data.tokenizers.lost_text import count_lost_text_of, report_lost_text
from makelm.errors import UserError, name_some
from makelm.models.text_models import TextModel
from makelm.planning.steps import digest_of
from makelm.store.context import StepContext
from makelm.training.instructions.answering import Answerer, Questions
from makelm.training.instructions.tuning import Lessons, tune_model


def tune(context: StepContext) -> dict[str, Any]:
    settings = NiTuning.pick(context.settings)
    return tune_model(context, settings, partial(_lessons, context, settings))


def _lessons(context: StepContext, settings: NiTuning, text_model: TextModel) -> Lessons:
    codec, seed, paths = text_model.codec, context.settings["seed"], context.paths
    tasks = load_tasks(paths["train"])
    items = items_of(tasks)
    held_out = items_of(load_tasks(paths["validation"])) if "validation" in paths else []

    def example(number: int, epoch: int) -> Example:
        """Each use of an instance draws its reference, and its encoding from the mix, anew."""
        instance = items[number][1]
        names, references = (seed, epoch, instance["id"]), instance["output"]
        answer = references[draw("reference", *names) % len(references)]
        encoding = drawn_encoding(settings.encoding, *names)
        return _example(codec, settings, items[number], encoding, answer)

    known, own = set(text_model.tuning.get("ni_tasks", ())), {task.name for task in tasks}
    return Lessons(
        example,
        len(items),
        [
            [_example(codec, settings, item, settings.encoding, item[1]["output"][0])]
            for item in held_out
        ],
        digest_of([instance for _, instance in held_out]),
        f"lost the end of their prompt to max_source_length {settings.max_source_length}",
        {"format": "ni", "ni_tasks": sorted(known | own)},
        {"train_tasks": len(tasks)},
        are_known=bool(known & own),
    )


def _example(
    codec: Codec, settings: NiTuning, item: Item, encoding: Encoding, answer: str
) -> Example:
    prompt, ids = prompt_ids(codec, item, encoding, settings.max_source_length)
    answer_ids = codec.answer_ids(prompt.text, answer)
    kept = codec.keep_start(answer_ids, settings.max_target_length, with_end=True)
    return codec.pair(ids, kept, is_cut=prompt.is_cut)


def answer(context: StepContext) -> dict[str, Any]:
    return Answerer(context, _questions).do_rest()


def answer_part(context: StepContext) -> dict[str, Any]:
    return Answerer(context, _questions).do_part()


def _questions(context: StepContext, text_model: TextModel) -> Questions:
    settings, codec = NiPrompts.pick(context.settings), text_model.codec
    tasks, limit = load_tasks(context.paths["test"]), settings.max_source_length
    if seen := sorted({task.name for task in tasks} & set(text_model.tuning.get("ni_tasks", ()))):
        hint = "Score it on other tasks, or on the track that it was tuned for."
        raise UserError(f"the model was tuned on the test task {name_some(seen)}. {hint}")
    items = items_of(tasks)
    texts = (text for _, instance in items for text in (instance["input"], *instance["output"]))
    lost = count_lost_text_of(text_model.tokenizer, texts)
    report_lost_text(context, lost, "the scored inputs and answers")

    def prompt(number: int) -> tuple[Ids, bool]:
        made, ids = prompt_ids(codec, items[number], settings.encoding, limit)
        return ids, made.is_cut

    return Questions(prompt, len(items), f"lost their end to max_source_length {limit}")
