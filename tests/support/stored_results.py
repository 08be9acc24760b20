"""Fills a study's store with made-up runs, so that the real selection and report can be tested on
known numbers without training."""

import json
import zlib
from dataclasses import dataclass, field

import numpy as np

from makelm.launch.launch import record_study
from makelm.metrics.aggregates import compute_metrics
from makelm.metrics.scores import make_scores, write_examples
from makelm.planning.steps import Stored, digest_of
from makelm.planning.sweep import SELECT
from makelm.report.write import show_so_far
from makelm.results.api import gather_results
from makelm.store.execute import Executor
from makelm.store.manifest import Manifest
from makelm.store.store import HISTORY, LOG

EXAMPLES = 60
DIVERGED = {"status": "diverged", "reason": "the loss was not finite", "scores": []}


@dataclass
class MadeUp:
    """A run's result, with its per-example columns by split, and its other files."""

    result: dict
    examples: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)


def noise(run):
    return np.random.default_rng(zlib.crc32(run.step.key.encode()))


def held_out(loss, fingerprint="held-out", **more):
    """Every example has this loss, so that resampling them adds nothing."""
    columns = {"loss": [2 * loss] * EXAMPLES, "targets": [2] * EXAMPLES}
    scores = make_scores("validation", {"loss": loss}, EXAMPLES, fingerprint)
    return MadeUp({"scores": scores, "tokens": 6000, **more}, {"validation": columns})


def classified(run, right=None, predictions=None):
    """The first `right` examples are predicted rightly, and the others wrongly."""
    labels = [index % 2 for index in range(EXAMPLES)]
    if predictions is None:
        predictions = [gold if index < right else 1 - gold for index, gold in enumerate(labels)]
    values = compute_metrics([metric for _, metric in run.columns], labels, predictions)
    constant = len(set(predictions)) == 1
    scores = make_scores(
        "validation", values, EXAMPLES, run.task, official=False, constant=constant
    )
    return MadeUp({"scores": scores}, {"validation": {"label": labels, "prediction": predictions}})


def anything(run):
    if run.columns[0][1] == "loss":
        return held_out(noise(run).normal(3, 0.1))
    return classified(run, int(noise(run).integers(35, 50)))


def fill(project, make_up=anything):
    """`make_up` gives a run's `MadeUp` or its result, or None to leave it and all after it out."""
    plan = project.plan()
    record_study(plan)
    store, runs = plan.store, {run.step.key: run for run in plan.graph.outline.runs}
    digests = {key: manifest.digest for key, manifest in plan.manifests.items()}
    for key, step in plan.todo.items():
        if step.kind.stage == "report" or any(each.key not in digests for each in step.parents):
            continue
        if step.kind == SELECT:
            Executor(store).run(step)
            digests[key] = store.manifest(step.output()).digest
        elif (made := make_up(runs[key]) if key in runs else {}) is not None:
            made = made if isinstance(made, MadeUp) else MadeUp(made)
            digests[key] = _store(store, step, made, digests)
    return plan


def report(project, make_up=anything):
    plan = fill(project, make_up)
    folder = project.folder / "written"
    folder.mkdir(exist_ok=True)
    show_so_far(plan.store, lambda: gather_results(plan.graph.outline, plan.store))
    return project.workdir / "results"


def _store(store, step, made, digests):
    folder = store.folder(step.output())
    folder.mkdir(parents=True)
    for split, columns in made.examples.items():
        write_examples(folder, split, columns)
    if step.kind.stage in ("pretrain", "finetune"):
        (folder / HISTORY).write_text("".join(f"{json.dumps(point)}\n" for point in _history()))
    for name, text in {LOG: f"the log of {step.name}\n", **made.files}.items():
        (folder / name).write_text(text)
    inputs = {
        role: {"stage": source.stage, "key": source.key, "digest": digests[source.key]}
        if isinstance(source, Stored)
        else {
            "path": source.root,
            "files": dict(zip(source.files, source.checksums, strict=True)),
            "digest": source.digest,
        }
        for role, source in step.inputs.items()
    }
    manifest = Manifest(
        step.key, step.kind.stage, step.kind.name, step.kind.version, step.name, step.settings,
        step.keyed_settings, inputs, {}, {"status": "ok", **made.result}, digest_of(made.result),
        {"version": "0", "source": "made-up"}, {"torch": "1.2.3"}, {"cpu": "an abacus"},
        {"threads": 2}, "2020-01-02T03:04:05+00:00", 1800.0,
    )  # fmt: skip
    (folder / "manifest.json").write_text(json.dumps(vars(manifest)))
    return manifest.digest


def _history():
    for step in range(1, 7):
        rates = {"learning_rate": 1e-3 / step, "tokens_per_second": 500.0}
        yield {"step": step, "tokens": 1000 * step, "seconds": step, "loss": 3 + 1 / step, **rates}
