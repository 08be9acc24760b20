"""Runs two contenders in turn, each in a fresh process, and prints the ratio of their rates."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import median

Contender = Callable[[], float]
"""Does the work once, and returns its rate."""


def in_fresh_process(contender: Contender) -> float:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(contender).result()


def compare(
    title: str, unit: str, ours: Contender, peer: Contender, peer_name: str, rounds: int
) -> None:
    rates = [(in_fresh_process(ours), in_fresh_process(peer)) for _ in range(rounds)]
    ratios = [own / other for own, other in rates]
    own, other = (median(column) for column in zip(*rates, strict=True))
    print(
        f"{title}: {median(ratios):.2f}x {peer_name} ({min(ratios):.2f} to {max(ratios):.2f} over "
        f"{rounds} rounds); {own:,.0f} against {other:,.0f} {unit}",
        flush=True,
    )
