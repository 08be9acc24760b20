"""`makelm plan` after one measured run, against what a run four times as long then takes."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from makelm.config.resources import Resources
from makelm.environment import keep_freed_memory
from makelm.planning.graph import build_graph
from makelm.store.execute import Executor
from makelm.store.plan import make_plan
from makelm.store.store import Store
from makelm.workdir.garbage import size_of
from perf.bench import Bench, python
from perf.compare import in_fresh_process

_STEPS, _FACTOR = 40, 4


def run(bench: Bench) -> None:
    entry = {
        "objective": "mlm",
        "corpus": "text",
        "tokenizer": {"train": "wordpiece", "vocab_size": 8192},
        "model": "tiny",
    }
    datasets = {"text": {"path": str(bench.corpus(3))}}
    short, long = (
        bench.write_study(name, {"datasets": datasets, "pretrain": {"bert": entry | {"steps": n}}})
        for name, n in (("short", _STEPS), ("long", _FACTOR * _STEPS))
    )
    in_fresh_process(partial(_pretrain, short, bench.folder))
    plan = json.loads(python("-m", "makelm", "plan", long, "--workdir", bench.folder, "--json"))
    (guess,) = (step["estimate"] for step in plan["steps"] if step["stage"] == "pretrain")
    taken = in_fresh_process(partial(_pretrain, long, bench.folder))
    for what, unit, guessed in (
        ("time", "s", 3600 * guess["device_hours"]),
        ("disk", "kB", guess["disk_bytes"] / 1000),
    ):
        print(
            f"estimate of {what}, {_FACTOR * _STEPS} steps from {_STEPS}: "
            f"{guessed / taken[what] - 1:+.1%}; {guessed:,.1f} against {taken[what]:,.1f} {unit}",
            flush=True,
        )


def _pretrain(config: Path, workdir: Path) -> dict[str, Any]:
    """On one core, so that its seconds are core-seconds."""
    keep_freed_memory()  # As makelm's worker does.
    store = Store(workdir)
    *steps, _ = make_plan(build_graph(config, workdir), store).todo.values()
    for step in steps:
        Executor(store, Resources(threads=1)).run(step)
    manifest = store.manifest(steps[-1].output())
    assert manifest
    return {"time": manifest.seconds, "disk": size_of(store.folder(steps[-1].output())) / 1000}
