"""Runs contenders in turn, each in a fresh process, and prints the ratios of their rates."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, TypeVar

from perf.peers.conditions import conditions

T = TypeVar("T")
OURS = "makelm"


@dataclass(frozen=True)
class Outcome:
    rate: float
    evidence: Any = None
    """What shows that the work was the same: ids, texts or scores."""


Contender = Callable[[], Outcome]


def in_fresh_process(work: Callable[[], T]) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()


def compare(
    title: str, unit: str, ours: Contender, peers: dict[str, Contender], rounds: int
) -> dict[str, list[Outcome]]:
    """Each contender's outcomes by its name. Ours is named `OURS`.

    Peers after the first run in the first round only, to keep `make bench` short.
    """
    contenders = {OURS: ours, **peers}
    outcomes: dict[str, list[Outcome]] = {name: [] for name in contenders}
    for round_index in range(rounds):
        for name, contender in list(contenders.items())[: 2 if round_index else None]:
            outcomes[name].append(in_fresh_process(contender))
    for name in peers:
        other = [outcome.rate for outcome in outcomes[name]]
        own = [outcome.rate for outcome in outcomes[OURS][: len(other)]]
        ratios = [mine / theirs for mine, theirs in zip(own, other, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else "one round"
        print(
            f"{title}: {median(ratios):.2f}x {name} ({spread}); "
            f"{_figure(median(own))} against {_figure(median(other))} {unit}",
            flush=True,
        )
    return outcomes


def as_peer(peer: Contender, *, tuned: bool = False) -> Contender:
    return partial(_run_peer, peer, tuned)


def note(text: str) -> None:
    print(f"  {text}", flush=True)


def require_same(outcomes: dict[str, list[Outcome]], what: str) -> None:
    expected = outcomes[OURS][0].evidence
    for name, rounds in outcomes.items():
        if any(outcome.evidence != expected for outcome in rounds):
            raise SystemExit(f"The {what} of {name} differ from those of makelm's first round.")
    note(f"identical {what}")


def _run_peer(peer: Contender, tuned: bool) -> Outcome:
    with conditions(tuned=tuned):
        return peer()


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
