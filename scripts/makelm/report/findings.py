"""The sentences that open the report and end a run. Only a corrected test names a winner."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from makelm.report.cautions import cautions
from makelm.report.scaling import describe_interval, describe_law, describe_sizes, times_less
from makelm.results.cells import Cell
from makelm.results.entries import EntryResults
from makelm.results.intervals import MAX_SEEDS
from makelm.results.ladders import Arm
from makelm.results.tables import AVERAGE
from makelm.results.verdicts import (
    ComputeSaved,
    Difference,
    ScoreNames,
    Verdict,
    comparable_first,
    main_differences,
    savings_of,
    score_names,
)
from makelm.results.wording import format_p, listed
from makelm.units import counted

_MAX_NAMED = 3
_MAX_IN_THE_HEADLINE = 2
# More are rounded up, since the count rests on a gap and a spread from few seeds.
_EXACT_SEEDS = 20
Sides = tuple[str, str]


class Sentence(NamedTuple):
    kind: str
    """`better`, `worse`, `open` or `caution`."""
    lead: str
    rest: str

    @property
    def text(self) -> str:
        return f"{self.lead} {self.rest}"


@dataclass(frozen=True)
class Findings:
    headline: str
    compared: str
    sentences: list[Sentence]
    differences: list[Difference]
    savings: list[ComputeSaved]


def find(entries: Sequence[EntryResults]) -> Findings:
    entries, names = comparable_first(entries), score_names(entries)
    differences = [one for entry in entries for one in main_differences(entry, names)]
    savings = [one for entry in entries for one in savings_of(entry, names)]
    if not differences:
        return _without_a_test(entries, names)
    sentences = [_on_saving(one) for one in savings[:_MAX_NAMED]]
    if len(savings) > _MAX_NAMED:
        more = counted(len(savings) - _MAX_NAMED, "saving")
        sentences.append(Sentence("open", "More:", f"the scaling table has another {more}."))
    for verdict, say in _SENTENCES.items():
        groups = _by_sides(one for one in differences if one.verdict == verdict)
        sentences += [say(*sides, own) for sides, own in list(groups.items())[:_MAX_NAMED]]
        if others := list(groups)[_MAX_NAMED:]:
            arms = listed([arm for arm, _ in others], _MAX_NAMED)
            sentences.append(Sentence(sentences[-1].kind, "Likewise", f"for {arms}."))
    sentences += [Sentence("caution", *words) for words in cautions(differences)]
    headline = _headline(differences, savings)
    return Findings(headline, _compared(entries, differences), sentences, differences, savings)


def _by_sides(differences: Iterable[Difference]) -> dict[Sides, list[Difference]]:
    groups = defaultdict(list)
    for one in differences:
        groups[one.sides].append(one)
    return groups


def _headline(differences: Sequence[Difference], savings: Sequence[ComputeSaved]) -> str:
    clear = [one for one in savings if one.verdict.is_significant]
    claims = [
        f"{_saving_claim(one)} for the same {one.score}" + " (one seed)" * one.has_one_seed
        for one in clear
    ]
    told = {(one.sides, one.verdict) for one in clear}
    alike = defaultdict(list)
    for sides, own in _by_sides(differences).items():
        # A saving stands for the differences that go its way, and for no others.
        decided = {Verdict.BETTER, Verdict.WORSE} & {one.verdict for one in own}
        if any((sides, verdict) not in told for verdict in decided):
            alike[sides[1], _outcome(own)].append(sides[0])
    claims += [_claim(arms, base, *how) for (base, how), arms in alike.items()]
    if len(claims) > _MAX_IN_THE_HEADLINE:
        return f"{_tally([*differences, *savings])}{_provisos(differences)}."
    if claims:
        return "; ".join(claims) + "."
    if len(savings) == 1 and savings[0].saving.factor:
        return f"No sure winner: {_saving_claim(savings[0])}, which may be luck."
    return _without_a_winner(differences)


def _without_a_winner(differences: Sequence[Difference]) -> str:
    verdict = min(one.verdict for one in differences)
    groups = _by_sides(one for one in differences if one.verdict == verdict)
    arms = listed([arm for arm, _ in groups], _MAX_NAMED)
    bases = listed([base for _, base in groups], _MAX_NAMED)
    sides = (zip(one.sides, one.comparison.cells, strict=True) for one in differences)
    unscored = listed([name for own in sides for name, cell in own if not cell.values], _MAX_NAMED)
    was = "was" if len({arm for arm, _ in groups}) == 1 else "were"
    yet = " yet" * bool(unscored)
    return {
        Verdict.DIFFERENT: f"No winner: the scores that set {arms} apart have no better side.",
        Verdict.UNDECIDED: f"No winner yet: {arms} can't be told from {bases}.",
        Verdict.UNTESTED: f"No winner yet: {arms} {was} not tested against {bases}.",
        Verdict.IDENTICAL: f"No winner{yet}: {arms} scored the same as {bases}.",
        Verdict.UNSCORED: f"No winner yet: there is no score to compare for {unscored}.",
        Verdict.INCOMPARABLE: f"No winner: the scores of {arms} and {bases} don't compare.",
    }[verdict]


def _outcome(own: Sequence[Difference]) -> tuple[str, str, str]:
    """Where the arm won, where it lost, and what limits those tests."""

    def where(verdict: Verdict) -> str:
        tried = Counter(one.score for one in own)
        found = Counter(one.score for one in own if one.verdict == verdict)
        scores = [
            score + (f" (in {count} of {tried[score]} settings)" if count < tried[score] else "")
            for score, count in found.items()
        ]
        return listed(scores, _MAX_IN_THE_HEADLINE, "other score")

    return where(Verdict.BETTER), where(Verdict.WORSE), _provisos(own)


def _provisos(differences: Sequence[Difference]) -> str:
    decided = (one.comparison for one in differences if one.verdict.is_significant)
    cells = [cell for each in decided for cell in each.cells]
    # A released model is what it is, but the study's own would differ with another seed.
    is_once = any(c.is_of_fixed_model and "pretrain_seed" in c.outcomes[0].run.seeds for c in cells)
    survivors = ", among the runs that gave a score" * any(cell.lost for cell in cells)
    return ", with one pretraining seed" * is_once + survivors


def _claim(arms: Sequence[str], base: str, won: str, lost: str, provisos: str) -> str:
    who, s = listed(arms, _MAX_NAMED), "s" * (len(arms) == 1)
    claim = f"{who} beat{s} {base} on {won}" if won else f"{base} beats {who} on {lost}"
    claim += f", but lose{s} on {lost}" if won and lost else ""
    return claim + provisos


def _tally(found: Sequence[Difference | ComputeSaved]) -> str:
    verdicts: dict[str, set[Verdict]] = defaultdict(set)
    for one in found:
        verdicts[one.sides[0]] |= {one.verdict} & {Verdict.BETTER, Verdict.WORSE}
    kinds = {"better": {Verdict.BETTER}, "worse": {Verdict.WORSE}}
    kinds["both"] = kinds["better"] | kinds["worse"]
    parts = [
        f"{listed(arms, _MAX_NAMED)} did {word.replace('both', 'better and worse')}"
        for word, wanted in kinds.items()
        if (arms := [arm for arm, own in verdicts.items() if own == wanted])
    ]
    bases = listed([one.sides[1] for one in found], _MAX_NAMED)
    return f"Against {bases}, on at least one score: {'; '.join(parts)}"


def _compared(entries: Sequence[EntryResults], differences: Sequence[Difference]) -> str:
    groups = _by_sides(differences)
    arms, bases = (listed(names, 6) for names in zip(*groups, strict=True))
    axes = listed([axis for one in differences for axis in one.entry.baseline], _MAX_NAMED)
    text = f"Compared by {axes}: {arms} against {bases}"
    if counts := sorted({count for one in differences for count in one.comparison.num_seeds}):
        text += f", over {f'{counts[0]} to ' * (len(counts) > 1)}{counted(counts[-1], 'seed')}"
    text += "."
    if len(groups) > 1:
        text += " Each arm meets only the baseline."
    met = {row.entry for o in differences for row in (o.comparison.row, o.comparison.baseline)}
    if others := [entry.name for entry in entries if entry.name not in met]:
        text += f" Scored without a comparison: {listed(others, 6)}."
    return text


def _saving_claim(one: ComputeSaved) -> str:
    assert one.saving.factor
    (factor, *_), way = times_less(one.saving.factor)
    return f"{one.sides[0]} needs {factor:.2f} times {way} compute than {one.sides[1]}"


def _on_saving(one: ComputeSaved) -> Sentence:
    saving, (arm, base) = one.saving, one.sides
    if not saving.factor:
        lead = f"The compute that {arm} saves against {base} can't be told:"
        return Sentence("open", lead, f"{saving.reason}.")
    (_, low, high), _ = times_less(saving.factor)
    rest = (
        f"({describe_interval(low, high)}), {describe_sizes(saving, one.score, one.column)}. "
        "It counts the model's FLOPs, not the optimizer's."
    )
    if one.has_one_seed:
        rest += " The interval leaves out the luck of the one seed."
    if one.verdict.is_significant:
        return Sentence(one.verdict.name.lower(), _saving_claim(one), rest)
    return Sentence("open", "No sure saving:", f"{_saving_claim(one)} {rest}")


def _place(one: Difference) -> str:
    return one.score + (f" with {one.setting}" if one.setting else "")


def _gap(one: Difference) -> str:
    """Its size and interval, as seen by the side that is ahead."""
    column, estimate = one.comparison.column, one.comparison.estimate
    assert estimate
    size, margin = abs(estimate.value), estimate.margin()
    text, base = column.format(size, nonzero=True), one.comparison.means[1]
    if one.verdict.is_significant and column.higher_is_better is False and base > 0:
        share = 100 * size / base
        text = f"{share:{'.1f' if share >= 1 else '.2g'}}%, or {text}"
    if margin is None:
        return text
    low, high = (column.format(size + sign * margin, nonzero=True) for sign in (-1, 1))
    p = format_p(one.comparison.p_holm)
    name = "p" if p == format_p(one.comparison.p) else "corrected p"
    relation = "<" if p.startswith("<") else "="
    return f"{text} (95% interval {low} to {high}; {name} {relation} {p.removeprefix('<')})"


def _significant(verb: str, kind: str) -> Callable[[str, str, list[Difference]], Sentence]:
    def say(arm: str, base: str, own: list[Difference]) -> Sentence:
        details = [
            f"with {one.setting} by {_gap(one)}"
            if index and one.setting and one.score == own[index - 1].score
            else f"on {_place(one)} by {_gap(one)}"
            for index, one in enumerate(own[:_MAX_NAMED])
        ]
        if len(own) > _MAX_NAMED:
            details.append(f"and in {counted(len(own) - _MAX_NAMED, 'more comparison')}")
        return Sentence(kind, f"{arm} {verb} {base}", f"{'; '.join(details)}.")

    return say


def _seeds_to_add(cells: Sequence[Cell]) -> str:
    """Later stages have seeds of their own, more of which would hardly help."""
    if any(len(cell.outcomes[0].run.seeds) > 1 for cell in cells):
        if any((cell.replicate or "").endswith("start_pretrain_seed") for cell in cells):
            return "seeds of the first pretraining"
        if all(cell.replicate == "pretrain_seed" for cell in cells):
            return "pretraining seeds"
    return "seeds"


def _to_settle(one: Difference) -> str:
    seeds, needs_examples = one.needs
    noun = _seeds_to_add(one.comparison.cells)
    if seeds is None:
        return f"over {MAX_SEEDS} {noun}"
    if seeds > _EXACT_SEEDS:
        seeds = math.ceil(seeds / 10) * 10
    wanted = [f"about {seeds} {noun}"] * bool(seeds) + ["more test examples"] * needs_examples
    return " and ".join(wanted)


def _undecided(arm: str, base: str, own: list[Difference]) -> Sentence:
    lead = f"{arm} can't yet be told from {base}"
    if len(own) == 1:
        (one,) = own
        if one.is_level:
            return Sentence("open", lead, f"on {_place(one)}, where both have the same mean.")
        ahead = f"{arm if one.gain > 0 else base} is ahead" if one.gain else "they differ"
        rest = f"on {_place(one)}, where {ahead} by {_gap(one)}."
        return Sentence("open", lead, f"{rest} Showing such a gap would take {_to_settle(one)}.")
    nearest = min(own, key=lambda one: (one.needs[0] is None, one.needs[1], one.needs[0]))
    tried = Counter(one.score for one in own)
    places = [one.score if tried[one.score] > 1 else _place(one) for one in own]
    rest = f"on {listed(places, _MAX_NAMED, 'other score')}. "
    if nearest.needs[0] is None:
        rest += f"Showing any of the gaps seen would take {_to_settle(nearest)}."
    elif len(own) <= _MAX_NAMED:
        needs = "; ".join(f"{_to_settle(one)} for {_place(one)}" for one in own)
        rest += f"Showing the gaps seen would take {needs}."
    else:
        rest += f"The easiest gap to show, on {_place(nearest)}, would take {_to_settle(nearest)}."
    return Sentence("open", lead, rest)


def _untested(arm: str, base: str, own: list[Difference]) -> Sentence:
    gains = [one.gain for one in own if one.gain is not None]
    ahead = sum(gain > 0 for gain in gains)
    if all(one.is_level for one in own):
        seen = f"{arm} and {base} have the same mean on {listed(map(_place, own), _MAX_NAMED)}"
    elif len(own) > 1 and not gains:
        seen = f"{arm} meets {base} in {len(own)} comparisons that have no better side"
    elif len(own) > 1:
        seen = f"{arm} is ahead of {base} in {ahead} of {counted(len(gains), 'comparison')}"
        seen += f", and level in {gains.count(0)}" * (0 in gains)
    elif own[0].gain:
        seen = f"{arm} is {'ahead of' if ahead else 'behind'} {base} on {_place(own[0])}"
        seen += f" by {_gap(own[0])}"
    else:
        seen = f"{arm} and {base} differ on {_place(own[0])} by {_gap(own[0])}"
    single = [c for o in own for c in o.comparison.cells if c.replicate and len(c.values) == 1]
    if single:
        advice = "" if any(cell.lost for cell in single) else ": run three or more"
        why = f"One seed can't show how much of that is luck{advice}."
    else:
        why = "No variation over seeds or examples was measured to test that against."
    return Sentence("open", "Not tested:", f"{seen}. {why}")


def _identical(arm: str, base: str, own: list[Difference]) -> Sentence:
    places = listed(map(_place, own), _MAX_NAMED)
    return Sentence("open", f"{arm} scores the same as {base}", f"on {places}.")


_SENTENCES: dict[Verdict, Callable[[str, str, list[Difference]], Sentence]] = {
    Verdict.BETTER: _significant("is better than", "better"),
    Verdict.WORSE: _significant("is worse than", "worse"),
    Verdict.DIFFERENT: _significant("differs from", "open"),
    Verdict.UNDECIDED: _undecided,
    Verdict.UNTESTED: _untested,
    Verdict.IDENTICAL: _identical,
}


def _without_a_test(entries: Sequence[EntryResults], names: ScoreNames) -> Findings:
    tables = [entry for entry in entries if entry.built.spec.rows == "model"]
    sentences = [sentence for entry in tables if (sentence := _best_mean(entry, names))]
    varied = [entry.built for entry in tables if entry.built.varied_axes]
    ladders = [(entry, one) for entry in tables for one in entry.scaling]
    if ladders and all(len(one.arms) == 1 and one.arms[0].law for _, one in ladders):
        laws = [_on_law(one.arms[0], names[entry.name, one.column]) for entry, one in ladders]
        advice = "Its intervals assume that the law has the right form."
        return Findings(
            "This study fits a scaling law, and compares no arms.", advice, laws, [], []
        )
    if not varied:
        advice = "To compare arms, add a 'matrix', several 'seeds' and 'report.baseline'."
        return Findings("This study scores its models, and compares none.", advice, [], [], [])
    if any(entry.baseline for entry in entries):
        headline = "No winner: no row meets the baseline in a table of the same benchmark."
        advice = "Name a level of an axis that the tables vary in 'report.baseline'."
    else:
        axis = varied[0].varied_axes[-1]
        level = next(row.labels[axis] for row in varied[0].rows if axis in row.labels)
        headline = "No winner is named, since the study has no baseline."
        advice = (
            f"To test the differences, add 'report: {{baseline: {{{axis}: {level}}}}}' "
            "and run it again. That trains nothing."
        )
    return Findings(headline, advice, sentences[: 2 * _MAX_NAMED], [], [])


def _on_law(arm: Arm, score: str) -> Sentence:
    return Sentence("open", f"The law of {score}:", describe_law(arm))


def _best_mean(entry: EntryResults, names: ScoreNames) -> Sentence | None:
    """On the table's average, or else on the first score that all its rows share."""
    built = entry.built
    for column in sorted(built.columns, key=lambda column: column.metric != AVERAGE):
        cells = {row: row.cells[column] for row in built.rows if column in row.cells}
        best = {row: cell for row, cell in cells.items() if cell in built.best}
        if best and not any(cell.mark for cell in cells.values()):
            rows = listed(map(built.short_name, best), _MAX_NAMED)
            rest = f"{rows}, with {next(iter(best.values())).text}. The lead is not tested."
            return Sentence("open", f"Best mean on {names[entry.name, column]}:", rest)
    return None
