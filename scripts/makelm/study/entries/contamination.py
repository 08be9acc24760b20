"""`benchmark: contamination`: how many evaluation examples occur in the pretraining corpora."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import PositiveInt

from makelm.errors import suggest
from makelm.study.builder import Builder
from makelm.study.families import Family
from makelm.study.fan_out import Cell, Entry
from makelm.study.runs import Model, Run, Table
from makelm.study.schema import Distinct
from makelm.study.settings import OneOrMore, Settings
from makelm.study.sources import corpus_input, dataset_notes
from makelm.study.steps import Input, Kind, Stored, digest_of

_STEPS = "makelm.evaluation.contamination.steps"
SEARCH = Kind(
    "contamination_search", "evaluate", 1, f"{_STEPS}:search_corpus", "find_contamination",
    part_function=f"{_STEPS}:search_pieces", part_rule="find_contamination",
)  # fmt: skip
SCORE = Kind(
    "contamination", "evaluate", 1, f"{_STEPS}:score_task", "find_contamination", batched=True
)
# By benchmark, the input in which its steps find their examples.
_EXAMPLES_ROLE = {"glue": "task", "ni": "test", "sft": "test"}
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
    """The entries whose examples to look for. By default all enabled GLUE, NI and `sft` ones."""
    n: PositiveInt = 13
    """Consecutive words that an example must share with a document."""
    min_words: PositiveInt = 5
    """A text of fewer than `n` words must occur whole, and is searched for from this length on."""


Task = dict[str, tuple[Stored, dict[str, Any]]]
"""By split, the step that holds its examples and the arguments that read them from there."""


def _plan(builder: Builder, entry: Entry) -> list[Model]:
    for name in {"grid", "seeds"} & entry.fan_out.model_fields_set:
        message = "a search has nothing to select and draws nothing. To vary it, use 'matrix'."
        raise entry.document.error((*entry.address, name), message)
    notes = list(_NOTES)
    for (cell,) in entry.arms(Contamination):
        settings, tasks = cell.settings, _tasks(builder, cell)
        corpora = settings.corpus or _pretraining_corpora(builder, cell, notes)
        for index, corpus in enumerate(corpora):
            _add_runs(builder, cell, index, corpus, tasks)
        notes.append(f"n = {settings.n}, min_words = {min(settings.n, settings.min_words)}.")
        notes += dataset_notes(builder, corpora)
    builder.tables.append(
        Table(entry.name, "evaluate", "contamination", tuple(dict.fromkeys(notes)))
    )
    return []


def _add_runs(
    builder: Builder, cell: Cell[Contamination], index: int, corpus: str, tasks: dict[str, Task]
) -> None:
    def label(source: Stored, where: dict[str, Any]) -> str:
        return digest_of([source.key, where])  # A task's name stays out of keys.

    entry, n = cell.entry.name, cell.settings.n
    sets = {label(*part): part for task in tasks.values() for part in task.values()}
    sets = dict(sorted(sets.items()))
    inputs: dict[str, Input] = {"corpus": corpus_input(builder, cell, ("corpus", index), corpus)}
    inputs |= {f"set.{name}": source for name, (source, _) in sets.items()}
    settings = builder.study.datasets[corpus].reading() | {
        "n": n,
        "min_words": min(n, cell.settings.min_words),
        "sets": {name: where for name, (_, where) in sets.items()},
    }
    search = builder.add(SEARCH, f"{entry}: {n}-grams in {corpus}", settings, inputs).output()
    for name, task in tasks.items():
        splits = {split: label(*part) for split, part in task.items()}
        title = f"{entry}: {n}-grams of {name} in {corpus}"
        step = builder.add(SCORE, title, {"splits": splits}, {"search": search}).output()
        columns = tuple((split, m) for split in task for m in ("contaminated", "too_short"))
        arm = {axis: value for axis, value in cell.arm.items() if axis != "corpus"}
        builder.runs.append(Run(step, entry, corpus, name, columns, arm, {}, {}))


def _tasks(builder: Builder, cell: Cell[Contamination]) -> dict[str, Task]:
    benchmarks = {
        name: benchmark
        for name, other in builder.entries.items()
        if (benchmark := other.raw.get("benchmark")) in list(_EXAMPLES_ROLE)
    }
    enabled = [name for name in benchmarks if builder.entries[name].fan_out.enabled]
    tasks: dict[str, Task] = {}
    seen: list[Task] = []
    for index, name in enumerate(cell.settings.entries or enabled):
        if name not in benchmarks:
            message = f"'{name}' is no GLUE, NI or sft entry. {suggest(name, benchmarks)}"
            raise cell.error(("entries", index), message)
        for run in _runs_of(builder, name):
            source = builder.steps[run.step.key].inputs[_EXAMPLES_ROLE[benchmarks[name]]]
            assert isinstance(source, Stored)
            is_glue = benchmarks[name] == "glue"
            # The others answer one split, which their last column names.
            task: Task = {
                split: (source, {"family": benchmarks[name], "split": split})
                for split, _ in (run.columns if is_glue else run.columns[-1:])
            }
            if task not in seen:
                seen.append(task)
                _add_task(tasks, run if is_glue else replace(run, task=name), task)
    if not tasks:
        raise cell.error("entries", "there are no examples to look for. Add a benchmark's entry.")
    return tasks


def _add_task(tasks: dict[str, Task], run: Run, task: Task) -> None:
    """Entries that give one name to different examples get a row each."""
    for name in (run.task, f"{run.task} of {run.entry}", f"{run.task} of {run.entry} {run.arm}"):
        if tasks.setdefault(name, task) == task:
            return


def _pretraining_corpora(builder: Builder, cell: Cell[Any], notes: list[str]) -> list[str]:
    corpora: dict[str, None] = {}
    for name, entry in builder.entries.items():
        if entry.section == "pretrain" and (entry.fan_out.enabled or builder.is_planned(name)):
            for run in _runs_of(builder, name):
                corpora |= dict.fromkeys(builder.steps[run.step.key].settings["corpus"])
    with_text = [name for name in corpora if not builder.study.datasets[name].megatron]
    notes += [f"{name} has no text to search." for name in corpora if name not in with_text]
    if not with_text:
        raise cell.error("corpus", "the study pretrains on no text. Name a 'corpus' to search.")
    return with_text


def _runs_of(builder: Builder, entry: str) -> list[Run]:
    builder.models_of(entry)
    # Only what is new is sorted in, so that a study of many entries stays linear.
    for run in builder.runs[builder.memo.get("runs sorted", 0) :]:
        builder.memo.setdefault(("runs of", run.entry), []).append(run)
    builder.memo["runs sorted"] = len(builder.runs)
    return list(builder.memo.get(("runs of", entry), []))


FAMILIES = [Family("evaluate", Contamination, _plan)]
