"""Follows a run: which of its study's steps are done, and how long the rest will take."""

import logging
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from makelm.launch.launch import Launch
from makelm.store.store import Store
from makelm.store.studies import study_records
from makelm.units import format_duration
from makelm.workdir.activity import launcher, launches
from makelm.workdir.forecast import Clock, TimeLeft
from makelm.workdir.status import Status, StepStatus, read_status

log = logging.getLogger(__name__)

# Looking takes at most one part in this many of the time, however large the study or slow the disk.
_IDLE_FACTOR = 20
_PAUSE_SECONDS, _CLUSTER_PAUSE_SECONDS = 1.0, 5.0


@dataclass(frozen=True)
class Progress:
    status: Status
    elapsed: float | None = None
    time_left: TimeLeft | None = None

    @property
    def is_going(self) -> bool:
        """Cluster jobs may outlive their launcher."""
        return bool(self.status.launcher) or any(step.state == "running" for step in self.steps)

    @property
    def steps(self) -> list[StepStatus]:
        """Without those that the launch doesn't run."""
        return [step for step in self.status.steps if step.state != "not started"]

    def counts(self) -> str:
        states = Counter(step.state for step in self.steps)
        others = (f", {states[state]} {state}" for state in ("running", "failed") if states[state])
        return f"{states['done']} of {states.total()} steps done{''.join(others)}"

    def __str__(self) -> str:
        elapsed = self.elapsed and f"{format_duration(self.elapsed)} so far"
        return "; ".join(map(str, filter(None, (self.counts(), elapsed, self.time_left))))


class Follower:
    def __init__(self, store: Store, config: Path | None) -> None:
        self._store, self._config = store, config
        self._clocks: dict[Launch, Clock | None] = {}
        self.pause_seconds = _PAUSE_SECONDS
        """How long to wait before the next look."""

    def await_run(self, seconds: float) -> None:
        """Until one has been planned, or none has begun within `seconds`."""
        deadline = time.monotonic() + seconds
        if not launcher(self._store):
            log.info("Waiting %s for a run to start.", format_duration(seconds))
        while time.monotonic() < deadline and not launcher(self._store):
            time.sleep(_PAUSE_SECONDS)
        while launcher(self._store) and not study_records(self._store):
            time.sleep(_PAUSE_SECONDS)

    def look(self) -> Progress:
        started = time.monotonic()
        progress = self._read()
        least = _CLUSTER_PAUSE_SECONDS if progress.status.cluster_jobs else _PAUSE_SECONDS
        # A look that waited for a dead job's lease says nothing of the next.
        self.pause_seconds = max(least, min(120, _IDLE_FACTOR * (time.monotonic() - started)))
        return progress

    def _read(self) -> Progress:
        status = read_status(self._store, self._config)
        found = launches(self._store)
        is_at_work = any(step.state in ("running", "queued") for step in status.steps)
        if not (status.launcher and found and is_at_work):
            return Progress(status)
        if (launch := found[-1]) not in self._clocks:
            self._clocks = {launch: Clock.of(self._store, launch)}
        clock = self._clocks[launch]
        left = clock.time_left({step.key: step for step in status.steps}) if clock else None
        return Progress(status, max(0.0, time.time() - launch.started()), left)
