"""Four budgets, each twice the last, on one trunk against four separate runs.

The clock covers the four steps whole, with their scoring and saving, but not Python's start.
"""

import importlib
import shutil
import time
from functools import partial
from pathlib import Path

from makelm.config.resources import Resources
from makelm.planning.graph import build_graph
from makelm.store.execute import Executor
from makelm.store.plan import make_plan
from makelm.store.store import Store, remove
from makelm.store.trunks import trunks_folder
from perf.bench import Bench
from perf.compare import Outcome, compare, require_same

BUDGETS = (25, 50, 100, 200)
_MAX_ROUNDS = 2


def run(bench: Bench) -> None:
    entry = {
        "objective": "clm",
        "corpus": "text",
        "tokenizer": {"train": "bpe", "vocab_size": 2048},
        "model": {"type": "llama", "size": "tiny"},
        "batch_size": 16,
        "max_eval_examples": 64,
        "learning_rate": 3e-3,
        "schedule": {"kind": "wsd", "warmup_steps": 10},
        "matrix": {"steps": list(BUDGETS)},
    }
    datasets = {"text": {"path": str(bench.corpus(4))}}
    study = bench.write_study("ladder", {"datasets": datasets, "pretrain": {"gpt": entry}})
    ours, alone = (partial(_time_ladder, study, shares=shares) for shares in (True, False))
    rounds = min(_MAX_ROUNDS, bench.rounds)
    outcomes = compare("Ladder", "ladders/CPU-hour", ours, {"separate runs": alone}, rounds)
    require_same(outcomes, "weights and scores")


def _time_ladder(study: Path, *, shares: bool) -> Outcome:
    importlib.import_module("makelm.objectives.clm.steps")
    importlib.import_module("transformers.models.llama.modeling_llama")
    store = Store(study.parent / "workdir")
    shutil.rmtree(store.workdir, ignore_errors=True)
    *steps, _ = make_plan(build_graph(study, store.workdir), store).todo.values()
    executor, seconds, digests = Executor(store, Resources(threads=1), reuses=True), 0.0, []
    for step in steps:
        if not shares:
            remove(trunks_folder(store))
        started = time.process_time()
        executor.run(step)
        if step.kind.stage == "pretrain" and (manifest := store.manifest(step.output())):
            seconds += time.process_time() - started
            digests.append(manifest.digest)
    return Outcome(3600 / seconds, digests)
