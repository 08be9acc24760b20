"""How time and memory grow with the corpus, in preprocessing and in training."""

import json
import re
import resource
import string
import time
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.compare import in_fresh_process, note
from benchmarks.tokenizing import TOKENIZERS
from makelm.store.execute import Executor
from makelm.store.store import Store
from makelm.study.builder import build_graph
from makelm.study.resources import Resources
from makelm.study.steps import Step

_SIZES = (1, 10)


def run(bench: Bench) -> None:
    costs = {}
    for times in _SIZES:
        entry = {
            "objective": "mlm",
            "corpus": "text",
            "tokenizer": TOKENIZERS["BERT"],
            "model": {"layers": 2, "hidden_size": 128, "heads": 2},
            "batch_size": 32,
            "steps": 2,
            "max_eval_examples": 32,
        }
        text = {"path": str(_enlarge(bench.corpus(), times)), "deduplicate": True}
        study = bench.write_study(
            "study", {"datasets": {"text": text}, "pretrain": {"bert": entry}}
        )
        for step in build_graph(study, bench.folder).steps.values():
            if step.kind.stage in ("download", "preprocess", "pretrain"):
                cost = in_fresh_process(partial(_cost, Store(bench.folder), step))
                costs[step.kind.stage, times] = cost
    print(f"growth, at {_SIZES[1]} times the corpus:")
    for stage in ("preprocess", "pretrain"):
        (short, small), (long, large) = (costs[stage, times] for times in _SIZES)
        note(
            f"{stage}: {long / short:.1f}x the time ({short:.1f} s to {long:.1f} s); "
            f"peak memory {small:.0f} MB to {large:.0f} MB"
        )


def _enlarge(corpus: Path, times: int) -> Path:
    """Copies with their digits rotated, so that they are no duplicates and bring new words."""
    path = corpus.with_name(f"corpus-{times}.jsonl")
    with path.open("w") as output:
        for copy in range(times):
            rotated = str.maketrans(string.digits, string.digits[copy:] + string.digits[:copy])
            with corpus.open() as lines:
                for line in lines:
                    text = f"{copy} " + json.loads(line)["text"].translate(rotated)
                    print(json.dumps({"text": text}), file=output)
    return path


def _cost(store: Store, step: Step) -> tuple[float, float]:
    """Processor seconds and peak megabytes."""
    started = time.process_time()
    Executor(store, Resources(threads=1)).run(step)
    # Unlike ru_maxrss, this mark doesn't carry over from the parent process.
    status = Path("/proc/self/status")
    mark = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    peak = (
        int(mark[1]) / 1024 if mark else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    )
    return time.process_time() - started, peak
