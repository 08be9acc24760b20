"""Processor time to a held-out loss: `preset: modern` against GPT-2 with AdamW under `Trainer`.

Both have the same rows, tokenizer and held-out text, no dropout, as many parameters to within 2%,
the same allocator and matmul settings, and the best of four learning rates. The peer's loss after
its budget is the target, and its time is that of its faster attention kernel.
"""

import math
import tempfile
import time
from functools import cache, partial
from itertools import cycle
from typing import Any

from makelm.config.resources import Resources
from makelm.data.token_stream import TokenSpan, TokenStream, shard_prefixes
from makelm.environment import keep_freed_memory
from makelm.planning.graph import build_graph
from makelm.planning.steps import Step
from makelm.store.execute import Executor
from makelm.store.store import Store
from perf.bench import Bench
from perf.compare import in_fresh_process, note
from perf.peers.conditions import conditions

LAYERS, WIDTH, VOCABULARY, ROWS, LENGTH, HELD_OUT = 2, 128, 2048, 16, 64, 256
PEER_STEPS, PEER_RATES = 600, (5e-4, 1e-3, 2e-3, 4e-3)
STEPS, RATES = (70, 100, 140, 200, 280, 400, 600), (2.5e-3, 5e-3, 1e-2, 2e-2)
Result = tuple[float, float, int]
"""The held-out loss, the seconds of training, and the parameters."""


def run(bench: Bench) -> None:
    peer = {
        rate: in_fresh_process(partial(_peer, bench, rate, attention))
        for rate, attention in zip(PEER_RATES, cycle(("sdpa", "eager")))
    }
    target, _, peer_size = min(peer.values())
    peer_seconds = min(seconds for _, seconds, _ in peer.values())
    ours = cache(lambda steps, rate: in_fresh_process(partial(_ours, bench, steps, rate)))
    tried = {rate: ours(STEPS[1], rate) for rate in RATES}
    rate = min(tried, key=tried.__getitem__)
    # Each budget has its own cooldown, so the loss is read from whole runs.
    place = 1
    while place < len(STEPS) - 1 and ours(STEPS[place], rate)[0] > target:
        place += 1
    (high, *_), (low, seconds, size) = (ours(STEPS[one], rate) for one in (place - 1, place))
    if low > target:
        raise SystemExit(f"makelm never reached the peer's loss of {target:.3f}.")
    share = max(0.0, (high - target) / (high - low))
    steps = STEPS[place - 1] * (STEPS[place] / STEPS[place - 1]) ** share
    runs = [(STEPS[1], seconds) for _, seconds, _ in tried.values()] + [(STEPS[place], seconds)]
    each = min(seconds / updates for updates, seconds in runs)
    tokens, speed = PEER_STEPS / steps, peer_seconds / PEER_STEPS / each
    print(
        f"time to a loss of {target:.3f}: {tokens * speed:.2f}x Trainer; {tokens:.2f}x from tokens "
        f"({steps:.0f} against {PEER_STEPS} updates), and {speed:.2f}x from speed",
        flush=True,
    )
    note(f"{size:,} against {peer_size:,} parameters")
    for name, results in (("Trainer", peer), (f"makelm at {STEPS[1]} updates", tried)):
        note(f"{name}: " + ", ".join(f"{one[0]:.3f} at {rate:g}" for rate, one in results.items()))


def _prepared(bench: Bench, steps: int, rate: float) -> tuple[Executor, Step]:
    entry = {
        "objective": "clm", "preset": "modern", "corpus": "text", "model": {"layers": LAYERS},
        "tokenizer": {"train": "bpe", "vocab_size": VOCABULARY}, "sequence_length": LENGTH,
        "batch_size": ROWS, "steps": steps, "learning_rate": rate, "eval_interval": 10**6,
        "max_eval_examples": HELD_OUT,
    }  # fmt: skip
    study = {"datasets": {"text": {"path": str(bench.corpus())}}, "pretrain": {"model": entry}}
    *needed, step, _ = build_graph(bench.write_study("study", study), bench.folder).steps.values()
    executor = Executor(Store(bench.folder), Resources(threads=1))
    for one in (one for one in needed if one.kind.stage != "pretrain"):
        executor.run(one)
    return executor, step


def _ours(bench: Bench, steps: int, rate: float) -> Result:
    from makelm.training.engine import Engine

    keep_freed_memory()
    (executor, step), update, spent = _prepared(bench, steps, rate), Engine.update, []

    def timed(*arguments: Any) -> Any:
        started = time.process_time()
        sums = update(*arguments)
        spent.append(time.process_time() - started)
        return sums

    Engine.update = timed
    executor.run(step)
    result = executor.store.manifest(step.output()).result
    return result["scores"][0]["value"], steps * sum(spent) / len(spent), result["parameters"]


@conditions(tuned=True)
def _peer(bench: Bench, rate: float, attention: str) -> Result:
    import torch
    import transformers

    from makelm.training.causal_rows import HeldOutRows
    from makelm.training.sampling import spread

    executor, step = _prepared(bench, PEER_STEPS, rate)
    shards = executor.prepare(step)[0].paths["corpus.0"]
    train, unseen = (TokenStream(shard_prefixes(shards, one)) for one in ("train", "validation"))
    starts = range(0, train.num_tokens - LENGTH, LENGTH)
    rows = [{"input_ids": (ids := train.read(n, LENGTH).tolist()), "labels": ids} for n in starts]
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=VOCABULARY, n_positions=LENGTH, n_layer=LAYERS, n_embd=WIDTH, n_head=2,
            resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, tie_word_embeddings=False,
            attn_implementation=attention,
        )
    )  # fmt: skip
    with tempfile.TemporaryDirectory() as output:
        settings = transformers.TrainingArguments(
            output, per_device_train_batch_size=ROWS, max_steps=PEER_STEPS, learning_rate=rate,
            warmup_steps=math.ceil(0.06 * PEER_STEPS), adam_beta2=0.95, weight_decay=0.01,
            save_strategy="no", report_to="none", disable_tqdm=True, use_cpu=True,
        )  # fmt: skip
        trainer = transformers.Trainer(model, settings, transformers.default_data_collator, rows)
        trainer.remove_callback(transformers.PrinterCallback)
        started = time.process_time()
        trainer.train()
        seconds = time.process_time() - started
    held_out = HeldOutRows([TokenSpan(unseen, 0, unseen.num_tokens)], LENGTH)
    batch = held_out.collate(spread(held_out.num_rows, HELD_OUT)).tensors
    with torch.no_grad():
        logits = model.eval()(batch["input_ids"]).logits
    losses = torch.nn.functional.cross_entropy(logits.mT, batch["labels"], reduction="none")
    loss = losses[batch["scored"]] if "scored" in batch else losses
    return float(loss.mean()), seconds, model.num_parameters()
