"""One entry's table, with its notes, sweeps and comparisons."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from makelm.config.schema import Report
from makelm.planning.runs import Labels, is_baseline
from makelm.results.cells import Column
from makelm.results.comparisons import Comparison, compare
from makelm.results.conditions import Note, data_warnings
from makelm.results.protocol import score_notes
from makelm.results.runs import StoredSteps
from makelm.results.scaling import ScalingResults, fit_scaling
from makelm.results.separation import signal_to_noise
from makelm.results.sweeps import Sweep, find_sweeps
from makelm.results.tables import CategoryScores, EntryTable, find_categories


@dataclass(frozen=True)
class EntryResults:
    built: EntryTable
    notes: list[Note]
    sweeps: list[Sweep]
    baseline: Labels
    """As this table names its axes."""
    comparisons: list[Comparison]
    categories: list[CategoryScores]
    scaling: list[ScalingResults]

    @property
    def name(self) -> str:
        return self.built.table.entry

    @cached_property
    def signal_to_noise(self) -> dict[Column, float]:
        return signal_to_noise(self.built, self.baseline)


def entry_results(
    built: EntryTable, tables: Sequence[EntryTable], report: Report, stored: StoredSteps
) -> EntryResults:
    baseline = report.baseline
    sweeps = find_sweeps(built)
    notes = score_notes(built, sweeps) + data_warnings(built, stored) + _absent_files(built, stored)
    is_compared = baseline and built.spec.rows == "model"
    baseline = _as_named_in(built, tables, baseline)
    comparisons = compare(built, tables, baseline, stored.store) if is_compared else []
    asked = (one for one in report.scaling if one.entry == built.table.entry)
    scaling = [found for one in asked for found in fit_scaling(built, one, baseline)]
    return EntryResults(
        built, notes, sweeps, baseline, comparisons, find_categories(built), scaling
    )


def _as_named_in(built: EntryTable, tables: Sequence[EntryTable], baseline: Labels) -> Labels:
    """An inherited axis bears its entry's name where this table varies the same setting. The
    baseline means the table's own axis if that has its level."""
    named: Labels = {}
    for axis, level in baseline.items():
        inherited = (f"{other.table.entry}.{axis}" for other in tables if axis in other.axes)
        is_own = any(is_baseline(row.labels, {axis: level}) for row in built.rows)
        found = [] if is_own else [name for name in inherited if name in built.axes]
        named |= dict.fromkeys(found or [axis], level)
    return named


def _absent_files(built: EntryTable, stored: StoredSteps) -> list[Note]:
    manifests = {name: stored.current(source) for name, source in built.table.files.items()}
    return [
        Note(
            f"{name}: {manifest.result['reason'] if manifest else 'not made yet.'}", for_paper=False
        )
        for name, manifest in manifests.items()
        if manifest is None or "reason" in manifest.result
    ]
