"""Tunes a model on tasks of Super-NaturalInstructions."""

from functools import partial
from typing import Any

from makelm.data.instructions.codec import Codec, Example
from makelm.data.instructions.ni_instances import Item, items_of, load_tasks
from makelm.data.instructions.ni_prompts import drawn_encoding, prompt_ids
from makelm.data.instructions.subsets import draw
from makelm.models.text_models import TextModel
from makelm.store.context import StepContext
from makelm.study.ni_settings import Encoding, NiTuning
from makelm.study.steps import digest_of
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

    seen = {*text_model.tuning.get("ni_tasks", ()), *(task.name for task in tasks)}
    return Lessons(
        example,
        len(items),
        [
            _example(codec, settings, item, settings.encoding, item[1]["output"][0])
            for item in held_out
        ],
        digest_of([instance for _, instance in held_out]),
        f"lost the end of their prompt to max_source_length {settings.max_source_length}",
        {"format": "ni", "ni_tasks": sorted(seen)},
        {"train_tasks": len(tasks)},
    )


def _example(
    codec: Codec, settings: NiTuning, item: Item, encoding: Encoding, answer: str
) -> Example:
    prompt, ids = prompt_ids(codec, item, encoding, settings.max_source_length)
    answer_ids = codec.answer_ids(prompt.text, answer)
    kept = codec.keep_start(answer_ids, settings.max_target_length, with_end=True)
    return codec.pair(ids, kept, is_cut=prompt.is_cut)
