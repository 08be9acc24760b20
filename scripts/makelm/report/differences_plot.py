"""The findings' plot as data: a line for each difference, with the better side on the right."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from makelm.report.findings import Findings
from makelm.report.tables import difference_figures, with_direction
from makelm.results.cells import Cell
from makelm.results.verdicts import ComputeSaved, Difference, Verdict

MAX_LINES = 10
_WORDS = {
    Verdict.BETTER: "better",
    Verdict.WORSE: "worse",
    Verdict.DIFFERENT: "differs",
    Verdict.UNDECIDED: "can't tell",
    Verdict.UNTESTED: "not tested",
    Verdict.IDENTICAL: "same",
}
_LARGEST_FACTOR = 100.0


@dataclass(frozen=True)
class PlottedDifference:
    score: str
    label: str
    """What tells it from the others of its score."""
    verdict: Verdict
    value: str
    interval: str
    means: Sequence[str]
    """The arm's and the baseline's."""
    span: tuple[float, float, float]
    """The estimate and its interval's ends, from -1 to 1. One score's lines share a scale."""
    cells: Sequence[Cell] = ()

    @property
    def word(self) -> str:
        return _WORDS[self.verdict]


@dataclass(frozen=True)
class DifferencesPlot:
    arm: str
    baseline: str
    lines: list[PlottedDifference]
    num_left_out: int

    @property
    def note(self) -> str:
        more = f" The tables have {self.num_left_out} more." * bool(self.num_left_out)
        return (
            "Filled: p under 0.05, after Holm's correction for its table's tests. Each score has "
            f"its own scale; ↓ marks one where lower is better.{more}"
        )


def differences_plot(findings: Findings) -> DifferencesPlot | None:
    savings = [one for one in findings.savings if one.saving.factor][:MAX_LINES]
    estimated = [one for one in findings.differences if one.comparison.estimate]
    if not estimated:
        return None
    ranked = sorted(estimated, key=lambda one: max(one.verdict, Verdict.DIFFERENT))
    kept = set(ranked[: MAX_LINES - len(savings)])
    arms, bases = (set(names) for names in zip(*(one.sides for one in estimated), strict=True))
    by_score = defaultdict(list)
    for one in (one for one in estimated if one in kept):
        by_score[one.score, one.comparison.column].append(one)
    lines = [_saving(one, savings) for one in savings]
    for own in by_score.values():
        reach = max(abs(end) for one in own for end in _span(one)) or 1.0
        lines += [_difference(one, reach, len(arms) > 1, len(bases) > 1) for one in own]
    arm = "arm" if len(arms) > 1 else min(arms)
    base = "baseline" if len(bases) > 1 else min(bases)
    return DifferencesPlot(arm, base, lines, len(estimated) - len(kept))


def _span(one: Difference) -> tuple[float, float, float]:
    estimate = one.comparison.estimate
    assert estimate
    value, margin = estimate.value if one.gain is None else one.gain, estimate.margin() or 0.0
    return value, value - margin, value + margin


def _difference(
    one: Difference, reach: float, names_arm: bool, names_baseline: bool
) -> PlottedDifference:
    words = [one.sides[0]] * names_arm + [f"against {one.sides[1]}"] * names_baseline
    label = ", ".join(filter(None, [" ".join(words), one.setting]))
    value, interval, *_ = (text.replace("n/a", "") for text in difference_figures(one.comparison))
    cells, column = one.comparison.cells, one.comparison.column
    means = [column.format(mean) for mean in one.comparison.means]
    centre, low, high = (end / reach for end in _span(one))
    score = with_direction(one.score, column)
    return PlottedDifference(
        score, label, one.verdict, value, interval, means, (centre, low, high), cells
    )


def _saving(one: ComputeSaved, savings: Sequence[ComputeSaved]) -> PlottedDifference:
    def logs(each: ComputeSaved) -> list[float]:
        ends = each.saving.factor or ()
        return [math.log(min(max(end, 1 / _LARGEST_FACTOR), _LARGEST_FACTOR)) for end in ends]

    assert one.saving.factor
    reach = max(abs(end) for each in savings for end in logs(each)) or 1.0
    centre, left, right = (end / reach for end in logs(one))
    factor, low, high = one.saving.factor
    label = f"{one.sides[0]}, {one.score}" if len(savings) > 1 else ""
    return PlottedDifference(
        "times less compute ↑", label, one.verdict, f"{factor:.2f}",
        f"[{low:.2f}, {high:.2f}]".replace("inf", "∞"), ["", ""], (centre, left, right),
    )  # fmt: skip
