"""Twelve one-epoch MRPC trials on two cores, start-up included, against `Trainer`."""

import csv
import json
import math
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from makelm.benchmarks.glue.glue_files import read_glue_file
from makelm.benchmarks.glue.tasks import TASKS, find_task_files
from perf.bench import Bench, python
from perf.compare import OURS, Outcome, compare, note
from perf.peers.conditions import TUNED

CORES = 2
GROUPED = f"with dynamic padding and length grouping, {TUNED}"
_RATES, _SEEDS = (5e-5, 1e-4, 3e-4, 5e-4), (0, 1, 2)
_MODEL = "google/bert_uncased_L-2_H-128_A-2"
# A round takes ten minutes, and all of `make bench` aims at an hour.
_MAX_ROUNDS = 2
# One of the 408 examples, for seeds that happen to agree.
_LEAST_NOISE = 0.25

Scores = dict[tuple[float, int], dict[str, float]]
"""Each trial's metrics, by learning rate and seed."""


def run(bench: Bench) -> None:
    from huggingface_hub import snapshot_download

    data = export_mrpc(bench)
    wanted = ["config.json", "vocab.txt", "model.safetensors"]
    model = Path(snapshot_download(_MODEL, allow_patterns=wanted, local_dir=bench.folder / "model"))
    study = {"datasets": {"glue": {"path": str(bench.need("glue"))}}, "finetune": sweep(str(model))}
    ours = partial(_time_makelm, bench.write_study("sweep", study))
    peers = {
        "Trainer": partial(_time_trainer, data, model, "stock"),
        f"Trainer {GROUPED}": partial(_time_trainer, data, model, "tuned"),
    }
    outcomes = compare("GLUE sweep", "trials/min", ours, peers, min(_MAX_ROUNDS, bench.rounds))
    require_as_good({name: rounds[0].evidence for name, rounds in outcomes.items()})


def sweep(model: str) -> dict[str, Any]:
    """The study's `finetune` section."""
    entry = {
        "benchmark": "glue",
        "dataset": "glue",
        "models": [model],
        "tasks": ["mrpc"],
        "batch_size": 32,
        "epochs": 1,
        "schedule": {"kind": "linear", "warmup_fraction": 0.06},
        "grid": {"learning_rate": list(_RATES)},
        "seeds": list(_SEEDS),
    }
    return {"glue": entry}


def export_mrpc(bench: Bench) -> Path:
    """The task as the JSON lines that run_glue.py takes."""
    files, folder = find_task_files(bench.need("glue"), TASKS["mrpc"]), bench.folder / "mrpc"
    folder.mkdir()
    for split in ("train", "validation"):
        read = read_glue_file(files[split], TASKS["mrpc"], needs_labels=True).examples
        rows = zip(read.first, read.second, read.labels, strict=True)
        lines = (json.dumps(dict(zip(("first", "second", "label"), r, strict=True))) for r in rows)
        (folder / f"{split}.jsonl").write_text("\n".join(lines))
    return folder


def run_makelm(study: Path) -> tuple[float, list[dict[str, str]]]:
    """The seconds that `makelm run` takes in an empty workdir, and the rows of its runs.csv."""
    workdir = study.parent / "workdir"
    shutil.rmtree(workdir, ignore_errors=True)
    started = time.monotonic()
    python("-m", "makelm", "run", study, "--workdir", workdir, "--", "--cores", CORES)
    seconds = time.monotonic() - started
    with (workdir / "results" / "runs.csv").open(newline="") as file:
        return seconds, list(csv.DictReader(file))


def trial_scores(rows: list[dict[str, str]]) -> Scores:
    scores: Scores = {}
    for row in rows:
        if row["task"] == "mrpc":
            trial = float(row["learning_rate"]), int(row["seed"])
            scores.setdefault(trial, {})[row["metric"]] = float(row["value"])
    return scores


def run_stock_trials(data: Path, model: Path, output: Path, manner: str) -> Scores:
    """A process for each trial, two at a time."""

    def tune(trial: tuple[float, int]) -> dict[str, float]:
        folder = output / "-".join(map(str, trial))
        folder.mkdir(parents=True)
        printed = run_peer("tune_mrpc", data, model, folder, *trial, manner, threads=1)
        return json.loads(printed.splitlines()[-1])

    trials = list(product(_RATES, _SEEDS))
    with ThreadPoolExecutor(CORES) as pool:
        return dict(zip(trials, pool.map(tune, trials), strict=True))


def run_peer(script: str, *arguments: object, threads: int) -> str:
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
    env = {**os.environ, **dict.fromkeys(names, str(threads)), "HF_HUB_OFFLINE": "1"}
    return python("-m", f"perf.peers.{script}", *arguments, env=env)


def require_as_good(scores: dict[str, Scores]) -> None:
    """No peer's best learning rate may lead by over two standard deviations of the difference."""
    best = {name: _best_cell(trials) for name, trials in scores.items()}
    for name, (rate, cell) in best.items():
        shown = (
            f"{metric} {mean(seeds):.1f} ± {stdev(seeds):.1f}" for metric, seeds in cell.items()
        )
        note(f"{name}: {', '.join(shown)} at learning rate {rate:g}")
    for name, (_, cell) in best.items():
        for metric, own in best[OURS][1].items():
            noise = max(_LEAST_NOISE, 2 * math.hypot(stdev(own), stdev(cell[metric])))
            if mean(cell[metric]) - mean(own) > noise:
                raise SystemExit(f"The {metric} of {name} is above makelm's, beyond seed noise.")
    note("scores within seed noise, or better")


def _best_cell(scores: Scores) -> tuple[float, dict[str, list[float]]]:
    cells = {
        rate: {name: [scores[rate, seed][name] for seed in _SEEDS] for name in ("accuracy", "f1")}
        for rate in _RATES
    }
    return max(cells.items(), key=lambda item: sum(map(sum, item[1].values())))


def _time_makelm(study: Path) -> Outcome:
    seconds, rows = run_makelm(study)
    scores = trial_scores(rows)
    return Outcome(60 * len(scores) / seconds, scores)


def _time_trainer(data: Path, model: Path, manner: str) -> Outcome:
    with tempfile.TemporaryDirectory(dir=data.parent) as output:
        started = time.monotonic()
        scores = run_stock_trials(data, model, Path(output), manner)
        return Outcome(60 * len(scores) / (time.monotonic() - started), scores)
