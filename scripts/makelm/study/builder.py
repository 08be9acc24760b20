"""Turns a study file into its graph of steps. Works offline, and doesn't look at the store."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from makelm.study.checks import enforce
from makelm.study.content import ContentCache
from makelm.study.document import Document, read_document
from makelm.study.families import SELECTORS, find_family
from makelm.study.fan_out import MAX_TRIALS, Entry
from makelm.study.pins import (
    PinnedDocument,
    StudySource,
    check_nothing_added,
    check_pinned_files,
    describe_source,
    pin_revision,
)
from makelm.study.reporting import check_baseline
from makelm.study.runs import Model, Run, StepSummary, Table, file_name
from makelm.study.schema import Study
from makelm.study.settings import Settings
from makelm.study.steps import Input, Kind, Local, Requirement, Step, Stored, make_step
from makelm.study.tracking import missing_extras
from makelm.study.trial_limit import check_trial_count
from makelm.study.validation import validate

log = logging.getLogger(__name__)

REPORT = Kind(
    "report", "report", 1, "makelm.reporting.report:write_report", "write_report", light=True
)
# Names that the results folder uses itself.
RESERVED_NAMES = ("runs", "report", "models", "summary", "study", "plots")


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


@dataclass
class Builder:
    document: PinnedDocument
    study: Study
    content: ContentCache
    entries: dict[str, Entry]
    steps: dict[str, Step] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    memo: dict[Any, Any] = field(default_factory=dict)
    """For planners to remember what many trials share, such as a folder's listing."""
    _made: dict[str, list[Model]] = field(default_factory=dict)
    _planning: list[Entry] = field(default_factory=list)
    _enabled_keys: set[str] = field(default_factory=set)

    def add(
        self,
        kind: Kind,
        name: str,
        settings: Settings | Mapping[str, Any],
        inputs: Mapping[str, Input] | None = None,
        *,
        extra: Mapping[str, Any] | None = None,
        requirements: tuple[Requirement, ...] = (),
    ) -> Step:
        """Add a step, or find that another entry already asked for the same one."""
        entry = self._planning[-1]
        step = make_step(
            kind, name, settings, inputs, extra=extra, entry=entry.name, requirements=requirements
        )
        step = pin_revision(step, self.study.pins)
        for requirement in requirements:
            source = step.inputs[requirement.role]
            checked = (requirement.function, source, repr(requirement.arguments))
            if isinstance(source, Local) and checked not in self.memo:
                enforce(requirement, Path(source.root))
                self.memo[checked] = True
        if entry.fan_out.enabled:
            self._enabled_keys.add(step.key)
        if len(self.steps) > 2 * MAX_TRIALS:
            message = f"the study has over {2 * MAX_TRIALS:,} steps. Split it into several files."
            raise self.document.error(entry.address, message)
        known = self.steps.setdefault(step.key, step)
        if further := [need for need in requirements if need not in known.requirements]:
            known = replace(known, requirements=(*known.requirements, *further))
            self.steps[step.key] = known
        return known

    def name_model(self, step: Step, model: Model) -> Step:
        self.steps[step.key] = replace(self.steps[step.key], model=model.name)
        return self.steps[step.key]

    def warn(self, message: str) -> None:
        if ("warning", message) not in self.memo:
            self.memo["warning", message] = True
            log.warning("Warning: %s", message)

    def is_planned(self, name: str) -> bool:
        return name in self._made

    def models_of(self, name: str) -> list[Model]:
        """The models that an entry makes. Plans the entry, if that hasn't happened yet."""
        entry = self.entries[name]
        if name not in self._made:
            names = [other.name for other in self._planning]
            if name in names:
                circle = " -> ".join([*names[names.index(name) :], name])
                message = f"entries start from each other in a circle: {circle}. Break it."
                raise self.document.error(entry.address, message)
            self._planning.append(entry)
            self._made[name] = find_family(entry).plan(self, entry)
            self._planning.pop()
        return self._made[name]

    def build(self) -> Graph:
        enabled = [name for name, entry in self.entries.items() if entry.fan_out.enabled]
        if not enabled:
            cure = "Add or enable an entry under pretrain, finetune or evaluate."
            raise self.document.error((), f"the study has nothing to run. {cure}")
        models: dict[str, Stored] = {}
        for name in enabled:
            models |= _by_folder_name(self.models_of(name))
        check_nothing_added(self.document, self.study.pins, self.steps.values())
        planned = [(self.entries[name].section, name) for name in self._made]
        shown = set(enabled)
        by_entry = {table.entry: table for table in self.tables}
        outline = Outline(
            [by_entry[name] for name in enabled],
            [run for run in self.runs if run.entry in shown],
            models,
            self.study.report.model_dump(mode="json"),
            {
                key: StepSummary(
                    step.kind.stage,
                    step.kind.rule,
                    step.name,
                    step.entry,
                    [parent.key for parent in step.parents],
                )
                for key, step in self.steps.items()
            },
            describe_source(self.document, self.steps.values(), planned),
        )
        check_baseline(self.document, self.study.report, outline.runs)
        sources = [
            *(source for run in outline.runs for source in (run.step, run.selection) if source),
            *(source for table in outline.tables for source in table.files.values()),
        ]
        inputs = {source.key: replace(source, subpath="") for source in sources}
        report = make_step(REPORT, "tables", OUTLINE.dump_python(outline, mode="json"), inputs)
        disabled = {
            key: step.entry for key, step in self.steps.items() if key not in self._enabled_keys
        }
        return Graph(
            self.document, self.study, {**self.steps, report.key: report}, disabled, outline
        )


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
    return Builder(document, study, ContentCache(workdir), _read_entries(document, study))


def build_graph(config: Path, workdir: Path) -> Graph:
    builder = _new_builder(config, workdir)
    for extra in missing_extras(builder.study.tracking):
        builder.warn(
            f"{builder.document.place(('tracking', extra))}: nothing will be sent without "
            f"makelm's extra '{extra}'. In its checkout, run: .venv/bin/pip install -e '.[{extra}]'"
        )
    try:
        check_pinned_files(builder.document, builder.study.pins, builder.content)
        return builder.build()
    finally:
        builder.content.save()


def every_step(config: Path, workdir: Path) -> dict[str, Step]:
    """The steps of all entries, also of disabled ones that nothing depends on."""
    builder = _new_builder(config, workdir)
    for name in builder.entries:
        builder.models_of(name)
    return builder.steps
