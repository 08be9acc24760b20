"""Turns a study file into its graph of steps. Works offline, and doesn't look at the store."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from makelm.config.document import Document, read_document
from makelm.config.schema import Study
from makelm.config.tracking import missing_extras
from makelm.config.validation import validate
from makelm.errors import suggest
from makelm.planning.builder import Builder
from makelm.planning.content import ContentCache
from makelm.planning.fan_out import MAX_TRIALS, Entry
from makelm.planning.idle_settings import warn_of_idle_settings
from makelm.planning.pins import (
    PinnedDocument,
    StudySource,
    check_nothing_added,
    check_pinned_files,
    describe_source,
)
from makelm.planning.runs import Model, Run, StepSummary, Table, check_baseline, file_name
from makelm.planning.specs import SELECTORS, EntrySpec, sections_of, spec_of, spec_of_table
from makelm.planning.steps import Step, StepType, Stored, make_step
from makelm.plugins import load_function
from makelm.registry import plugin_reference
from makelm.spelling import quoted

_OWN_SPEC = "makelm.own_code.specs:own_spec"
REPORT = StepType(
    "report", "report", 1, "makelm.report.write:write_report", "write_report", light=True
)
# Names that the results folder uses itself.
RESERVED_NAMES = ("runs", "report", "models", "summary", "study", "plots")


def plan_entry(builder: Builder, entry: Entry) -> list[Model]:
    own = plugin_reference(entry.raw.get(SELECTORS[entry.section]))
    spec = load_function(_OWN_SPEC)(builder, entry, *own) if own else find_spec(entry)
    section = spec.sections[entry.section]
    models: list[Model] = section.plan(builder, entry)
    warn_of_idle_settings(builder, entry, section.idle, reads_corpus=spec.reads_corpus)
    return models


def find_spec(entry: Entry) -> EntrySpec:
    if entry.section in (spec := spec_of(entry)).sections:
        return spec
    selector, known = SELECTORS[entry.section], sections_of(entry.section)
    if (name := entry.raw.get(selector)) is not None:
        message = f"{quoted(name)} is not a known {selector} in this section. "
        message += suggest(name, known)
        message += " Your own is written file.py:Name." * (".py" in str(name))
        raise entry.document.error((*entry.address, selector), message)
    for key in [key for key in entry.raw if key != selector]:
        if (hint := suggest(key, [selector])).startswith("Did you mean"):
            raise entry.document.error((*entry.address, key), f"unknown key '{key}'. {hint}")
    raise entry.document.error(entry.address, f"add '{selector}', one of: {', '.join(known)}.")


def check_trial_count(entries: Mapping[str, Entry]) -> None:
    """Counts low where in doubt; the builder's limit on steps catches the rest."""
    made: dict[str, int] = {}

    def models_made(entry: Entry) -> int:
        """For each of its tasks."""
        if entry.name not in made:
            made[entry.name] = 1  # The builder refuses a circle, with a better message.
            starts = sum(models_named(str(name)) for name in entry.listed("models"))
            arms = math.prod(len(axis.levels) for axis in entry.matrix)
            made[entry.name] = max(1, starts) * arms * len(entry.fan_out.seeds)
        return made[entry.name]

    def models_named(written: str) -> int:
        name, _, part = written.partition("/")
        if name not in entries or "=" in part:
            return 1
        snapshots = entries[name].listed("snapshots") if part == "snapshots" else ()
        return models_made(entries[name]) * max(1, len(snapshots))

    counts = {}
    for name, entry in entries.items():
        if entry.fan_out.enabled:
            configs = (
                1 if entry.listed("per_task") else math.prod(len(a.levels) for a in entry.grid)
            )
            counts[name] = models_made(entry) * configs * spec_of(entry).count_tasks(entry)
    if (total := sum(counts.values())) > MAX_TRIALS:
        largest = entries[max(counts, key=counts.__getitem__)]
        raise largest.document.error(
            largest.address,
            f"the study has {total:,} trials, {counts[largest.name]:,} of them here, and the limit "
            f"is {MAX_TRIALS:,}. Shorten the lists, or split it into several files.",
        )


@dataclass(frozen=True)
class Outline:
    """What the report shows."""

    tables: list[Table]
    runs: list[Run]
    models: dict[str, Stored]
    """By their folder's name in `results/models`."""
    report: dict[str, Any]
    steps: dict[str, StepSummary]
    """The whole graph, by key."""
    source: StudySource = field(default_factory=StudySource)


OUTLINE = TypeAdapter(Outline)


@dataclass(frozen=True)
class Graph:
    document: Document
    study: Study
    steps: dict[str, Step]
    """By key, parents first. The last one is the report."""
    disabled: dict[str, str]
    """The steps that only disabled entries ask for, each with such an entry."""
    outline: Outline

    @property
    def report(self) -> Step:
        return next(reversed(self.steps.values()))


def _graph_of(builder: Builder) -> Graph:
    enabled = [name for name, entry in builder.entries.items() if entry.fan_out.enabled]
    if not enabled:
        hint = "Add or enable an entry under pretrain, finetune or evaluate."
        raise builder.document.error((), f"the study has nothing to run. {hint}")
    models: dict[str, Stored] = {}
    for name in enabled:
        models |= _by_folder_name(builder.models_of(name))
    check_nothing_added(builder.document, builder.study.pins, builder.steps.values())
    planned = [(builder.entries[name].section, name) for name in builder.made]
    shown = set(enabled)
    report = builder.study.report
    # At their defaults these stay out of the key, as they did before they existed.
    later, asked = {"scaling", "spread"}, set(report.model_dump(exclude_defaults=True))
    by_entry = {table.entry: table for table in builder.tables}
    outline = Outline(
        [by_entry[name] for name in enabled],
        [run for run in builder.runs if run.entry in shown],
        models,
        report.model_dump(mode="json", exclude=later - asked),
        {
            key: StepSummary(
                step.kind.stage,
                step.kind.rule,
                step.name,
                step.entry,
                [parent.key for parent in step.parents],
            )
            for key, step in builder.steps.items()
        },
        describe_source(builder.document, builder.steps.values(), planned),
    )
    check_baseline(builder.document, builder.study.report, outline.runs)
    _check_scaling(builder, outline)
    sources = [
        *(source for run in outline.runs for source in (run.step, run.selection) if source),
        *(source for table in outline.tables for source in table.files.values()),
    ]
    inputs = {source.key: replace(source, subpath="") for source in sources}
    last = make_step(REPORT, "tables", OUTLINE.dump_python(outline, mode="json"), inputs)
    disabled = {
        key: step.entry for key, step in builder.steps.items() if key not in builder.enabled_keys
    }
    return Graph(
        builder.document, builder.study, {**builder.steps, last.key: last}, disabled, outline
    )


def _check_scaling(builder: Builder, outline: Outline) -> None:
    tables = {table.entry: table for table in outline.tables}
    for index, asked in enumerate(builder.study.report.scaling):
        address = ("report", "scaling", index)
        if asked.entry not in tables:
            message = f"no enabled entry is named '{asked.entry}'. {suggest(asked.entry, tables)}"
            raise builder.document.error(address, message)
        runs = [run for run in outline.runs if run.entry == asked.entry]
        spec, names = (
            spec_of_table(tables[asked.entry]),
            {m for run in runs for _, m in run.columns},
        )
        lower = [name for name in names if spec.metric(name).higher_is_better is False]
        if not lower or asked.metric not in (None, *lower):
            hint = suggest(asked.metric, lower)
            raise builder.document.error(address, f"a law needs a metric that falls. {hint}")
        axes = {"model", *(axis for run in runs for axis in run.arm)}
        for axis in set(asked.arms or ()) - axes:
            message = f"'{asked.entry}' has no axis '{axis}'. {suggest(axis, axes)}"
            raise builder.document.error((*address, "arms"), message)


def _by_folder_name(models: list[Model]) -> dict[str, Stored]:
    """Each model under its entry's name plus whatever tells it from the entry's others."""
    finals = [model for model in models if model.snapshot is None]
    labels = [{**model.arm, "task": model.task, **model.seeds} for model in finals]
    names = list(dict.fromkeys(name for label in labels for name in label))
    varied = [name for name in names if len({repr(label.get(name)) for label in labels}) > 1]
    folders: dict[str, Stored] = {}
    for model, label in zip(finals, labels, strict=True):
        folder = file_name(model.name, {name: label.get(name) for name in varied})
        assert isinstance(model.source, Stored)
        folders[f"{folder}-{len(folders)}" if folder in folders else folder] = model.source
    return folders


def _read_entries(document: Document, study: Study) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    taken = dict.fromkeys(RESERVED_NAMES, "the results folder")
    for section in SELECTORS:
        for name in getattr(study, section):
            if name.lower() in taken:
                message = f"{taken[name.lower()]} uses this name too. Rename the entry."
                raise document.error((section, name), message)
            taken[name.lower()] = f"{section}.{name}"
            entries[name] = Entry.read(document, section, name)
    check_trial_count(entries)
    return entries


def _new_builder(config: Path, workdir: Path) -> Builder:
    written = read_document(config)
    study = validate(Study, written.data, written, ())
    document = PinnedDocument.of(written, study.pins)
    return Builder(
        document, study, ContentCache(workdir), _read_entries(document, study), plan_entry
    )


def build_graph(config: Path, workdir: Path) -> Graph:
    builder = _new_builder(config, workdir)
    for extra in missing_extras(builder.study.tracking):
        builder.warn(
            f"{builder.document.place(('tracking', extra))}: nothing will be sent without "
            f"makelm's extra '{extra}'. In its checkout, run: .venv/bin/pip install -e '.[{extra}]'"
        )
    try:
        check_pinned_files(builder.document, builder.study.pins, builder.content)
        return _graph_of(builder)
    finally:
        builder.content.save()


def every_step(config: Path, workdir: Path) -> dict[str, Step]:
    """The steps of all entries, also of disabled ones that nothing depends on."""
    builder = _new_builder(config, workdir)
    for name in builder.entries:
        builder.models_of(name)
    return builder.steps
