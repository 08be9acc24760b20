"""All that a stage's function gets: settings, inputs, a folder to fill and its hardware."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from makelm.config.resources import Resources

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StepContext:
    name: str
    settings: dict[str, Any]
    folder: Path
    """Outputs go here. It is emptied before each attempt."""
    scratch: Path
    """Survives a crash, for checkpoints and partial work, and is removed once the step is done."""
    paths: dict[str, Path] = field(default_factory=dict)
    """Each input by its role: a file or a folder."""
    local_files: dict[str, list[Path]] = field(default_factory=dict)
    """For inputs read in place, exactly the files that entered the key, in order."""
    input_results: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For stored inputs, what the step that made them returned."""
    resources: Resources = field(default_factory=Resources)
    part: int = 0
    num_parts: int = 1
    workdir: Path = Path()
    key: str = ""
    tracking: dict[str, Any] = field(default_factory=dict)
    trunk: Path | None = None
    """For checkpoints that it shares with runs of other budgets: see `store.trunks`."""
    rungs: Path | None = None
    """Likewise for those of a pruned grid's rungs, which only this very trial goes on from."""
    measurements: dict[str, Any] = field(default_factory=dict)
    """Times and throughput for the manifest. Unlike the result, they may differ between runs."""

    def warn(self, message: str) -> None:
        """For the log, and for the tables that rest on the step. It stays out of the result, whose
        digest would make every model that came after it stale."""
        log.warning("Warning: %s: %s", self.name, message)
        self.measurements.setdefault("warnings", []).append(message)

    def roles(self, prefix: str) -> list[str]:
        """The roles `prefix.0`, `prefix.1` and so on, in order."""
        count = sum(role.startswith(f"{prefix}.") for role in self.paths)
        return [f"{prefix}.{index}" for index in range(count)]
