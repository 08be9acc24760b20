"""Tiny studies, and two ways to run them: in this process, or through the real command."""

import csv
import json
import random
import subprocess
import sys
from pathlib import Path

import yaml

from makelm.assets import assets_folder
from makelm.config.resources import Resources
from makelm.launch.launch import make_way, record_study
from makelm.planning.graph import build_graph
from makelm.store.execute import Executor
from makelm.store.plan import make_plan
from makelm.store.store import Store

ROOT = assets_folder()
SAMPLES = ROOT / "samples" / "glue"

_WHO = ["the cat", "a dog", "my friend", "the old farmer", "this film", "our teacher"]
_DOES = ["likes", "watches", "finds", "avoids", "paints", "remembers"]
_WHAT = ["a good story", "the dull road", "green apples", "a terrible song", "the great river"]


def write_corpus(path, documents=200, seed=0):
    """Made-up sentences with enough regularity to learn from in a few steps."""
    draw = random.Random(seed).choice
    texts = (
        " ".join(f"{draw(_WHO)} {draw(_DOES)} {draw(_WHAT)}." for _ in range(4))
        for _ in range(documents)
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n\n".join(texts) + "\n")
    return path


def tiny_bert(**changes):
    return {
        "objective": "mlm",
        "corpus": "text",
        "tokenizer": {"train": "wordpiece", "vocab_size": 128},
        "model": {"layers": 1, "hidden_size": 16, "heads": 2, "max_positions": 128},
        "sequence_length": 32,
        "batch_size": 8,
        "steps": 6,
        "holdout_fraction": 0.1,
        **changes,
    }


def tiny_glue(**changes):
    return {
        "benchmark": "glue",
        "dataset": "glue",
        "models": ["bert"],
        "tasks": ["sst2"],
        "batch_size": 8,
        "steps": 3,
        "max_length": 32,
        **changes,
    }


class Project:
    """A folder with a corpus, a study file and a workdir. Edit `study`, then plan or run."""

    def __init__(self, folder, **sections):
        self.folder, self.workdir = Path(folder), Path(folder) / "work"
        self.config = self.folder / "study.yaml"
        self.corpus = write_corpus(self.folder / "corpus.txt")
        datasets = {"text": {"path": "corpus.txt"}, "glue": {"path": str(SAMPLES)}}
        datasets |= sections.get("datasets", {})
        self.study = {"report": {"plots": False}, **sections, "datasets": datasets}

    def save(self):
        self.config.write_text(yaml.safe_dump(self.study, sort_keys=False))
        return self.config

    def plan(self, redo=(), only=()):
        return make_plan(build_graph(self.save(), self.workdir), Store(self.workdir), redo, only)

    def run(self, redo=(), **resources):
        """Run the missing steps in this process, without Snakemake, and return them."""
        plan = self.plan(redo)
        record_study(plan)
        make_way(plan)
        tracking = plan.graph.study.tracking.model_dump(mode="json")
        executor = Executor(plan.store, Resources(threads=1, **resources), tracking, reuses=True)
        for step in plan.todo.values():
            executor.run(step)
        return list(plan.todo.values())

    def command(self, name, *arguments):
        study = [] if name in ("verify", "gc") else [str(self.save())]
        where = [*study, "--workdir", str(self.workdir)]
        return [sys.executable, "-m", "makelm", name, *where, *map(str, arguments)]

    def makelm(self, name, *arguments, expect=0, env=None):
        command = self.command(name, *arguments)
        done = subprocess.run(command, capture_output=True, text=True, env=env, cwd=self.folder)
        assert done.returncode == expect, done.stdout + done.stderr
        return done

    def rows(self, **wanted):
        """The rows of runs.csv that have these values."""
        with (self.workdir / "results" / "runs.csv").open(newline="") as handle:
            rows = list(csv.DictReader(handle))
        return [row for row in rows if all(row[k] == str(v) for k, v in wanted.items())]

    def manifests(self, stage="*"):
        paths = sorted(self.workdir.glob(f"store/{stage}/*/manifest.json"))
        return {path.parent.name: json.loads(path.read_text()) for path in paths}

    def model(self, name):
        return self.workdir / "results" / "models" / name
