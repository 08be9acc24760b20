"""`make all` with 1,000 finished trials, against Snakemake with 1,000 finished trivial jobs."""

import os
import re
import sys
import time
from functools import partial
from pathlib import Path

from makelm.assets import assets_folder
from perf.bench import Bench, run_command
from perf.compare import Outcome, compare, note

_TRIALS, _RATES = 1000, 50
_SNAKEFILE = f"""
rule all:
    input: expand("done/{{job}}", job=range({_TRIALS}))

rule trivial:
    output: "done/{{job}}"
    shell: "touch {{output}}"
"""


def run(bench: Bench) -> None:
    where = [f"CONFIG={_study(bench, _TRIALS)}", f"WORKDIR={bench.folder / 'work'}"]
    make = ["make", "--directory", str(assets_folder()), "all", *where, "ARGS="]
    (bench.folder / "Snakefile").write_text(_SNAKEFILE)
    snakemake = [sys.executable, "-m", "snakemake", "--cores", "2"]
    for command in (make, snakemake):
        run_command(command, bench.folder)
    ours, peer = (partial(_time, command, bench.folder) for command in (make, snakemake))
    compare("nothing to do, 1,000 trials", "runs/min", ours, {"Snakemake": peer}, bench.rounds)
    imported = run_command(make, bench.folder, os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    if "makelm.store.plan" not in imported or re.search(r"\| +torch$", imported, re.MULTILINE):
        raise SystemExit("Planning imported torch, or its imports were not listed.")
    note("no torch import")
    plan = [sys.executable, "-m", "makelm", "plan", "--workdir", str(bench.folder / "empty")]
    one, few, many = (
        60 / _time([*plan, str(_study(bench, trials))], bench.folder).rate
        for trials in (_RATES, _TRIALS, 10 * _TRIALS)
    )
    note(f"planning 50, 1,000 and 10,000 trials: {one:.1f} s, {few:.1f} s and {many:.1f} s")


def _study(bench: Bench, trials: int) -> Path:
    bert = {
        "objective": "mlm",
        "corpus": "text",
        "tokenizer": {"train": "wordpiece", "vocab_size": 512},
        "model": {"layers": 1, "hidden_size": 8, "heads": 1},
        "steps": 1,
    }
    glue = {
        "benchmark": "glue",
        "dataset": "samples",
        "models": ["bert"],
        "tasks": ["sst2"],
        "steps": 1,
        "max_eval_examples": 16,
        "grid": {"learning_rate": [(index + 1) * 1e-5 for index in range(_RATES)]},
        "seeds": list(range(trials // _RATES)),
    }
    datasets = {
        "text": {"builtin": "python-docs"},
        "samples": {"path": str(assets_folder() / "samples" / "glue")},
    }
    study = {"datasets": datasets, "pretrain": {"bert": bert}, "finetune": {"glue": glue}}
    return bench.write_study(f"trials-{trials}", study)


def _time(command: list[str], folder: Path) -> Outcome:
    started = time.monotonic()
    run_command(command, folder)
    return Outcome(60 / (time.monotonic() - started))
