"""An entry's scaling laws as tables and as a plot."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from makelm.results.cells import Column
from makelm.results.conditions import Note
from makelm.results.ladders import Arm
from makelm.results.laws import Interval, interval
from makelm.results.savings import Saving, SavingAtSize
from makelm.results.scaling import Prediction, ScalingResults
from makelm.units import format_count

Parts = tuple[str, list[str], list[list[str]], int, list[Note]]
"""A table's title, headings, lines, number of label columns, and notes."""

_METHOD = (
    "Law: E + A / parameters^alpha + B / tokens^beta or, where the runs don't vary the two apart, "
    "E + A / FLOPs^alpha along the best runs. Brackets are 95% bootstrap intervals, which assume "
    "that the law has the right form."
)
_CHECK = "Left out: the largest run's score as a fit to the others predicts it, and its error."
_BY_SIZE = (
    "At each size, the baseline's FLOPs over the arm's, at the lowest score that both reach. A "
    "size at which their scores never meet is left out."
)
_TOO_FEW = "too few runs: a law needs 5 that improve with compute"


def scaling_tables(entry: str, scaling: ScalingResults) -> Iterator[Parts]:
    column = scaling.column
    notes = [Note(describe_saving(saving, scaling)) for saving in scaling.savings]
    notes += [*map(Note, scaling.notes), Note(_METHOD, False), Note(_CHECK, False)]
    if any(len(point.by_seed) == 1 for arm in scaling.arms for point in arm.points):
        notes.append(Note("With one seed, the intervals leave out the luck that its runs share."))
    if any(arm.law and not arm.has_two_terms for arm in scaling.arms):
        notes.append(Note("The best split of a budget needs 3 sizes, each at several budgets."))
    headings = ["arm", "runs", "E", "alpha", "beta", "left out"]
    lines = [[arm.name, str(len(arm.points)), *_figures(arm)] for arm in scaling.arms]
    yield f"{entry}: scaling of {column.heading}", headings, lines, 1, notes
    lines = [
        [
            saving.arm.name,
            saving.baseline.name,
            _parameters(one),
            column.format(one.loss),
            _bracketed(one.factor, "{:.2f}".format),
        ]
        for saving in scaling.savings
        for one in saving.by_size
        if len(saving.by_size) > 1
    ]
    if lines:
        headings = ["arm", "baseline", "parameters", column.heading, "times less compute"]
        yield (
            f"{entry}: compute saved at equal {column.heading}",
            headings,
            lines,
            3,
            [Note(_BY_SIZE)],
        )
    lines = [
        [
            one.arm.name,
            "best split" if one.is_best_split else "named size",
            f"{one.flops:.2e}",
            *(_predicted(one, column) if one.is_settled else ["n/a"] * 3),
            one.remark,
        ]
        for one in scaling.predictions
    ]
    if lines:
        headings = ["arm", "case", "FLOPs", "parameters", "tokens", column.heading, "remarks"]
        yield f"{entry}: predicted {column.heading}", headings, lines, 2, []


def describe_saving(saving: Saving, scaling: ScalingResults) -> str:
    arm, base = saving.arm.name, saving.baseline.name
    if not saving.factor:
        return f"The compute that {arm} saves against {base} can't be told: {saving.reason}."
    (factor, low, high), way = times_less(saving.factor)
    doubt = " That can't be told from no difference." * (low <= 1 <= high)
    where = describe_sizes(saving, scaling.column.heading, scaling.column)
    return (
        f"{arm} gets as far with {factor:.2f} times {way} compute than {base} "
        f"({describe_interval(low, high)}), {where}.{doubt}"
    )


def describe_sizes(saving: Saving, score: str, column: Column) -> str:
    """Where the saving was measured, with its ends in the same direction as the whole."""
    assert saving.factor
    if len(saving.by_size) == 1:
        (only,) = saving.by_size
        size = f" and {_parameters(only)} parameters" if only.parameters else ""
        return f"at a {score} of {column.format(only.loss)}{size}"
    power = 1 if saving.factor[0] >= 1 else -1
    first, *_, last = (f"{one.factor[0] ** power:.2f}" for one in saving.by_size)
    return (
        f"on average over {len(saving.by_size)} sizes: {first} at the smallest, and {last} at the "
        f"largest, of {_parameters(saving.by_size[-1])} parameters"
    )


def _parameters(one: SavingAtSize) -> str:
    return " against ".join(dict.fromkeys(map(format_count, one.parameters or ())))


def describe_law(arm: Arm) -> str:
    floor, alpha, beta, left_out = _figures(arm)
    powers = f"{alpha} in parameters and {beta} in tokens" if beta else f"{alpha} in FLOPs"
    return (
        f"it falls towards {floor}, with the exponent {powers}. "
        f"The other runs predict the largest at {left_out}."
    )


def describe_interval(low: float, high: float) -> str:
    return f"95% interval {low:.2f} " + (f"to {high:.2f}" if high < math.inf else "or more")


def times_less(factor: Interval) -> tuple[Interval, str]:
    """A saving as a factor of at least 1, and whether the arm needs `less` or `more`."""
    if factor[0] >= 1:
        return factor, "less"
    value, high, low = (1 / one if one else math.inf for one in factor)
    return (value, low, high), "more"


def _figures(arm: Arm) -> list[str]:
    if not arm.law:
        return ["", "", "", _TOO_FEW]
    values = [arm.law.floor, *arm.law.exponents.T]
    shown = [_bracketed(interval(one), "{:.2f}".format) for one in values]
    error = arm.left_out / arm.fitted[-1].loss - 1
    return [*[*shown, ""][:3], f"{arm.left_out:.4g} ({error:+.1%})"]


def _predicted(prediction: Prediction, column: Column) -> list[str]:
    sizes = (_bracketed(one, format_count) for one in (prediction.parameters, prediction.tokens))
    return [*sizes, _bracketed(prediction.loss, column.format)]


def _bracketed(values: Interval, spell: Callable[[float], str]) -> str:
    value, low, high = map(spell, values)
    return value if low == high else f"{value} [{low}, {high}]"


def scaling_lines(arm: Arm) -> Iterator[tuple[list[float], list[float], bool]]:
    """Compute and loss: the runs of each size, and then the law's curve for that size."""
    by_size = defaultdict(list)
    for point in arm.points:
        by_size[point.parameters if arm.has_two_terms else None].append(point)
    for size, points in by_size.items():
        yield [point.flops for point in points], [point.loss for point in points], False
        if arm.law:
            flops = np.geomspace(points[0].flops, points[-1].flops, 20)
            tokens = flops * points[0].tokens / points[0].flops
            variables = np.column_stack([np.full(20, size), tokens] if size else [flops])
            yield flops.tolist(), arm.law.predict(variables)[0].tolist(), True
