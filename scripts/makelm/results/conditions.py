"""Sentences on what sets a table's runs apart, and on what the steps said of their data."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from makelm.planning.pretraining_checks import MANY_PASSES
from makelm.planning.steps import Stored
from makelm.results.runs import Outcome, StoredSteps
from makelm.results.tables import EntryTable
from makelm.results.wording import first_few, format_span
from makelm.store.manifest import Manifest

_MAX_ROWS = 16

Named = Sequence[tuple[str, Outcome]]
"""Runs that gave a score, each with the name of its row."""
_MAX_IN_THE_TERMINAL = 4


class Note(NamedTuple):
    text: str
    essential: bool = True
    """Whether the summary in the terminal has it too."""
    for_paper: bool = True
    """Whether the Markdown and LaTeX tables have it too."""
    is_overflow: bool = False
    """Whether the terminal only counts it, having shown enough of its kind."""
    is_warning: bool = False
    """Whether the terminal has it even where the findings stand for the tables."""


def scored_runs(built: EntryTable) -> Named:
    return [
        (built.short_name(row), one)
        for row in built.rows
        for one in row.outcomes
        if one.selected and one.status == "ok"
    ]


def on_software(runs: Named) -> Iterator[str]:
    """Library versions and precision, where they are not the same in every run."""
    packages = dict.fromkeys(name for _, one in runs for s in one.steps for name in s.packages)
    for package in packages:
        if told := _unequal(runs, lambda step: step.packages.get(package)):  # noqa: B023
            yield f"The runs differ in the version of {package}: {told}."
    if told := _unequal(runs, lambda step: step.measurements.get("precision")):
        yield f"The runs differ in precision: {told}."


def on_updates(built: EntryTable, runs: Named) -> Iterator[str]:
    """Always for a budget in hours. Otherwise where runs differ, and no column shows it."""
    by_task: dict[str, list[tuple[str, Manifest]]] = defaultdict(list)
    for name, one in runs:
        if one.training and "steps" in one.training.result:
            by_task[built.task_of(one.run)].append((name, one.training))
    for task, named in by_task.items():
        reached: dict[str, set[int]] = defaultdict(set)
        for name, step in named:
            reached[name].add(step.result["steps"])
        is_timed = any(step.settings.get("hours") for _, step in named)
        is_shown = "steps" in built.axes and all(
            step.result["steps"] == step.settings.get("steps") for _, step in named
        )
        if is_timed or (len(set().union(*reached.values())) > 1 and not is_shown):
            counts = [f"{format_span(steps)} ({name})" for name, steps in reached.items()]
            where = f" on {built.spec.task_title(task)}" if task else ""
            yield f"Updates reached{where}: {first_few(counts, _MAX_ROWS)}."


def on_passes(runs: Named) -> Iterator[str]:
    passes: dict[str, float] = {}
    for name, one in runs:
        if one.training and one.training.stage == "pretrain":
            result = one.training.result
            most = max([result.get("epochs", 0), *(b["passes"] for b in result.get("blend", ()))])
            if most >= MANY_PASSES:
                passes[name] = max(most, passes.get(name, 0))
    if passes:
        counts = [f"{count:,.0f} ({name})" for name, count in passes.items()]
        yield f"Many passes over one corpus: {first_few(counts, 4)}."


def _unequal(runs: Named, value_of: Callable[[Manifest], str | None]) -> str:
    """Each value with the rows that have it, or nothing if there is only one."""
    rows: dict[str, dict[str, None]] = defaultdict(dict)
    for name, one in runs:
        for value in filter(None, map(value_of, one.steps)):
            rows[value][name] = None
    if len(rows) < 2:
        return ""
    return ", ".join(f"{value} ({first_few(list(names), 3)})" for value, names in rows.items())


def data_warnings(built: EntryTable, stored: StoredSteps) -> list[Note]:
    @functools.cache
    def said_up_to(step: Stored) -> tuple[str, ...]:
        if (manifest := stored.manifest(step)) is None:
            return ()
        sources = (source for source in manifest.inputs.values() if "key" in source)
        earlier = (text for one in sources for text in said_up_to(Stored(one["stage"], one["key"])))
        return tuple(dict.fromkeys([*earlier, *manifest.measurements.get("warnings", ())]))

    rows: dict[str, dict[str, None]] = defaultdict(dict)
    for row in built.rows:
        for one in row.outcomes:
            for warning in said_up_to(one.run.step) if one.selected else ():
                rows[warning][built.short_name(row)] = None
    return [
        Note(
            ("" if len(names) == len(built.rows) else f"{first_few(list(names), 3)}: ") + warning,
            is_overflow=index >= _MAX_IN_THE_TERMINAL,
            is_warning=True,
        )
        for index, (warning, names) in enumerate(rows.items())
    ]
