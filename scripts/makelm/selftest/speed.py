"""Times pretraining on one device: `python -m makelm.selftest.speed FOLDER NUM_GPUS`.

Each result is appended to a file at once, since the caller ends this process when time is up.
"""

import json
import resource
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
import yaml

from makelm.config.resources import Resources
from makelm.environment import go_offline, keep_freed_memory, silence_libraries
from makelm.files import read_lines
from makelm.planning.graph import build_graph
from makelm.planning.steps import Step
from makelm.selftest.self_test import SPEEDS
from makelm.store.execute import Executor
from makelm.store.store import HISTORY, Store, remove

# Objective, layers, width, heads, vocabulary, rows, length and updates between readings.
_FULL_SIZE = {
    "GPT-2 124M": ("clm", 12, 768, 12, 50257, 32, 1024, 10),
    "BERT-large": ("mlm", 24, 1024, 16, 30522, 256, 128, 10),
}
_SMALL = {
    "GPT-2, 2 x 128": ("clm", 2, 128, 2, 2048, 8, 128, 3),
    "BERT, 2 x 128": ("mlm", 2, 128, 2, 2048, 8, 128, 3),
}
# On a slower device the full-size models would take more than a few minutes.
_FULL_SIZE_TFLOPS = 15
_READINGS = 4


def measure_speeds(folder: Path, *, on_gpu: bool) -> None:
    from makelm.training.gpu.compiling import can_compile

    matmul_tflops = _matmul_tflops(on_gpu=on_gpu)
    is_fast = on_gpu and matmul_tflops >= _FULL_SIZE_TFLOPS
    models = _FULL_SIZE if is_fast else _SMALL
    store = Store(folder / "speed")
    steps = {name: _prepare(store, *shape) for name, shape in models.items()}
    for compiled in (False, True):
        if compiled and not (is_fast and can_compile()):
            return
        for name, step in steps.items():
            found = _train(
                store, step, Resources(gpus=int(on_gpu), compile=compiled), matmul_tflops
            )
            with (folder / SPEEDS).open("a", encoding="utf-8") as file:
                print(json.dumps({"model": name, "compiled": compiled, **found}), file=file)


def _prepare(
    store: Store, objective: str, layers: int, width: int, heads: int, vocab_size: int, rows: int,
    length: int, interval: int,
) -> Step:  # fmt: skip
    model: dict[str, Any] = {"layers": layers, "hidden_size": width, "heads": heads}
    model["config"] = {"vocab_size": vocab_size}
    entry = {
        "objective": objective, "corpus": "text", "model": model,
        "tokenizer": {"train": "bpe" if objective == "clm" else "wordpiece", "vocab_size": 2048},
        "sequence_length": length, "batch_size": rows, "learning_rate": 1e-4,
        "steps": _READINGS * interval, "log_interval": interval, "eval_interval": 1000,
        "max_eval_examples": 1,
    }  # fmt: skip
    study = {"datasets": {"text": {"builtin": "python-docs"}}, "pretrain": {"model": entry}}
    store.workdir.mkdir(exist_ok=True)
    (path := store.workdir / "study.yaml").write_text(yaml.safe_dump(study), encoding="utf-8")
    *before, step, _report = build_graph(path, store.workdir).steps.values()
    for needed in before:
        Executor(store).run(needed)
    return step


def _train(store: Store, step: Step, resources: Resources, matmul_tflops: float) -> dict[str, Any]:
    Executor(store, resources).run(step)
    manifest, folder = store.manifest(step.output()), store.folder(step.output())
    assert manifest
    first, *points = (point for point in read_lines(folder / HISTORY) if "loss" in point)
    remove(folder)
    measured, settings = manifest.measurements, step.settings
    rate = median(point["tokens_per_second"] for point in points)
    peak = measured.get("peak_tflops", matmul_tflops)
    host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "batch_size": settings["batch_size"],
        "sequence_length": settings["sequence_length"],
        "micro_batch_size": measured.get("micro_batch_size", settings["batch_size"]),
        "precision": measured["precision"],
        "tokens_per_second": rate,
        "mfu": rate * measured["model_flops_per_token"] / 1e12 / peak,
        "peak_tflops": peak,
        "peak_is": "the maker's" if "peak_tflops" in measured else "a measured matmul's",
        "peak_memory_bytes": measured.get(
            "peak_gpu_memory_bytes", host_peak * (1 if sys.platform == "darwin" else 1024)
        ),
        "start_up_seconds": max(0.0, first["seconds"] - first["tokens"] / rate),
        "loss": points[-1]["loss"],
    }


def _matmul_tflops(*, on_gpu: bool) -> float:
    """The best rate at growing sizes, until one takes long enough to be timed well."""
    from makelm.models.matmuls import fast_matmuls

    device, dtype = ("cuda", torch.float16) if on_gpu else ("cpu", torch.float32)
    best = 0.0
    for size in (256, 512, 1024, 2048, 4096, 8192):
        matrix = torch.randn(size, size, device=device, dtype=dtype)
        for _ in range(3):
            started = time.perf_counter()
            with fast_matmuls(not on_gpu):
                float((matrix @ matrix)[0, 0])
            best = max(best, 2 * size**3 / (time.perf_counter() - started))
        if 2 * size**3 / best > 0.05:
            break
    return best / 1e12


if __name__ == "__main__":
    silence_libraries()
    go_offline()
    keep_freed_memory()
    measure_speeds(Path(sys.argv[1]), on_gpu=int(sys.argv[2]) > 0)
