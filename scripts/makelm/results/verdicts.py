"""What each comparison with the baseline supports, and what it would take to settle the rest."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from makelm.planning.runs import Labels, describe
from makelm.results.cells import Column
from makelm.results.comparisons import Comparison
from makelm.results.entries import EntryResults
from makelm.results.intervals import ALPHA, holm, seeds_needed
from makelm.results.savings import Saving
from makelm.results.tables import AVERAGE, Row

ScoreNames = Mapping[tuple[str, Column], str]
"""By entry and column."""
_NOT_NAMES = ("true", "false", "null", "none")


class Verdict(IntEnum):
    """In the order in which the findings give them."""

    BETTER = 0
    WORSE = 1
    DIFFERENT = 2
    """Significant, on a metric without a direction."""
    UNDECIDED = 3
    UNTESTED = 4
    IDENTICAL = 5
    UNSCORED = 6
    INCOMPARABLE = 7

    @property
    def is_significant(self) -> bool:
        return self <= Verdict.DIFFERENT


@dataclass(frozen=True, eq=False)
class Difference:
    entry: EntryResults
    comparison: Comparison
    score: str

    @cached_property
    def verdict(self) -> Verdict:
        each = self.comparison
        if not all(cell.values for cell in each.cells):
            return Verdict.UNSCORED
        if each.estimate is None:
            return Verdict.INCOMPARABLE
        if each.p_holm is None:
            return Verdict.IDENTICAL if "identical" in each.remarks else Verdict.UNTESTED
        if each.p_holm >= ALPHA:
            return Verdict.UNDECIDED
        if self.gain is None:
            return Verdict.DIFFERENT
        return Verdict.BETTER if self.gain > 0 else Verdict.WORSE

    @property
    def gain(self) -> float | None:
        """The difference, signed so that above zero the arm is ahead."""
        estimate, higher = self.comparison.estimate, self.comparison.column.higher_is_better
        if estimate is None or higher is None:
            return None
        return estimate.value if higher else -estimate.value

    @property
    def is_level(self) -> bool:
        return self.comparison.estimate is not None and self.comparison.estimate.value == 0

    @cached_property
    def needs(self) -> tuple[int | None, bool]:
        """The seeds that would settle it, and whether it takes more examples too. The seeds are 0
        if those at hand will do, and None if `MAX_SEEDS` won't."""
        estimate = self.comparison.estimate
        assert estimate
        if self.is_level:
            return None, False
        # The level that Holm's method sets for the first of the table's open tests.
        alpha = ALPHA / sum((each.p_holm or 0) >= ALPHA for each in self.entry.comparisons)
        if seeds := seeds_needed(estimate, alpha):
            return self._with_diverging(seeds), False
        if abs(estimate.value) >= (estimate.over_seeds.margin(alpha) or 0.0):
            return 0, True
        seeds = seeds_needed(estimate.over_seeds, alpha)
        return seeds and self._with_diverging(seeds), seeds is not None

    def _with_diverging(self, seeds: int) -> int:
        """The seeds to run so that this many give a score, if the same share of them diverges."""
        estimate, (cell, base) = self.comparison.estimate, self.comparison.cells
        assert estimate
        had = min(noise.freedom + 1 for noise in estimate.noises if noise.is_of_seeds)
        return math.ceil(seeds * (had + len(cell.diverged_seeds | base.diverged_seeds)) / had)

    @cached_property
    def sides(self) -> tuple[str, str]:
        """The names of the arm and of the baseline, without what the two share."""
        row, base = self.comparison.row, self.comparison.baseline
        if row.entry != base.entry and "entry" in self.entry.baseline:
            return self._with_entry(row, base), self._with_entry(base, row)
        own, others = (
            {a: b for a, b in one.labels.items() if a in self.entry.baseline} | _apart(one, other)
            for one, other in ((row, base), (base, row))
        )
        is_plain = len(self.entry.baseline) == 1
        return arm_name(own, is_plain) or row.entry, arm_name(others, is_plain) or base.entry

    @property
    def setting(self) -> str:
        """The levels of the table's other axes, which both sides have."""
        row, base = self.comparison.row, self.comparison.baseline
        axes = (axis for axis in self.entry.built.varied_axes if axis not in self.entry.baseline)
        shared = [a for a in axes if a in row.labels and a not in _apart(row, base)]
        ends = [axis.rpartition(".")[2] for axis in shared]
        names = ends if len({*ends}) == len(ends) else shared
        return describe({name: row.labels[a] for name, a in zip(names, shared, strict=True)})

    @staticmethod
    def _with_entry(row: Row, other: Row) -> str:
        labels = {a: b for a, b in _apart(row, other).items() if (a, b) != ("model", row.entry)}
        return row.entry + (f" ({describe(labels)})" if labels else "")


@dataclass(frozen=True, eq=False)
class ComputeSaved:
    entry: EntryResults
    column: Column
    saving: Saving
    verdict: Verdict
    score: str

    @property
    def sides(self) -> tuple[str, str]:
        arms = self.saving.arm, self.saving.baseline
        own, base = ({a: b for a, b in arm.labels.items() if a != "entry"} for arm in arms)
        is_plain = len(self.entry.baseline) == 1
        return arm_name(own, is_plain) or arms[0].name, arm_name(base, is_plain) or arms[1].name

    @property
    def has_one_seed(self) -> bool:
        points = (*self.saving.arm.points, *self.saving.baseline.points)
        return any(len(point.by_seed) == 1 for point in points)


def main_differences(entry: EntryResults, names: ScoreNames) -> list[Difference]:
    """For each arm and task the first metric, and any with another verdict in some setting."""
    published = entry.built.spec.published
    by_task = defaultdict(list)
    for each in entry.comparisons:
        by_task[each.row, each.baseline, each.column.task, each.column.split].append(each)
    found: list[Difference] = []
    telling = set()
    for comparisons in by_task.values():
        comparisons.sort(key=lambda c: not published or c.column.metric != published.metric)
        firsts: dict[Verdict, Difference] = {}
        for each in comparisons:
            # A score that two entries share bears the name of neither.
            is_own = each.baseline.entry == entry.name
            score = names[entry.name, each.column] if is_own else each.column.heading
            found.append(difference := Difference(entry, each, score))
            firsts.setdefault(difference.verdict, difference)
        telling |= {(one.sides, one.comparison.column) for one in firsts.values()}
    # In all of its settings, or one win among them would read as a win throughout.
    kept = (one for one in found if (one.sides, one.comparison.column) in telling)
    return sorted(kept, key=lambda one: one.comparison.column.metric != AVERAGE)


def savings_of(entry: EntryResults, names: ScoreNames) -> Iterator[ComputeSaved]:
    """Holm's correction runs over all of the entry's savings."""
    found = [(one.column, saving) for one in entry.scaling for saving in one.savings]
    corrected = iter(holm([saving.p for _, saving in found if saving.factor]))
    for column, saving in found:
        verdict = Verdict.UNTESTED
        if saving.factor:
            factor, low, high = saving.factor
            is_clear = next(corrected) < ALPHA and not low <= 1 <= high
            clear = Verdict.BETTER if factor > 1 else Verdict.WORSE
            verdict = clear if is_clear else Verdict.UNDECIDED
        yield ComputeSaved(entry, column, saving, verdict, names[entry.name, column])


def comparable_first(entries: Sequence[EntryResults]) -> list[EntryResults]:
    """Tables with differences first, and last those whose scores don't compare."""

    def rank(entry: EntryResults) -> int:
        if any(each.estimate for each in entry.comparisons):
            return 0
        return 2 if any(cell.mark for cell in entry.built.cells) else 1

    return sorted(entries, key=rank)


def score_names(entries: Sequence[EntryResults]) -> ScoreNames:
    """A column's heading, with its entry's name where the heading alone doesn't say which it is."""
    columns = [(entry, column) for entry in entries for column in entry.built.columns]
    uses = Counter(column.heading for _, column in columns)
    names = {}
    for entry, column in columns:
        is_clear = uses[column.heading] == 1 and (
            column.task or entry.built.table.section == "pretrain"
        )
        name = column.heading if is_clear else f"{entry.name} {column.heading}"
        names[entry.name, column] = f"{entry.name} average" if column.metric == AVERAGE else name
    return names


def arm_name(labels: Labels, is_plain: bool) -> str:
    """A level that is a name needs no axis: `muon`, but `steps=100`."""
    if is_plain and len(labels) == 1:
        (level,) = labels.values()
        if isinstance(level, str) and level[:1].isalpha() and level.lower() not in _NOT_NAMES:
            return level
    name = describe(labels).removeprefix("model=")
    return f"({name})" if len(labels) > 1 else name


def _apart(row: Row, other: Row) -> Labels:
    return {axis: level for axis, level in row.labels.items() if other.labels.get(axis) != level}
