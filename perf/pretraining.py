"""Times the updates of a pretraining step, and those of `Trainer` on the same rows."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from statistics import median
from typing import Any

from makelm.config.resources import Resources
from makelm.environment import keep_freed_memory
from makelm.planning.graph import build_graph
from makelm.planning.steps import Step
from makelm.store.execute import Executor
from makelm.store.store import Store
from perf.bench import Bench
from perf.compare import OURS, Outcome, as_peer, compare, note
from perf.peers.conditions import TUNED

_TOKENIZERS = {"mlm": "google-bert/bert-base-uncased", "clm": "openai-community/gpt2"}
_TRAINED_TOKENIZERS = {"mlm": ("wordpiece", 30522), "clm": ("bpe", 50257)}


@dataclass(frozen=True)
class Job:
    objective: str
    layers: int
    width: int
    heads: int
    batch_size: int
    length: int = 128
    warmup_steps: int = 2
    timed_steps: int = 5
    resources: Resources = field(default_factory=lambda: Resources(threads=1))
    trainer_options: dict[str, Any] = field(default_factory=dict)
    offline: bool = False
    """Train a tokenizer in place of fetching one. The models keep their stock vocabulary size."""

    @property
    def steps(self) -> int:
        return self.warmup_steps + self.timed_steps


class Clock:
    """On a CPU it counts processor time, which leaves out waiting for a core."""

    def __init__(self, job: Job) -> None:
        self._job, self._steps, self._marks = job, 0, list[float]()

    def step_ended(self) -> None:
        import torch

        self._steps += 1
        if self._steps in (self._job.warmup_steps, self._job.steps):
            if self._job.resources.gpus:
                torch.cuda.synchronize()
            self._marks.append(
                (time.monotonic if self._job.resources.gpus else time.process_time)()
            )

    def tokens_per_second(self) -> float:
        job, (start, end) = self._job, self._marks
        return job.timed_steps * job.batch_size * job.length / (end - start)


def compare_training(bench: Bench, title: str, job: Job) -> None:
    store = Store(bench.folder)
    step = _prepare(bench, store, job)
    ours, peer = (partial(timer, store, step, job) for timer in (_time_makelm, _time_trainer))
    peers = {"Trainer": as_peer(peer)}
    if not job.resources.gpus:
        peers[f"Trainer, {TUNED}"] = as_peer(peer, tuned=True)
    outcomes = compare(title, "tokens/s", ours, peers, bench.rounds)
    reached, peak = (
        median(side) for side in zip(*(o.evidence for o in outcomes[OURS]), strict=True)
    )
    kind = "the maker's peak" if job.resources.gpus else "the measured GEMM peak"
    share = f"{reached / peak:.0%} of {kind} of {peak / 1e9:,.1f}" if peak else f"{kind} unknown"
    note(f"{reached / 1e9:,.1f} GFLOP/s, {share}")


def _prepare(bench: Bench, store: Store, job: Job) -> Step:
    """Fetch the tokenizer and tokenize the corpus, and return the pretraining step."""
    entry = {
        "objective": job.objective,
        "corpus": "text",
        "tokenizer": _TOKENIZERS[job.objective],
        "model": {"layers": job.layers, "hidden_size": job.width, "heads": job.heads},
        "sequence_length": job.length,
        "batch_size": job.batch_size,
        "steps": job.steps,
        "learning_rate": 1e-4,
        "eval_interval": 1000,
        "log_interval": 1000,
        "max_eval_examples": 1,
    }
    if job.offline:
        kind, vocab_size = _TRAINED_TOKENIZERS[job.objective]
        entry["tokenizer"] = {"train": kind, "vocab_size": 4096}
        entry["model"]["config"] = {"vocab_size": vocab_size}
    study = {"datasets": {"text": {"path": str(bench.corpus())}}, "pretrain": {"model": entry}}
    graph = build_graph(bench.write_study("study", study), store.workdir)
    for step in graph.steps.values():
        if step.kind.stage == "pretrain":
            return step
        Executor(store).run(step)
    raise AssertionError("the study has no pretraining")


def _time_makelm(store: Store, step: Step, job: Job) -> Outcome:
    from makelm.training.engine import Engine

    keep_freed_memory()  # As makelm's worker does.
    clock, update = Clock(job), Engine.update

    def timed(*arguments: Any, **options: Any) -> Any:
        sums = update(*arguments, **options)
        clock.step_ended()
        return sums

    Engine.update = timed
    store.retire(step.output())
    Executor(store, job.resources).run(step)
    measured, rate = store.manifest(step.output()).measurements, clock.tokens_per_second()
    peak = measured.get("peak_tflops", 0) * 1e12 if job.resources.gpus else _gemm_peak()
    return Outcome(rate, (rate * measured["model_flops_per_token"], peak))


def _gemm_peak() -> float:
    """The best that torch's fp32 matmul reaches here, at any of several sizes."""
    import torch

    from makelm.models.matmuls import fast_matmuls

    def rate(size: int) -> float:
        left, right, product = torch.randn(3, size, size)
        started = time.process_time()
        for _ in range(repeats := max(1, 2**31 // size**3)):
            torch.mm(left, right, out=product)
        return 2 * size**3 * repeats / (time.process_time() - started)

    with fast_matmuls():
        return max(rate(size) for size in (512, 1024, 2048) for _ in range(3))


def _time_trainer(store: Store, step: Step, job: Job) -> Outcome:
    """As in transformers' run_mlm.py and run_clm.py, on full rows."""
    import transformers

    from makelm.data.token_stream import TokenStream, shard_prefixes

    context, _ = Executor(store).prepare(step)
    tokenizer = transformers.AutoTokenizer.from_pretrained(context.paths["tokenizer"])
    stream = TokenStream(shard_prefixes(context.paths["corpus.0"], "train"))
    model, collator, wrap, body = _STOCK[job.objective](job, tokenizer)
    starts = (row * body % (stream.num_tokens - body) for row in range(job.steps * job.batch_size))
    rows = [wrap(stream.read(start, body).tolist()) for start in starts]
    clock = Clock(job)

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.step_ended()

    with tempfile.TemporaryDirectory() as output:
        settings = transformers.TrainingArguments(
            output, per_device_train_batch_size=job.batch_size, max_steps=job.steps,
            learning_rate=1e-4, weight_decay=0.01, save_strategy="no", report_to="none",
            disable_tqdm=True, use_cpu=not job.resources.gpus, **job.trainer_options,
        )  # fmt: skip
        trainer = transformers.Trainer(model, settings, collator, rows, callbacks=[Callback()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return Outcome(clock.tokens_per_second())


Stock = tuple[Any, Any, Callable[[list[int]], dict[str, Any]], int]
"""A model, its collator, what makes a row of tokens, and how many it takes."""


def _stock_bert(job: Job, tokenizer: Any) -> Stock:
    import transformers

    config = transformers.BertConfig(
        num_hidden_layers=job.layers, hidden_size=job.width, num_attention_heads=job.heads,
        intermediate_size=4 * job.width,
    )  # fmt: skip
    return (
        transformers.BertForMaskedLM(config),
        transformers.DataCollatorForLanguageModeling(tokenizer),
        lambda ids: {"input_ids": [tokenizer.cls_token_id, *ids, tokenizer.sep_token_id]},
        job.length - 2,
    )


def _stock_gpt(job: Job, _tokenizer: Any) -> Stock:
    import transformers

    config = transformers.GPT2Config(n_layer=job.layers, n_embd=job.width, n_head=job.heads)
    return (
        transformers.GPT2LMHeadModel(config),
        transformers.default_data_collator,
        lambda ids: {"input_ids": ids, "labels": ids},
        job.length,
    )


_STOCK = {"mlm": _stock_bert, "clm": _stock_gpt}
