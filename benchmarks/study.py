"""A whole study on two cores, once: tokenize, pretrain, sweep MRPC and write the table."""

import json
import time
from functools import partial
from pathlib import Path

from benchmarks import sweep
from benchmarks.bench import Bench, python
from benchmarks.compare import Outcome, compare, note
from benchmarks.tokenizing import TOKENIZERS
from makelm.data.download.hub_model import locate_tokenizer

_STEPS, _HELD_OUT_ROWS = 100, 64


def run(bench: Bench) -> None:
    data, corpus = sweep.export_mrpc(bench), bench.corpus()
    tokenizer = locate_tokenizer(TOKENIZERS["BERT"])
    bert = {
        "objective": "mlm",
        "corpus": "text",
        "tokenizer": str(tokenizer),
        "model": {"layers": 2, "hidden_size": 128, "heads": 2},
        "sequence_length": 128,
        "batch_size": 32,
        "steps": _STEPS,
        "learning_rate": 1e-3,
        "schedule": {"kind": "linear", "warmup_fraction": 0.06},
        "eval_interval": _STEPS,
        "max_eval_examples": _HELD_OUT_ROWS,
    }
    study = {
        "datasets": {"text": {"path": str(corpus)}, "glue": {"path": str(bench.need("glue"))}},
        "pretrain": {"bert": bert},
        "finetune": sweep.sweep("bert"),
    }
    ours = partial(_time_makelm, bench.write_study("study", study))
    peer = partial(_time_stock, corpus, tokenizer, data)
    outcomes = compare("whole study", "studies/hour", ours, {"the stock scripts": peer}, 1)
    for name, (outcome,) in outcomes.items():
        loss, scores = outcome.evidence
        seconds = 3600 / outcome.rate
        note(f"{name}: {seconds:.0f} s; held-out loss {loss:.2f}; {sweep.describe(scores)}")


def _time_makelm(study: Path) -> Outcome:
    seconds, rows = sweep.run_makelm(study)
    (loss,) = (float(row["value"]) for row in rows if row["metric"] == "loss")
    return Outcome(3600 / seconds, (loss, sweep.trial_scores(rows)))


def _time_stock(corpus: Path, tokenizer: Path, data: Path) -> Outcome:
    """The first two steps run alone, so each has both cores."""
    rows, model, trials = (corpus.parent / name for name in ("rows", "bert", "trials"))
    started = time.monotonic()
    python(
        sweep.PEERS / "tokenize_corpus.py", corpus, tokenizer, rows, sweep.CORES,
        env=sweep.threads(1),
    )  # fmt: skip
    printed = python(
        sweep.PEERS / "pretrain_mlm.py", rows, tokenizer, model, _STEPS, _HELD_OUT_ROWS,
        env=sweep.threads(sweep.CORES),
    )  # fmt: skip
    scores = sweep.run_stock_trials(data, model, trials, "fixed")
    (trials / "table.json").write_text(json.dumps(list(scores.items())))
    return Outcome(3600 / (time.monotonic() - started), (float(printed.splitlines()[-1]), scores))
