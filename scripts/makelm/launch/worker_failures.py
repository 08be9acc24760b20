"""Why a worker's steps failed, in words for the user, left where the launch finds it."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from makelm.errors import UserError
from makelm.files import write_json
from makelm.launch.ranks_team import Failure
from makelm.study.steps import Step

log = logging.getLogger("makelm.worker")

_RESERVED_BYTES = 16 * 1024
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc")
_DISK_FULL = ("no space left", "disk quota")


class Failures:
    def __init__(self, path: Path, log_path: Path) -> None:
        self.path, self._log_path = path, log_path
        self.recorded: list[dict[str, Any]] = []
        self._reserve = path.with_suffix(".reserve")

    def open(self) -> None:
        """Forget an earlier attempt, and hold room so that a full disk can be reported too."""
        self.path.unlink(missing_ok=True)
        with suppress(OSError):
            self.path.parent.mkdir(exist_ok=True)
            self._reserve.write_bytes(b"-" * _RESERVED_BYTES)

    def close(self) -> None:
        self._reserve.unlink(missing_ok=True)

    def record(self, step: Step, failure: Failure) -> None:
        self.recorded.append({"step": step.name, **failure, "log": str(self._log_path)})
        with suppress(OSError):
            self.close()
            write_json(self.path, self.recorded)
        log.error("%s failed: %s", step.name, failure["message"])


def describe(error: Exception, step: Step, workdir: Path) -> Failure:
    if isinstance(error, UserError):
        return {"message": str(error), "bad_input": True}
    # Libraries wrap these, or fail again in their own words while cleaning up.
    causes = list(_causes(error))
    text = " ".join(map(str, causes)).lower()
    if not _has(text, _DISK_FULL):  # Any line may be the one that finds the disk full.
        log.error("", exc_info=error)
    if any(isinstance(cause, MemoryError) for cause in causes) or _has(text, _OUT_OF_MEMORY):
        message = f"out of memory. {_memory_cure(step)}"
    elif _has(text, _DISK_FULL):
        message = (
            f"the disk is full, or over its quota. Free some space for {workdir}: `makelm gc` "
            "lists what no study uses."
        )
    elif any(
        type(cause).__name__ in ("BackendCompilerFailed", "InductorError") for cause in causes
    ):
        message = f"torch.compile failed. Remove 'compile' from the profile's resources. {error}"
    else:
        message = f"{type(error).__name__}: {error}"
    return {"message": message, "bad_input": False}


def _memory_cure(step: Step) -> str:
    if not step.kind.distributed:
        return "Raise 'memory' in the profile's resources, or lower its 'jobs'."
    more = ", or add 'activation_checkpointing: true'" if "optimizer" in step.settings else ""
    return f"Lower 'micro_batch_size' in the profile's resources{more}."


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _has(text: str, phrases: tuple[str, ...]) -> bool:
    return any(phrase in text for phrase in phrases)
