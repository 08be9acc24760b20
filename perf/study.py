"""A whole study on two cores, once: tokenize, pretrain, sweep MRPC and write the table."""

import json
import time
from functools import partial
from pathlib import Path

import pyarrow
from pyarrow import parquet

from makelm.data.download.hub_model import locate_tokenizer
from perf import sweep
from perf.bench import Bench
from perf.compare import OURS, Outcome, compare, in_fresh_process, note
from perf.tokenizing import TOKENIZERS

_STEPS, _HELD_OUT_ROWS = 100, 64
_LOSS_MARGIN = 1.02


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
    peer = partial(_time_stock, _as_parquet(corpus), tokenizer, data)
    peers = {
        "the stock scripts": partial(peer, "stock"),
        f"the stock scripts {sweep.GROUPED}": partial(peer, "tuned"),
    }
    outcomes = compare("whole study", "studies/hour", ours, peers, 1)
    losses, scores = {}, {}
    for name, (outcome,) in outcomes.items():
        model, scores[name] = outcome.evidence
        losses[name] = in_fresh_process(partial(_unseen_loss, model, data))
        note(f"{name}: {3600 / outcome.rate:.0f} s; loss {losses[name]:.2f}")
    if losses[OURS] > _LOSS_MARGIN * min(losses.values()):
        raise SystemExit("The loss of makelm's pretrained model is above a peer's.")
    sweep.require_as_good(scores)


def _as_parquet(corpus: Path) -> Path:
    """The JSON reader of `datasets` fails on a document of over a megabyte, such as a novel."""
    with corpus.open(encoding="utf-8") as lines:
        table = pyarrow.Table.from_pylist(list(map(json.loads, lines)))
    parquet.write_table(table, path := corpus.with_suffix(".parquet"))
    return path


def _time_makelm(study: Path) -> Outcome:
    seconds, rows = sweep.run_makelm(study)
    model = study.parent / "workdir" / "results" / "models" / "bert"
    return Outcome(3600 / seconds, (model, sweep.trial_scores(rows)))


def _time_stock(corpus: Path, tokenizer: Path, data: Path, manner: str) -> Outcome:
    """The first two steps run alone, so each has both cores."""
    rows, model, trials = (corpus.parent / manner / name for name in ("rows", "bert", "trials"))
    started = time.monotonic()
    sweep.run_peer("tokenize_corpus", corpus, tokenizer, rows, sweep.CORES, threads=1)
    sweep.run_peer(
        "pretrain_mlm", rows, tokenizer, model, _STEPS, _HELD_OUT_ROWS, manner, threads=sweep.CORES
    )
    scores = sweep.run_stock_trials(data, model, trials, manner)
    (trials / "table.json").write_text(json.dumps(list(scores.items())))
    return Outcome(3600 / (time.monotonic() - started), (model, scores))


def _unseen_loss(folder: Path, data: Path) -> float:
    """By transformers, on the same masked rows for every model: those of MRPC's dev sentences."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    lines = (data / "validation.jsonl").read_text().splitlines()
    ids = tokenizer(" ".join(json.loads(line)["first"] for line in lines))["input_ids"][1:-1]
    rows = [
        {"input_ids": [tokenizer.cls_token_id, *ids[start : start + 126], tokenizer.sep_token_id]}
        for start in range(0, 126 * _HELD_OUT_ROWS, 126)
    ]
    torch.manual_seed(0)
    batch = transformers.DataCollatorForLanguageModeling(tokenizer)(rows)
    with torch.no_grad():
        return float(transformers.AutoModelForMaskedLM.from_pretrained(folder)(**batch).loss)
