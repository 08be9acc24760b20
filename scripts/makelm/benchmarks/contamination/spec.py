"""`benchmark: contamination`: how many evaluation examples occur in the pretraining corpora."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import PositiveInt

from makelm.config.schema import Distinct
from makelm.config.settings import OneOrMore, Settings
from makelm.errors import suggest
from makelm.metrics.metric import (
    Metric,
)
from makelm.metrics.scores import read_examples
from makelm.planning.builder import Builder
from makelm.planning.example_sets import (
    NoTextOfItsOwn,
    Task,
    by_label,
    entries_with_examples,
    label,
    runs_of,
    tasks_of,
)
from makelm.planning.fan_out import Config, Entry
from makelm.planning.runs import Model, Run, Table, describe
from makelm.planning.sources import cleaned_corpus, dataset_notes
from makelm.planning.specs import (
    BenchmarkSpec,
    Excerpts,
    Section,
    built_in_specs,
)
from makelm.planning.steps import Input, StepType
from makelm.units import counted

_STEPS = "makelm.benchmarks.contamination.steps"
SEARCH = StepType(
    "contamination_search", "evaluate", 1, f"{_STEPS}:search_corpus", "find_contamination",
    part_function=f"{_STEPS}:search_pieces", part_rule="find_contamination",
)  # fmt: skip
SCORE = StepType(
    "contamination", "evaluate", 1, f"{_STEPS}:score_task", "find_contamination", batched=True
)
_METRICS = ("contaminated", "too_short")
_MATCHES_SHOWN = 5
_NOTES = (
    "contaminated: the percentage of evaluation examples with a text that shares n consecutive "
    "words with one document of the corpus. A text of fewer words must occur whole.",
    "too_short: the percentage whose texts all have fewer than min_words words. They are not "
    "searched for, and count as clean.",
    "Words are runs of letters and digits, after NFKC and case folding. Whole corpora are "
    "searched, held-out documents included. GLUE's dev sets are searched whole; of NI and sft "
    "entries, the inputs and references that they score.",
)


class Contamination(Settings):
    benchmark: Literal["contamination"]
    """Search corpora for the evaluation examples of other entries."""
    corpus: Annotated[OneOrMore[str], Distinct] | None = None
    """The datasets to search, each on its own. By default all that the study pretrains on."""
    entries: Annotated[OneOrMore[str], Distinct] | None = None
    """The entries whose examples to look for. By default all enabled ones that have some, but
    for `lm`'s."""
    n: PositiveInt = 13
    """Consecutive words that an example must share with a document."""
    min_words: PositiveInt = 5
    """A text of fewer than `n` words must occur whole, and is searched for from this length on."""


def _plan(builder: Builder, entry: Entry) -> list[Model]:
    for name in {"grid", "seeds"} & entry.fan_out.model_fields_set:
        message = "a search has nothing to select and draws nothing. To vary it, use 'matrix'."
        raise entry.document.error((*entry.address, name), message)
    notes = list(_NOTES)
    for (config,) in entry.arms(Contamination):
        settings, tasks = config.settings, _tasks(builder, config)
        corpora = settings.corpus or _pretraining_corpora(builder, config, notes)
        for index, corpus in enumerate(corpora):
            _add_runs(builder, config, index, corpus, tasks)
        notes.append(f"n = {settings.n}, min_words = {min(settings.n, settings.min_words)}.")
        notes += dataset_notes(builder, corpora)
    builder.tables.append(
        Table(entry.name, "evaluate", "contamination", tuple(dict.fromkeys(notes)))
    )
    return []


def _add_runs(
    builder: Builder, config: Config[Contamination], index: int, corpus: str, tasks: dict[str, Task]
) -> None:
    entry, n = config.entry.name, config.settings.n
    sets = by_label(tasks.values())
    text, reading = cleaned_corpus(builder, config, ("corpus", index), corpus)
    inputs: dict[str, Input] = {"corpus": text}
    inputs |= {f"set.{name}": source for name, (source, _) in sets.items()}
    settings = reading | {
        "n": n,
        "min_words": min(n, config.settings.min_words),
        "sets": {name: where for name, (_, where) in sets.items()},
    }
    search = builder.add(SEARCH, f"{entry}: {n}-grams in {corpus}", settings, inputs).output()
    for name, task in tasks.items():
        splits = {split: label(*part) for split, part in task.items()}
        title = f"{entry}: {n}-grams of {name} in {corpus}"
        step = builder.add(SCORE, title, {"splits": splits}, {"search": search}).output()
        columns = tuple((split, m) for split in task for m in _METRICS)
        arm = {axis: value for axis, value in config.arm.items() if axis != "corpus"}
        builder.runs.append(Run(step, entry, corpus, name, columns, arm, {}, {}))


def _tasks(builder: Builder, config: Config[Contamination]) -> dict[str, Task]:
    benchmarks = entries_with_examples(builder)
    # A scored corpus joins only by name: all of its n-grams are held in memory.
    usual = (name for name, texts in benchmarks.items() if texts.function)
    enabled = [name for name in usual if builder.entries[name].fan_out.enabled]
    tasks: dict[str, Task] = {}
    seen: list[Task] = []
    for index, name in enumerate(config.settings.entries or enabled):
        if name not in benchmarks:
            message = (
                f"'{name}' is not an entry with examples to look for. {suggest(name, benchmarks)}"
            )
            raise config.error(("entries", index), message)
        texts = benchmarks[name]
        try:
            scored = list(tasks_of(builder, name, texts))
        except NoTextOfItsOwn as error:
            raise config.error(("entries", index), str(error)) from None
        for run, task in scored:
            if task not in seen:
                seen.append(task)
                _add_task(tasks, run if texts.by_task else replace(run, task=name), task)
    if not tasks:
        raise config.error("entries", "there are no examples to look for. Add a benchmark's entry.")
    return tasks


def _add_task(tasks: dict[str, Task], run: Run, task: Task) -> None:
    """Entries that give one name to different examples get a row each."""
    of_entry = f"{run.task} of {run.entry}"
    for name in (run.task, of_entry, f"{of_entry} ({describe(run.arm)})"):
        if tasks.setdefault(name, task) == task:
            return


def _pretraining_corpora(builder: Builder, config: Config[Any], notes: list[str]) -> list[str]:
    corpora: dict[str, None] = {}
    for name, entry in builder.entries.items():
        if entry.section == "pretrain" and (entry.fan_out.enabled or builder.is_planned(name)):
            for run in runs_of(builder, name):
                corpora |= dict.fromkeys(builder.steps[run.step.key].settings["corpus"])
    with_text = [name for name in corpora if not builder.study.datasets[name].megatron]
    notes += [f"{name} has no text to search." for name in corpora if name not in with_text]
    if not with_text:
        raise config.error("corpus", "the study pretrains on no text. Name a 'corpus' to search.")
    return with_text


def _first_matches(folder: Path, split: str) -> tuple[str, list[list[str]]]:
    found = [text for text in read_examples(folder, split).get("match", ()) if text]
    return counted(len(found), "example"), [found[:_MATCHES_SHOWN]] if found else []


class _Spec(BenchmarkSpec):
    def task_title(self, task: str) -> str:
        """Its tasks are other benchmarks'."""
        return next((spec.tasks[task] for spec in built_in_specs() if task in spec.tasks), task)


SPEC = _Spec(
    sections={"evaluate": Section(Contamination, _plan)},
    step_types=(SEARCH, SCORE),
    metrics=tuple(Metric(name, higher_is_better=False, scale=100) for name in _METRICS),
    excerpts=Excerpts("First matches", "", _first_matches, of_every_run=True),
    reads_corpus=True,
    rows="corpus",
)
