"""Masked-LM training: makelm's pretraining step against `Trainer` with `BertForMaskedLM`."""

import argparse
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from benchmarks.compare import compare
from makelm.environment import keep_freed_memory
from makelm.store.execute import Executor
from makelm.store.store import HISTORY, Store
from makelm.study.builder import build_graph
from makelm.study.steps import Step

SHAPES = {"4x256": (4, 256, 4), "2x128": (2, 128, 2)}
BATCH_SIZE, LENGTH = 32, 128
WARMUP_STEPS, TIMED_STEPS = 2, 5


def run(arguments: argparse.Namespace, folder: Path) -> None:
    store = Store(folder)
    for name, shape in SHAPES.items():
        step = prepare(store, arguments.data, shape)
        ours, peer = partial(time_makelm, store, step), partial(time_trainer, store, step, shape)
        compare(f"masked LM, {name}", "tokens/s", ours, peer, "Trainer", arguments.rounds)


def prepare(store: Store, corpus: Path | None, shape: tuple[int, int, int]) -> Step:
    """Fetch the tokenizer and tokenize the corpus, and return the pretraining step."""
    entry = {
        "objective": "mlm",
        "corpus": "text",
        "tokenizer": "google-bert/bert-base-uncased",
        "model": dict(zip(("layers", "hidden_size", "heads"), shape, strict=True)),
        "sequence_length": LENGTH,
        "batch_size": BATCH_SIZE,
        "steps": WARMUP_STEPS + TIMED_STEPS,
        "eval_interval": 1000,
        "checkpoint_interval": 1000,
        "max_eval_examples": 1,
    }
    source = {"path": str(corpus.resolve())} if corpus else {"builtin": "python-docs"}
    config = store.workdir / "study.yaml"
    config.write_text(yaml.safe_dump({"datasets": {"text": source}, "pretrain": {"bert": entry}}))
    *before, pretraining, _ = build_graph(config, store.workdir).steps.values()
    for step in before:
        Executor(store).run(step)
    return pretraining


def time_makelm(store: Store, step: Step) -> float:
    keep_freed_memory()  # As makelm's worker does.
    store.retire(step.output())
    Executor(store).run(step)
    points = map(json.loads, (store.folder(step.output()) / HISTORY).read_text().splitlines())
    return rate({point["step"]: point["seconds"] for point in points if "loss" in point})


def time_trainer(store: Store, step: Step, shape: tuple[int, int, int]) -> float:
    """As in transformers' run_mlm.py, on the same full rows."""
    import transformers

    from makelm.data.token_stream import TokenStream, shard_prefixes

    context, _ = Executor(store).prepare(step)
    tokenizer = transformers.AutoTokenizer.from_pretrained(context.paths["tokenizer"])
    stream, body = TokenStream(shard_prefixes(context.paths["corpus.0"], "train")), LENGTH - 2
    steps, ends = WARMUP_STEPS + TIMED_STEPS, {}
    rows = [
        {
            "input_ids": [
                tokenizer.cls_token_id,
                *stream.read(row * body, body).tolist(),
                tokenizer.sep_token_id,
            ]
        }
        for row in range(steps * BATCH_SIZE)
    ]

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            ends[state.global_step] = time.monotonic()

    layers, width, heads = shape
    config = transformers.BertConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=heads,
        intermediate_size=4 * width,
    )
    with tempfile.TemporaryDirectory() as output:
        settings = transformers.TrainingArguments(
            output, per_device_train_batch_size=BATCH_SIZE, max_steps=steps, learning_rate=1e-3,
            weight_decay=0.01, save_strategy="no", report_to="none", disable_tqdm=True,
        )  # fmt: skip
        collator = transformers.DataCollatorForLanguageModeling(tokenizer)
        trainer = transformers.Trainer(
            transformers.BertForMaskedLM(config), settings, collator, rows, callbacks=[Clock()]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return rate(ends)


def rate(seconds_at_step: dict[int, float]) -> float:
    elapsed = seconds_at_step[WARMUP_STEPS + TIMED_STEPS] - seconds_at_step[WARMUP_STEPS]
    return TIMED_STEPS * BATCH_SIZE * LENGTH / elapsed
