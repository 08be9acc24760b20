"""Process-wide settings. Libraries read most of them when imported, so they are set first."""

import ctypes
import os
import shutil
import subprocess

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def silence_libraries() -> None:
    """No usage pings, progress bars or advice from the Hugging Face libraries."""
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def go_offline() -> None:
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_EVALUATE_OFFLINE="1")


def limit_threads(threads: int) -> None:
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ[name] = str(threads)


def nvidia_smi(*options: str) -> str | None:
    """What the program prints, or None where it is not installed."""
    if not shutil.which("nvidia-smi"):
        return None
    return subprocess.run(["nvidia-smi", *options], capture_output=True, text=True).stdout


def gpu_share(jobs_per_gpu: int) -> float:
    """Of a GPU's memory, for one job's tensors. Each job's CUDA context needs some besides."""
    return 0.9 / jobs_per_gpu if jobs_per_gpu > 1 else 1.0


def limit_gpu_memory(jobs_per_gpu: int) -> None:
    """An equal share for each job, so that what fits doesn't depend on what runs beside it."""
    if jobs_per_gpu > 1:
        # torch reads only the first of these that is set.
        names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
        given = next(filter(None, map(os.environ.get, names)), None)
        share = f"per_process_memory_fraction:{gpu_share(jobs_per_gpu):.4f}"
        os.environ[names[0]] = f"{share},{given}" if given else share


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the kernel, only to fault it in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_TRIM_THRESHOLD, 1024**3)
        # A stock vocabulary's gradient has 50 MB. Older versions refuse over 32, and keep that.
        for megabytes in (32, 128):
            mallopt(_M_MMAP_THRESHOLD, megabytes * 1024**2)
