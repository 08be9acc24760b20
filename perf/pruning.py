"""Nine configurations with three seeds on STS-B, by successive halving against the whole grid.

The clock covers every trial, rung and selection whole, but not Python's start. Two processes
share the work, the whole grid seed by seed.
"""

import importlib
import math
import multiprocessing
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean, stdev

from makelm.config.resources import Resources
from makelm.planning.graph import build_graph
from makelm.planning.runs import describe
from makelm.results.runs import StoredSteps
from makelm.store.execute import Executor
from makelm.store.plan import make_plan
from makelm.store.store import Store
from perf.bench import Bench
from perf.compare import note

GRID = {"learning_rate": [3e-5, 1e-4, 3e-4], "batch_size": [16, 32, 64]}
BUDGET, SEEDS = {"epochs": 1}, (0, 1, 2)
_MODEL = "google/bert_uncased_L-2_H-128_A-2"

Scores = dict[str, list[float]]
"""Of the configurations that ran to their end: each seed's score."""


def run(bench: Bench) -> None:
    from huggingface_hub import snapshot_download

    datasets = {"glue": {"path": str(bench.need("glue"))}}
    wanted = ["config.json", "vocab.txt", "model.safetensors"]
    model = snapshot_download(_MODEL, allow_patterns=wanted, local_dir=bench.folder / "model")
    entry = {"benchmark": "glue", "dataset": "glue", "models": str(model), "tasks": "stsb"}
    entry |= {**BUDGET, "grid": GRID}
    forms = {"pruned": {"prune": True, "seeds": list(SEEDS)}}
    forms |= {f"seed-{seed}": {"seeds": seed} for seed in SEEDS}
    studies = [
        bench.write_study(name, {"datasets": datasets, "finetune": {"glue": entry | more}})
        for name, more in forms.items()
    ]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        (seconds, survivors), *by_seed = pool.map(_time_grid, studies)
    whole_seconds = sum(each for each, _ in by_seed)
    whole = {name: [scores[name][0] for _, scores in by_seed] for name in by_seed[0][1]}
    print(
        f"Pruning: {whole_seconds / seconds:.2f}x the whole grid (one round); "
        f"{seconds:.0f} against {whole_seconds:.0f} CPU-seconds",
        flush=True,
    )
    if any(whole[name] != scores for name, scores in survivors.items()):
        raise SystemExit("A survivor's scores differ from those of its unpruned runs.")
    winners = [max(each, key=lambda name: mean(whole[name])) for each in (survivors, whole)]
    for title, name in zip(("pruned", "whole grid"), winners, strict=True):
        note(f"{title}: {mean(whole[name]):.2f} ± {stdev(whole[name]):.2f} at {name}")
    own, best = (whole[name] for name in winners)
    if mean(best) - mean(own) > 2 * math.hypot(stdev(own), stdev(best)):
        raise SystemExit("The whole grid's winner is better, beyond seed noise.")
    note("survivors identical to unpruned runs; winner within seed noise")


def _time_grid(study: Path) -> tuple[float, Scores]:
    importlib.import_module("makelm.benchmarks.glue.steps")
    importlib.import_module("transformers.models.bert.modeling_bert")
    store = Store(study.with_suffix(""))
    graph = build_graph(study, store.workdir)
    *steps, _ = make_plan(graph, store).todo.values()
    executor, seconds = Executor(store, Resources(threads=1), reuses=True), 0.0
    for step in steps:
        started = time.process_time()
        executor.run(step)
        if step.kind.stage != "preprocess":
            seconds += time.process_time() - started
    scores = defaultdict(list)
    for outcome in map(StoredSteps(store).outcome, graph.outline.runs):
        if score := outcome.score(*outcome.run.columns[0]):
            scores[describe(outcome.run.grid)].append(score["value"])
    return seconds, dict(scores)
