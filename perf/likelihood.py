"""distilgpt2 on zero-shot tasks, against lm-evaluation-harness at the best of its batch sizes.

Both sides get the same requests, and are timed from the texts to the log-likelihoods.
"""

import time
from functools import partial
from pathlib import Path

from makelm.benchmarks.likelihood.examples import load_examples
from makelm.benchmarks.likelihood.settings import Prompt
from makelm.benchmarks.likelihood.tasks import TASKS
from makelm.data.download.hub_model import locate_model
from makelm.environment import keep_freed_memory
from makelm.planning.graph import build_graph
from makelm.store.context import StepContext
from makelm.store.execute import Executor
from makelm.store.store import Store
from perf.bench import Bench
from perf.compare import OURS, Outcome, as_peer, compare, in_fresh_process, note
from perf.peers.conditions import TUNED

MODEL = "hf://distilbert/distilgpt2"
ROWS = 10
BATCH_SIZES = (1, 2, 4, 8)
TOLERANCE = 1e-3

Requests = list[list[tuple[str, str]]]
"""Of each task."""


def run(bench: Bench) -> None:
    folder, requests = locate_model(MODEL), _requests(bench)
    peer = partial(_time_harness, folder, requests)
    rates = {
        size: in_fresh_process(as_peer(partial(peer, size), tuned=True)).rate
        for size in BATCH_SIZES
    }
    best = max(rates, key=rates.__getitem__)
    note(", ".join(f"batch {size}: {rate:.3g} requests/s" for size, rate in rates.items()))
    peers = {
        f"the harness, {TUNED}": as_peer(partial(peer, best), tuned=True),
        f"the harness, batch {best}": as_peer(partial(peer, best)),
    }
    ours = partial(_time_makelm, folder, requests)
    outcomes = compare("Zero-shot scoring", "requests/s", ours, peers, bench.rounds)
    gap = max(
        abs(own - other)
        for rounds in outcomes.values()
        for own, other in zip(outcomes[OURS][0].evidence, rounds[0].evidence, strict=True)
    )
    if gap > TOLERANCE:
        raise SystemExit(f"The log-likelihoods differ from the harness's by up to {gap:.2g}.")
    note(f"log-likelihoods within {gap:.1g}")


def _requests(bench: Bench) -> Requests:
    """Of the first rows of every task but MMLU."""
    entry = {
        "benchmark": "likelihood", "dataset": "tasks", "models": MODEL, "max_examples": ROWS,
        "tasks": [name for name in TASKS if name != "mmlu"],
    }  # fmt: skip
    datasets = {"tasks": {"path": str(bench.need("likelihood"))}}
    study = bench.write_study("likelihood", {"datasets": datasets, "evaluate": {"tasks": entry}})
    store, requests = Store(bench.folder), []
    for step in build_graph(study, bench.folder).steps.values():
        if step.kind.stage == "preprocess":
            Executor(store).run(step)
            prompt, examples = Prompt(**step.settings["prompt"]), store.path(step.output())
            requests.append([r for one in load_examples(examples) for r in one.requests(prompt)])
    note(f"{sum(map(len, requests))} requests of {len(requests)} tasks")
    return requests


def _time_makelm(folder: Path, requests: Requests) -> Outcome:
    from makelm.benchmarks.likelihood.scorers import load_scorer
    from makelm.benchmarks.likelihood.steps import answer
    from makelm.training.engines import make_engine

    keep_freed_memory()  # As makelm's worker does.
    scorer = load_scorer(folder, None, None)
    engine = make_engine(StepContext("bench", {}, Path(), Path()), scorer, "fp32")
    started = time.process_time()
    found = [one.loglikelihood for own in requests for one in answer(engine, scorer, own)]
    return Outcome(len(found) / (time.process_time() - started), found)


def _time_harness(folder: Path, requests: Requests, batch_size: int) -> Outcome:
    """It sorts the requests of all tasks together, as its own command does."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from makelm.models.matmuls import matmuls_are_fast

    # With oneDNN, the fused kernel is the slower one on short rows.
    kernel = "eager" if matmuls_are_fast() else "sdpa"
    model = HFLM(
        str(folder), device="cpu", dtype="float32", batch_size=batch_size,
        attn_implementation=kernel,
    )  # fmt: skip
    asked = [Instance("loglikelihood", {}, pair, 0) for own in requests for pair in own]
    started = time.process_time()
    found = [value for value, _ in model.loglikelihood(asked, disable_tqdm=True)]
    return Outcome(len(found) / (time.process_time() - started), found)
