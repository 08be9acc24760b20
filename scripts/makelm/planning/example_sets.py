"""Where the texts are that an entry scores, to find them in a corpus or drop them from it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from makelm.config.datasets import Decontamination, Filter
from makelm.config.document import Address
from makelm.errors import UserError, suggest
from makelm.planning.builder import Builder
from makelm.planning.runs import Run
from makelm.planning.specs import ExampleTexts, spec_of
from makelm.planning.steps import Input, Local, Stored, digest_of

ExampleSet = tuple[Input, dict[str, Any]]
"""The input that holds some examples, and the arguments that read them from there."""
Task = dict[str, ExampleSet]
"""By split."""


class NoTextOfItsOwn(UserError):
    """An entry scores token ids, or the held-out part of a corpus."""


class Survey(Builder):
    """Plans the study without decontamination, to find examples that models on the decontaminated
    corpus are scored on. The study's own builder would go in a circle."""

    def warn(self, message: str) -> None:
        """The study's own builder says it."""


def entries_with_examples(builder: Builder) -> dict[str, ExampleTexts]:
    found = {name: spec_of(entry).example_texts for name, entry in builder.entries.items()}
    return {name: texts for name, texts in found.items() if texts}


def runs_of(builder: Builder, entry: str) -> list[Run]:
    builder.models_of(entry)
    # Only what is new is sorted in, so that a study of many entries stays linear.
    for run in builder.runs[builder.memo.get("runs sorted", 0) :]:
        builder.memo.setdefault(("runs of", run.entry), []).append(run)
    builder.memo["runs sorted"] = len(builder.runs)
    return list(builder.memo.get(("runs of", entry), []))


def tasks_of(builder: Builder, name: str, texts: ExampleTexts) -> Iterator[tuple[Run, Task]]:
    """Each of the entry's runs, with what it is scored on."""
    for run in runs_of(builder, name):
        source = builder.steps[run.step.key].inputs[texts.role]
        assert isinstance(source, Stored)
        where: dict[str, Any] = {"family": builder.entries[name].raw["benchmark"]}
        if texts.function is None:
            shards = builder.steps[source.key]
            if "corpus" not in shards.inputs or shards.settings["holdout_fraction"]:
                raise NoTextOfItsOwn(
                    f"'{name}' scores Megatron data or a held-out part, and so has no text of its "
                    "own to look for. Leave it out."
                )
            source, where = shards.inputs["corpus"], {"reading": shards.settings}
        splits = [split for split, _ in (run.columns if texts.by_task else run.columns[-1:])]
        yield run, {split: (source, where | {"split": split}) for split in splits}


def label(source: Input, where: dict[str, Any]) -> str:
    """Names a set in keys, which the name of its task stays out of."""
    return digest_of([source.digest if isinstance(source, Local) else source.key, where])


def by_label(tasks: Iterable[Task]) -> dict[str, ExampleSet]:
    sets = {label(*part): part for task in tasks for part in task.values()}
    return dict(sorted(sets.items()))


def with_examples(
    builder: Builder, decontaminate: Filter, address: Address
) -> tuple[Filter, dict[str, Input]]:
    """The filter with the options that its step needs, and that step's inputs `set.LABEL`."""
    options = Decontamination.model_validate(decontaminate.options)
    if (request := ("decontaminate", repr(options.entries))) not in builder.memo:
        try:
            builder.memo[request] = by_label(_surveyed_tasks(builder, options.entries, address))
        except NoTextOfItsOwn as error:
            raise builder.document.error(address, str(error)) from None
    sets: dict[str, ExampleSet] = builder.memo[request]
    if not sets:
        message = "there are no examples to drop. Add a benchmark's entry, or remove this filter."
        raise builder.document.error(address, message)
    for source, _ in sets.values():
        _adopt(builder, source, address)
    resolved = {
        "n": options.n,
        "min_words": min(options.n, options.min_words),
        "sets": {name: where for name, (_, where) in sets.items()},
    }
    inputs = {f"set.{name}": source for name, (source, _) in sets.items()}
    return decontaminate.model_copy(update={"options": resolved}), inputs


def _survey(builder: Builder) -> Builder:
    if "survey" not in builder.memo:
        entries = {name: replace(one, made_configs=[]) for name, one in builder.entries.items()}
        builder.memo["survey"] = Survey(
            builder.document, builder.study, builder.content, entries, builder.plan_entry
        )
    survey: Builder = builder.memo["survey"]
    return survey


def _surveyed_tasks(builder: Builder, names: list[str] | None, address: Address) -> Iterator[Task]:
    known = entries_with_examples(builder)
    for name in names or [name for name in known if builder.entries[name].fan_out.enabled]:
        if name not in known:
            message = f"'{name}' is not an entry with examples to drop. {suggest(name, known)}"
            raise builder.document.error(address, message)
        try:
            yield from (task for _, task in tasks_of(_survey(builder), name, known[name]))
        except NoTextOfItsOwn:
            if names:
                raise


def _adopt(builder: Builder, source: Input, address: Address) -> None:
    """Add a step of the survey to the study, after those that it needs."""
    if isinstance(source, Stored):
        step = _survey(builder).steps[source.key]
        if step.kind.stage not in ("download", "preprocess"):
            message = f"some examples depend on the model '{step.name}'. Name other 'entries'."
            raise builder.document.error(address, message)
        for parent in step.parents:
            _adopt(builder, parent, address)
        builder.put(step)
