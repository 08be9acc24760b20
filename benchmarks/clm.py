"""Causal-LM training against `Trainer` with `GPT2LMHeadModel`."""

from benchmarks.bench import Bench
from benchmarks.pretraining import Job, compare_training


def run(bench: Bench) -> None:
    compare_training(bench, "causal LM, 4x256", Job("clm", 4, 256, 4, batch_size=8))
