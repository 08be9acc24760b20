"""GPT-2 124M and BERT-large on one GPU, against `Trainer` with bf16 and `torch.compile` on."""

from makelm.config.resources import Resources
from perf.bench import Bench, Missing
from perf.compare import in_fresh_process
from perf.pretraining import Job, compare_training


def run(bench: Bench) -> None:
    if not in_fresh_process(_has_gpu):
        raise Missing("a CUDA GPU with bf16")
    tuned = {
        "offline": True,  # A GPU node often has no network.
        "warmup_steps": 10,
        "timed_steps": 50,
        "resources": Resources(gpus=1, threads=1, compile=True),
        "trainer_options": {
            "bf16": True,
            "torch_compile": True,
            # Without these it would collate, and wait for the GPU, in every step.
            "dataloader_num_workers": 4,
            "logging_nan_inf_filter": False,
        },
    }
    compare_training(bench, "GPT-2 124M", Job("clm", 12, 768, 12, 32, 1024, **tuned))
    compare_training(bench, "BERT-large", Job("mlm", 24, 1024, 16, 256, 128, **tuned))


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
