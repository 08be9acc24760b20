"""What a reader must know before trusting the findings: each is a lead and its sentence."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from makelm.planning.pretraining_checks import LEAKED
from makelm.results.conditions import on_software
from makelm.results.runs import WORSENED, Outcome
from makelm.results.verdicts import Difference, Verdict
from makelm.results.wording import first_few, listed

_MAX_NAMED = 3
# A model or a budget counts as larger from this factor.
_LIKE = 1.05
Caution = tuple[str, str]


def cautions(differences: Sequence[Difference]) -> Iterator[Caution]:
    yield from _incomparable(differences)
    yield from _lost_runs(differences)
    yield from _weak_scores(differences)
    yield from _unequal_terms([one for one in differences if one.verdict.is_significant])
    yield from _edges(differences)


def _incomparable(differences: Sequence[Difference]) -> Iterator[Caution]:
    if apart := [one.score for one in differences if one.verdict == Verdict.INCOMPARABLE]:
        why = "the arms were scored on different examples or under different tokenizers."
        if all(one.verdict >= Verdict.UNSCORED for one in differences):
            why += " Score them on one text, with 'benchmark: lm' under 'evaluate'."
        yield "Not comparable:", f"{listed(apart, _MAX_NAMED)}, since {why}"


def _lost_runs(differences: Sequence[Difference]) -> Iterator[Caution]:
    runs: dict[tuple[str, str], set[str]] = defaultdict(set)
    unscored = []
    for one in differences:
        for name, cell in zip(one.sides, one.comparison.cells, strict=True):
            for outcome in cell.outcomes:
                if fate := WORSENED if outcome.setback else outcome.status.removeprefix("ok"):
                    runs[fate, name].add(outcome.run.step.key)
            is_explained = any(o.status != "ok" or o.awaits_selection for o in cell.outcomes)
            if not (cell.values or is_explained):
                unscored.append(f"{name} has no {one.score} ({cell.text})")
    counts = [f"{len(keys)} {fate} ({name})" for (fate, name), keys in runs.items()]
    if counts or unscored:
        is_waiting = not unscored and all(fate == "missing" for fate, _ in runs)
        lead = "Runs yet to end:" if is_waiting else "Not all runs went well:"
        is_lost = any(cell.lost and cell.values for o in differences for cell in o.comparison.cells)
        bias = " Runs without a score are left out, which may flatter their arm." * is_lost
        yield lead, f"{listed([*counts, *unscored], _MAX_NAMED + 1)}.{bias}"


def _weak_scores(differences: Sequence[Difference]) -> Iterator[Caution]:
    constant = [
        f"{name} on {one.score}"
        for one in differences
        for name, cell in zip(one.sides, one.comparison.cells, strict=True)
        if cell.is_constant
    ]
    if constant:
        yield "One prediction for every example:", f"runs of {listed(constant, _MAX_NAMED)}."
    if guessed := [o.score for o in differences if all(c.is_at_chance for c in o.comparison.cells)]:
        yield "No better than guessing:", f"both sides, on {listed(guessed, _MAX_NAMED)}."
    if leaked := [
        one.score for one in differences if any(LEAKED in n for n in one.entry.built.table.notes)
    ]:
        yield "Trained on the test text:", f"{listed(leaked, _MAX_NAMED)} rewards memorising."


def _unequal_terms(decided: Sequence[Difference]) -> Iterator[Caution]:
    if fixed := [o.score for o in decided if any(c.is_of_fixed_model for c in o.comparison.cells)]:
        rest = f"the result on {listed(fixed, _MAX_NAMED)} rests on no repeated pretraining."
        yield "About these models only:", rest
    by_entry: dict[str, list[tuple[str, Outcome]]] = defaultdict(list)
    for one in decided:
        for name, cell in zip(one.sides, one.comparison.cells, strict=True):
            by_entry[one.entry.name] += [(name, outcome) for outcome in cell.outcomes]
    # Within a table only: pretraining and scoring may well differ in precision.
    for sentence in dict.fromkeys(each for runs in by_entry.values() for each in on_software(runs)):
        yield "Not like for like:", sentence
    if larger := [text for one in decided for text in _larger_winner(one)]:
        yield "Not like for like:", f"{listed(larger, _MAX_NAMED)}."
    if tuned := list(dict.fromkeys(text for one in decided for text in _more_tuned_winner(one))):
        yield "Not like for like:", f"{first_few(tuned, _MAX_NAMED)}."


def _larger_winner(one: Difference) -> Iterator[str]:
    order = -1 if one.verdict == Verdict.WORSE else 1
    winner, loser = one.sides[::order]
    for noun, name in (("parameters", "parameters"), ("pretraining tokens", "pretraining_tokens")):
        own, other = (
            max(getattr(outcome.lineage, name) or 0 for outcome in cell.outcomes)
            for cell in one.comparison.cells[::order]
        )
        if own > _LIKE * other > 0:
            yield f"{winner} has {own / other:,.2f} times the {noun} of {loser}"


def _more_tuned_winner(one: Difference) -> Iterator[str]:
    """The best of more configurations is ahead by luck alone, and no interval allows for that."""
    order = -1 if one.verdict == Verdict.WORSE else 1
    winner, loser = one.sides[::order]
    rows = (one.comparison.row, one.comparison.baseline)[::order]
    task = one.comparison.column.task
    trials = ([o.run for o in row.outcomes if task in ("", o.run.task)] for row in rows)
    own, other = (len({repr(run.grid) for run in runs if run.selection}) or 1 for runs in trials)
    if own > other:
        tried = f"{own} configurations in {rows[0].entry}"
        yield f"{winner} was tuned over {tried}, against {other} for {loser}"


def _edges(differences: Sequence[Difference]) -> Iterator[Caution]:
    arms: dict[str, list[str]] = defaultdict(list)
    for one in differences:
        for name, cell in zip(one.sides, one.comparison.cells, strict=True):
            for sweep in (sweep for sweep in one.entry.sweeps if sweep.decides(cell)):
                for edge in sweep.edges:
                    arms[f"the {edge} in {one.entry.name}"].append(name)
    if arms:
        found = [f"{edge} was best for {listed(own, _MAX_NAMED)}" for edge, own in arms.items()]
        rest = f"{first_few(found, _MAX_NAMED)}. A better value may lie beyond the grid's edge."
        yield "Perhaps not fully tuned:", rest
