"""Causal-LM training against `Trainer` with `GPT2LMHeadModel`."""

from perf.bench import Bench
from perf.pretraining import Job, compare_training


def run(bench: Bench) -> None:
    compare_training(bench, "causal LM, 4x256", Job("clm", 4, 256, 4, batch_size=8))
