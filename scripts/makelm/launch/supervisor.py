"""Follows each job of a launch through its attempts: its script, its id, and why it ended."""

import logging
import math
import signal
from dataclasses import dataclass, replace
from typing import Any

from makelm.files import read_json, write_json
from makelm.launch import submitted
from makelm.launch.attempts import Attempts
from makelm.launch.job_script import job_script
from makelm.launch.jobs import Job
from makelm.launch.launch import Launch
from makelm.launch.site import Site
from makelm.store.store import Store
from makelm.store.time_limits import PAUSED

log = logging.getLogger(__name__)

_KILLED = 128 + signal.SIGKILL


@dataclass
class _Attempt:
    job: Job
    is_submitted: bool
    job_id: str | None = None
    report: str = ""
    """What the scheduler said of its end, or why it refused the job."""


class Supervisor:
    def __init__(self, site: Site, launch: Launch, jobs: list[Job]) -> None:
        self.site, self.launch = site, launch
        self.interrupted = False
        self._jobs = {job.name: job for job in jobs}
        self._attempts: dict[str, Attempts] = {}
        self._current: dict[str, _Attempt] = {}
        self._once_accepted: set[str] = set()

    def start(self, name: str, *, cpus: int, memory_mb: int, minutes: int, submit: bool) -> None:
        """Write the script. Snakemake has the last word on resources, through its flags."""
        job = self._jobs[name]
        granted: dict[str, Any] = {
            "threads": max(1, cpus // job.resources.local_ranks),
            "memory": f"{memory_mb}MB",
        }
        if minutes != math.ceil(job.resources.time_seconds / 60):
            granted["time"] = f"{minutes}m"
        job = replace(job, resources=job.resources.model_copy(update=granted))
        if name not in self._attempts:
            self._attempts[name] = Attempts(Store(self.launch.workdir), job)
        self._current[name] = _Attempt(job, submit)
        self.launch.failure_path(name).unlink(missing_ok=True)
        self.launch.exit_code_path(name).unlink(missing_ok=True)
        script = self.launch.script_path(name)
        script.parent.mkdir(exist_ok=True)
        script.write_text(job_script(self.site, self.launch, job, submitted=submit), "utf-8")

    def job(self, name: str) -> Job:
        """With the resources of its current attempt."""
        return self._current[name].job

    def accepted(self, name: str, job_id: str) -> None:
        attempt = self._current[name]
        attempt.job_id = job_id
        self._once_accepted.add(name)
        if (scheduler := self.site.profile.scheduler) != "other":
            submitted.record(self.launch.folder, scheduler, job_id, attempt.job.label)
        log.info("Submitted job %s: %s %s", job_id, attempt.job.rule, attempt.job.label)

    def note(self, name: str, report: str) -> None:
        self._current[name].report = report

    def has_receipt(self, name: str) -> bool:
        return (self.launch.workdir / self.launch.receipt(self._jobs[name].rule, name)).exists()

    def succeeded(self, name: str) -> None:
        if (attempt := self._close(name)).job_id:
            log.info("Job %s is done: %s %s", attempt.job_id, attempt.job.rule, attempt.job.label)

    def go_on(self, name: str, retries: int) -> bool:
        """After an attempt that left work undone: record why, and say whether to make another."""
        attempt, attempts = self._close(name), self._attempts[name]
        path = self.launch.failure_path(name)
        failures = read_json(path) if path.exists() else []
        code = self._exit_code(name)
        paused = attempt.is_submitted and code == PAUSED
        failed = not paused and (bool(failures) or code not in (None, PAUSED))
        again = attempts.go_on(retries, failed=failed) and not self.interrupted
        failures = failures or [self._explain(attempt)]
        hopeless = not paused and all(failure["bad_input"] for failure in failures)
        # On this machine no time limit stops a job, so somebody meant it to stop.
        if hopeless or not (attempt.is_submitted or failed):
            again = False
        if not again:
            write_json(
                path, [{**failure, "show_log": attempt.is_submitted} for failure in failures]
            )
        elif attempts.setbacks:
            log.warning(
                "%s: %s\nTrying again (%d of %d).",
                attempt.job.label, failures[0]["message"], attempts.setbacks, retries,
            )  # fmt: skip
        else:
            log.info("%s: saved its work and goes on in a new job.", attempt.job.label)
        return again

    def cancel(self) -> None:
        self.interrupted = True
        submitted.cancel_recorded(self.launch.workdir)

    def _close(self, name: str) -> _Attempt:
        attempt = self._current[name]
        if attempt.job_id and self.site.profile.scheduler != "other":
            submitted.forget(self.launch.folder, self.site.profile.scheduler, attempt.job_id)
        return attempt

    def _exit_code(self, name: str) -> int | None:
        path = self.launch.exit_code_path(name)
        text = path.read_text().strip() if path.exists() else ""
        return int(text) if text.isdecimal() else None

    def _explain(self, attempt: _Attempt) -> dict[str, Any]:
        """The failure of a job whose worker has recorded none."""
        job, code = attempt.job, self._exit_code(attempt.job.name)
        refused = attempt.is_submitted and not attempt.job_id
        subject = f"job {attempt.job_id}" if attempt.job_id else "the job"
        log_path = self.launch.workdir / self.launch.log(job.rule, job.name)
        if refused:
            message = attempt.report
        elif code == PAUSED and attempt.is_submitted:
            message = (
                f"{subject} was stopped before it saved any work. Raise 'time' in the profile."
            )
        elif code == PAUSED:
            message = f"{subject} was stopped by a signal or by MAKELM_DEADLINE."
        else:
            ending = f"ended with exit code {code}" if code else "ended before its work was done"
            message = f"{subject} {attempt.report or ending}."
            if attempt.is_submitted and not attempt.report and not log_path.exists():
                message += f" It wrote no log: check that the nodes see {self.launch.workdir}."
            if code == _KILLED or "memory" in attempt.report.lower():
                message += (
                    " If it ran out of memory, lower 'micro_batch_size' or raise 'memory' in the "
                    "profile's resources."
                )
        store = Store(self.launch.workdir)
        unfinished = (step for step in job.steps if not store.manifest(step.output()))
        return {
            "step": next(unfinished, job.steps[0]).name,
            "message": message,
            # The same request was accepted before: the scheduler may only be busy.
            "bad_input": refused and job.name not in self._once_accepted,
            "log": str(log_path),
        }
