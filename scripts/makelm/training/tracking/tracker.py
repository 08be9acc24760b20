"""What each tracker implements."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

FAILURES = ("diverged", "failed")

Point = dict[str, float]
"""`step`, `tokens`, `seconds`, and what was measured there."""


@dataclass(frozen=True)
class TrackedRun:
    name: str
    key: str
    settings: dict[str, Any]
    history: list[Point]
    """What a resumed run had recorded up to its checkpoint."""
    time: float


class Tracker(ABC):
    """Made from its settings and the workdir. It serves one run at a time."""

    @abstractmethod
    def start(self, run: TrackedRun) -> None: ...

    @abstractmethod
    def record(self, point: Point, time: float) -> None: ...

    @abstractmethod
    def finish(self, outcome: str, time: float) -> None:
        """`outcome` is `finished`, `paused` (at a time limit), `diverged` or `failed`."""

    def log(self, level: str, text: str, time: float) -> None:  # noqa: B027 (optional)
        """A line of the run's log."""

    def shut_down(self) -> None:  # noqa: B027 (optional)
        """Send what is left."""
