"""Turns a worker's exceptions into messages for the user, and records them for the launcher."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from makelm.errors import UserError, causes
from makelm.files import write_json
from makelm.launch.ranks.process_group import Failure
from makelm.models.out_of_memory import is_out_of_gpu_memory
from makelm.planning.steps import Step
from makelm.plugins import PluginError

log = logging.getLogger("makelm.worker")

_RESERVED_BYTES = 16 * 1024
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
_DISK_FULL = ("no space left", "disk quota")


class Failures:
    def __init__(self, path: Path, log_path: Path) -> None:
        self.path, self._log_path = path, log_path
        self.recorded: list[dict[str, Any]] = []
        self._reserve = path.with_suffix(".reserve")
        self._announced: Failure | None = None

    def open(self) -> None:
        """Forget an earlier attempt, and hold room so that a full disk can be reported too."""
        self.path.unlink(missing_ok=True)
        with suppress(OSError):
            self.path.parent.mkdir(exist_ok=True)
            self._reserve.write_bytes(b"-" * _RESERVED_BYTES)

    def close(self) -> None:
        self._reserve.unlink(missing_ok=True)

    def announce(self, error: Exception, step: Step, workdir: Path) -> Failure:
        """Log the message, and beneath it the traceback where that can help."""
        failure = self._announced = describe(error, step, workdir)
        is_explained = isinstance(error, UserError) and not isinstance(error, PluginError)
        # Any line may be the one that finds the disk full.
        shown = None if is_explained or _has(_text_of(error), _DISK_FULL) else error
        log.error("%s failed: %s", step.name, failure["message"], exc_info=shown)
        return failure

    def record(self, step: Step, failure: Failure, **more: str) -> None:
        origin = {"step": step.name, "key": step.key, "log": str(self._log_path)}
        self.recorded.append({**origin, **failure, **more})
        with suppress(OSError):
            self.close()
            write_json(self.path, self.recorded)
        if failure is not self._announced:
            log.error("%s failed: %s", step.name, failure["message"])


def describe(error: Exception, step: Step, workdir: Path) -> Failure:
    if isinstance(error, UserError) and not isinstance(error, PluginError):
        return {"message": str(error), "bad_input": True}
    chain, text, on_gpu = list(causes(error)), _text_of(error), is_out_of_gpu_memory(error)
    if on_gpu or any(isinstance(one, MemoryError) for one in chain) or _has(text, _OUT_OF_MEMORY):
        message = f"out of memory. {_memory_hint(step, on_gpu=on_gpu)}"
    elif _has(text, _DISK_FULL):
        message = (
            f"the disk is full, or over its quota. Free some space for {workdir}: `makelm gc` "
            "lists what no study uses."
        )
    elif any(type(cause).__name__ in ("BackendCompilerFailed", "InductorError") for cause in chain):
        message = f"torch.compile failed. Set 'compile: false' in the profile's resources. {error}"
    elif "does not have a deterministic implementation" in text:
        operation = str(error).partition(" ")[0]
        message = (
            f"this model needs {operation}, which has no deterministic kernel. Remove "
            "'deterministic' from the profile's resources."
        )
    elif isinstance(error, PluginError):
        return {"message": str(error), "bad_input": True}
    else:
        message = f"{type(error).__name__}: {error}"
    return {"message": message, "bad_input": False}


def _memory_hint(step: Step, *, on_gpu: bool) -> str:
    if on_gpu:  # Forward and backward passes would have halved their micro-batch.
        return (
            "The weights and the optimizer's state don't fit in the GPU. Free it of other "
            "programs, or use 'engine: zero3' with more GPUs or with 'offload: true'."
        )
    if not step.kind.distributed:
        return "Raise 'memory' in the profile's resources, or lower its 'jobs'."
    more = ", or add 'activation_checkpointing: true'" if "optimizer" in step.settings else ""
    return f"Lower 'micro_batch_size' in the profile's resources{more}."


def _text_of(error: Exception) -> str:
    """Libraries wrap errors, or fail again in their own words while cleaning up."""
    return " ".join(map(str, causes(error))).lower()


def _has(text: str, phrases: tuple[str, ...]) -> bool:
    return any(phrase in text for phrase in phrases)
