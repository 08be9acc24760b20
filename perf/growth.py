"""How time and memory grow with the corpus, in preprocessing and in training."""

import json
import re
import resource
import string
import time
from functools import partial
from pathlib import Path

from makelm.config.resources import Resources
from makelm.planning.graph import build_graph
from makelm.planning.steps import Step
from makelm.store.execute import Executor
from makelm.store.store import Store
from perf.bench import Bench
from perf.compare import in_fresh_process, note
from perf.tokenizing import TOKENIZERS

_SIZES = (1, 10)


def run(bench: Bench) -> None:
    for title, alphabet, stages in (
        ("new numbers", string.digits, ("preprocess", "pretrain")),
        ("only new words", string.ascii_lowercase, ("preprocess",)),
    ):
        few, many = (_costs(bench, enlarge(bench.corpus(), n, alphabet), stages) for n in _SIZES)
        print(f"growth, at {_SIZES[1]} times the corpus, with {title} in each copy:")
        for stage in stages:
            (short, small), (long, large) = few[stage], many[stage]
            note(
                f"{stage}: {long / short:.1f}x the time ({short:.1f} s to {long:.1f} s); "
                f"peak memory {small:.0f} MB to {large:.0f} MB"
            )


def _costs(bench: Bench, corpus: Path, stages: tuple[str, ...]) -> dict[str, tuple[float, float]]:
    entry = {
        "objective": "mlm",
        "corpus": "text",
        "tokenizer": TOKENIZERS["BERT"],
        "model": {"layers": 2, "hidden_size": 128, "heads": 2},
        "batch_size": 32,
        "steps": 2,
        "max_eval_examples": 32,
    }
    text = {"path": str(corpus), "deduplicate": True}
    study = bench.write_study("study", {"datasets": {"text": text}, "pretrain": {"bert": entry}})
    return {
        step.kind.stage: in_fresh_process(partial(cost_of, Store(bench.folder), step))
        for step in build_graph(study, bench.folder).steps.values()
        if step.kind.stage in ("download", *stages)
    }


def enlarge(corpus: Path, times: int, alphabet: str) -> Path:
    """Copies with `alphabet` rotated, so that they are no duplicates and bring new words."""
    path = corpus.with_name(f"corpus-{times}.jsonl")
    with path.open("w") as output:
        for copy in range(1, times + 1):
            rotated = str.maketrans(alphabet, alphabet[copy:] + alphabet[:copy])
            with corpus.open() as lines:
                for line in lines:
                    text = f"{copy} " + json.loads(line)["text"].translate(rotated)
                    print(json.dumps({"text": text}), file=output)
    return path


def cost_of(store: Store, step: Step) -> tuple[float, float]:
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
