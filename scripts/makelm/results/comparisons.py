"""Each row against `report.baseline`: who meets whom, and what the difference supports."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from makelm.metrics.scores import read_examples
from makelm.planning.runs import Labels, is_baseline
from makelm.results.cells import Cell, Column
from makelm.results.intervals import Estimate, Sample, difference, holm
from makelm.results.resampling import Resampled, resample
from makelm.results.runs import Outcome
from makelm.results.tables import EntryTable, Row
from makelm.store.store import Store


@dataclass(eq=False)
class Comparison:
    row: Row
    baseline: Row
    column: Column
    estimate: Estimate | None = None
    means: tuple[float, ...] = ()
    """Of the row and the baseline, over the seeds that the estimate rests on."""
    num_seeds: Sequence[int] = ()
    """The number of pairs, or of each side's seeds."""
    unit: str | None = None
    """What the bootstrap drew, if there was one."""
    remarks: list[str] = field(default_factory=list)
    p: float | None = None
    p_holm: float | None = None
    is_unpaired: bool = False

    @property
    def cells(self) -> tuple[Cell, Cell]:
        return self.row.cells[self.column], self.baseline.cells[self.column]

    @property
    def seeds(self) -> str:
        return " vs ".join(map(str, self.num_seeds))

    @property
    def has_same_examples(self) -> bool:
        cell, base = self.cells
        return cell.fingerprint is not None and cell.fingerprint == base.fingerprint


def compare(
    built: EntryTable, tables: Sequence[EntryTable], baseline: Labels, store: Store
) -> list[Comparison]:
    """Holm's correction runs over all of the table's comparisons."""
    pairs = list(_pairs(built, tables, baseline))
    comparisons = [
        Comparison(row, base, column)
        for row, base in pairs
        for column in built.columns
        if column in row.cells and column in base.cells
    ]
    # Another entry's baseline on other examples says nothing where a fitting one exists.
    met = {(each.row, each.column) for each in comparisons if each.has_same_examples}
    comparisons = [
        each
        for each in comparisons
        if each.has_same_examples
        or each.baseline.entry == each.row.entry
        or (each.row, each.column) not in met
    ]
    bootstrap = _Bootstrap(store)
    # By column, since runs that follow each other then share their draws.
    for comparison in sorted(comparisons, key=lambda comparison: comparison.column):
        _estimate(comparison, bootstrap)
    tested = [(each, each.p) for each in comparisons if each.p is not None]
    for (comparison, _), adjusted in zip(tested, holm([p for _, p in tested]), strict=True):
        comparison.p_holm = adjusted
    return comparisons


def _pairs(
    built: EntryTable, tables: Sequence[EntryTable], baseline: Labels
) -> Iterator[tuple[Row, Row]]:
    """Each row with the baseline rows that agree with it on every other axis that both have."""

    def baselines(table: EntryTable) -> list[Row]:
        return [
            row for row in table.rows if is_baseline({"entry": row.entry, **row.labels}, baseline)
        ]

    bases = baselines(built)
    if not bases and baseline.keys() & {"entry", "model"}:
        alike = (table for table in tables if table.table.family == built.table.family)
        bases = [row for table in alike for row in baselines(table)]
    # A pretrained model bears its entry's name, so naming the one names the other.
    named = {
        *baseline,
        *(["model"] if built.table.section == "pretrain" and "entry" in baseline else []),
    }
    by_axes = defaultdict(list)
    for base in bases:
        by_axes[tuple(axis for axis in base.labels if axis not in named)].append(base)
    indexes: dict[tuple[tuple[str, ...], ...], dict[tuple[object, ...], list[Row]]] = {}
    own = set(bases)
    for row in (row for row in built.rows if row not in own):
        for axes, candidates in by_axes.items():
            shared = tuple(axis for axis in axes if axis in row.labels)
            if (axes, shared) not in indexes:
                indexes[axes, shared] = defaultdict(list)
                for base in candidates:
                    indexes[axes, shared][_levels(base, shared)].append(base)
            yield from ((row, base) for base in indexes[axes, shared][_levels(row, shared)])


def _levels(row: Row, axes: Sequence[str]) -> tuple[object, ...]:
    return tuple(row.labels[axis] for axis in axes)


def _estimate(comparison: Comparison, bootstrap: "_Bootstrap") -> None:
    cell, base = cells = comparison.cells
    remarks = comparison.remarks
    if not (cell.values and base.values):
        side, lacking = ("baseline: ", base) if cell.values else ("", cell)
        remarks.append(side + lacking.text)
        return
    if not comparison.has_same_examples:
        remarks.append("not compared: different examples or tokenizer")
        return
    common = [seed for seed in cell.values if seed in base.values]
    # A continued run knows the seed of its first pretraining by another name.
    are_of_pretraining = not (cell.is_of_fixed_model or base.is_of_fixed_model)
    paired = (cell.replicate == base.replicate or are_of_pretraining) and len(common) > 1
    seeds = [common if paired else list(each.values) for each in cells]
    comparison.means = tuple(
        fmean(each.values[seed] for seed in own) for each, own in zip(cells, seeds, strict=True)
    )
    counts = [len(own) for each, own in zip(cells, seeds, strict=True) if each.replicate]
    comparison.num_seeds = counts[:1] if paired or counts == [1, 1] else counts
    remarks += [f"{count} {reason}" for reason, count in (cell.lost + base.lost).items()]
    if not remarks and paired and cell.values.keys() != base.values.keys():
        remarks.append("shared seeds only")
    if cell.is_constant or base.is_constant:
        remarks.append("constant predictions")
    if 1 in counts:
        # Resampling examples alone would leave out the luck of training, which is often most.
        comparison.estimate = Estimate(comparison.means[0] - comparison.means[1], ())
        remarks.append("a test needs two seeds")
        return
    (own, unit), (other, other_unit) = map(bootstrap.sample, cells, seeds)
    comparison.unit = unit if other_unit else None
    comparison.estimate = estimate = difference(own, other, paired=paired)
    comparison.p = estimate.p_value()
    if not (counts or comparison.unit):
        remarks.append("a test needs seeds")
    elif not estimate.noises:
        remarks.append("no variance" if estimate.value else "identical")
    elif not comparison.unit:
        remarks.append("over seeds only")
    if len(counts) == 2 and not paired:
        comparison.is_unpaired = True
        remarks.append("seeds unpaired")


class _Bootstrap:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._known: dict[tuple[str, str, str], Resampled | None] = {}

    def sample(self, cell: Cell, seeds: Sequence[int]) -> tuple[Sample, str | None]:
        values = {seed: cell.values[seed] for seed in seeds}
        resampled = {seed: np.zeros(1) for seed in seeds}
        fewest: Resampled | None = None
        for part in cell.parts:
            groups = part.by_replicate(cell.replicate)
            for seed in seeds:
                for outcome, score in groups[seed]:
                    if (drawn := self._resample(outcome, score, part.column)) is None:
                        return Sample(values), None
                    share = part.weight / len(groups[seed])
                    resampled[seed] = resampled[seed] + share * drawn.values
                    fewest = drawn if fewest is None or drawn.units < fewest.units else fewest
        assert fewest
        return Sample(values, resampled, fewest.units), fewest.unit

    def _resample(
        self, outcome: Outcome, score: dict[str, str], column: Column
    ) -> Resampled | None:
        step = outcome.run.step
        wanted = (step.key, score["split"], score["metric"])
        if wanted not in self._known:
            examples = read_examples(self._store.path(step), score["split"])
            self._known[wanted] = resample(examples, score, column.declared)
        return self._known[wanted]
