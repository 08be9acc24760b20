"""The steps that a launch has given up, so that all others can still run.

Snakemake knows only jobs, and one job may hold hundreds of steps. So a failed job is tried again
without its failed steps, and what needs those is left out of later jobs.
"""

from contextlib import suppress
from typing import Any

from makelm.files import write_text
from makelm.launch.jobs import Job
from makelm.planning.steps import Step, Stored
from makelm.store.store import FAILURE, LOG, Store


class FailedSteps:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.failed: set[str] = set()
        self.blocked: set[str] = set()
        """They need a step that failed."""
        self._unmet: dict[tuple[str, str], str] = {}
        """Why a download doesn't suit, by its key and the place in the study that uses it."""

    def __bool__(self) -> bool:
        return bool(self.failed or self._unmet)

    def runnable(self, job: Job) -> list[Step]:
        """Jobs must come parents first, as they start."""
        for step in job.steps:
            if step.kind.stage != "report" and step.key not in self.failed:
                self._judge(step)
        return [step for step in job.steps if not self._is_lost(step.key)]

    def give_up(self, job: Job, failures: list[dict[str, Any]]) -> None:
        """After the last attempt at `job`. Afterwards it has fewer steps or checks."""
        self._unmet |= {(f["key"], f["place"]): f["message"] for f in failures if "place" in f}
        messages = {one["key"]: one["message"] for one in failures}
        steps = [step for step in job.steps if step.key in messages]
        # If none of them began, the fault lies with the job, and the other steps would meet it too.
        if not any((self._store.folder(step.output()) / LOG).exists() for step in steps):
            steps = [step for step in job.steps if not self._store.manifest(step.output())] or steps
        for step in steps:
            if step.key in job.checks and any(key == step.key for key, _ in self._unmet):
                del job.checks[step.key]  # It is sound, and other steps may have use for it.
            else:
                self._fail(step, messages.get(step.key, failures[0]["message"]))

    def _judge(self, step: Step) -> None:
        if any(self._is_lost(parent.key) for parent in step.parents):
            self.blocked.add(step.key)
        for need in step.requirements:
            source = step.inputs[need.role]
            if isinstance(source, Stored) and (source.key, need.place) in self._unmet:
                self._fail(step, self._unmet[source.key, need.place])

    def _is_lost(self, key: str) -> bool:
        return key in self.failed or key in self.blocked

    def _fail(self, step: Step, message: str) -> None:
        self.failed.add(step.key)
        path = self._store.folder(step.output()) / FAILURE
        if not path.exists() and not self._store.manifest(step.output()):
            with suppress(OSError):  # The disk may be full.
                write_text(path, message)
