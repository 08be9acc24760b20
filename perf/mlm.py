"""Masked-LM training against `Trainer` with `BertForMaskedLM`."""

from perf.bench import Bench
from perf.pretraining import Job, compare_training


def run(bench: Bench) -> None:
    compare_training(bench, "masked LM, 4x256", Job("mlm", 4, 256, 4, batch_size=32))
    compare_training(bench, "masked LM, 2x128", Job("mlm", 2, 128, 2, batch_size=32))
