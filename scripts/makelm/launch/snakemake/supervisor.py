"""Follows each job of a launch through its attempts: its script, its id, and why it ended."""

import logging
import math
import os
import signal
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from makelm.errors import UserError
from makelm.files import read_json, write_json, write_text
from makelm.launch.job_script import job_script
from makelm.launch.jobs import Job
from makelm.launch.launch import Launch
from makelm.launch.schedulers import submitted
from makelm.launch.site import Site
from makelm.launch.snakemake.failed_steps import FailedSteps
from makelm.launch.snakemake.termination import Termination
from makelm.store.store import MANIFEST, SCRATCH, Store
from makelm.store.time_limits import PAUSED, RESTART

log = logging.getLogger(__name__)

_KILLED = 128 + signal.SIGKILL


@dataclass
class _Attempt:
    job: Job
    is_submitted: bool
    job_id: str | None = None
    report: str = ""
    """What the scheduler said of its end, or why it refused the job."""


def _announce(attempt: _Attempt, failure: dict[str, Any]) -> None:
    if attempt.is_submitted and not attempt.job_id:
        # One refusal tends to meet every job, and the run's last lines give its text once.
        log.error("%s was refused. `makelm status` says why.", failure["step"])
        return
    more = "\nThe rest goes on. `makelm status` names the log." * attempt.is_submitted
    log.error("%s failed: %s%s", failure["step"], failure["message"], more)


class Supervisor:
    def __init__(
        self,
        site: Site,
        launch: Launch,
        jobs: list[Job],
        termination: Termination,
        *,
        fail_fast: bool = False,
    ) -> None:
        self.given_up, self._fail_fast = FailedSteps(Store(launch.workdir)), fail_fast
        self.site, self.launch, self.termination = site, launch, termination
        termination.scripts = launch.script_path("any").parent
        self.interrupted = False
        self._jobs = {job.name: job for job in jobs}
        self._attempts: dict[str, Attempts] = {}
        self._current: dict[str, _Attempt] = {}
        self._once_accepted: set[str] = set()

    def has_work(self, name: str) -> bool:
        """Take from the job what can't run any more. If that is all, leave its receipt."""
        job = self._jobs[name]
        if not self.given_up:
            return True
        if steps := self.given_up.runnable(job):
            self._jobs[name] = replace(job, steps=steps, after_failures=True)
            self.launch.write_job(self._jobs[name])
            return True
        self._current.pop(name, None)
        write_text(self.launch.workdir / self.launch.receipt(job.rule, name), "")
        return False

    def start(self, name: str, *, cpus: int, memory_mb: int, minutes: int, submit: bool) -> None:
        """Write the script. Snakemake has the last word on resources, through its flags."""
        job = self._jobs[name]
        granted: dict[str, Any] = {"threads": max(1, cpus // job.resources.local_ranks)}
        if memory_mb:  # It is 0 where the scheduler is asked for none.
            granted["memory"] = f"{memory_mb}MB"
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
        if name in self._current and (attempt := self._close(name)).job_id:
            log.info("Job %s is done: %s %s", attempt.job_id, attempt.job.rule, attempt.job.label)

    def should_retry(self, name: str, retries: int) -> bool:
        """After an attempt that left work undone: record why, and say whether to make another."""
        attempt, attempts = self._close(name), self._attempts[name]
        path = self.launch.failure_path(name)
        failures = read_json(path) if path.exists() else []
        code = self._exit_code(name)
        paused = attempt.is_submitted and code == PAUSED
        failed = not paused and (bool(failures) or code not in (None, PAUSED))
        again = attempts.should_retry(retries, failed=failed)
        is_announced = bool(failures) and not attempt.is_submitted  # By the worker, on our stderr.
        failures = failures or [self._explain(attempt)]
        is_bad_input = not paused and all(failure["bad_input"] for failure in failures)
        # On this machine no time limit stops a job, so somebody meant it to stop.
        was_stopped = self.interrupted or not (attempt.is_submitted or failed)
        if is_bad_input or was_stopped or not again:
            write_json(
                path, [{**failure, "show_log": attempt.is_submitted} for failure in failures]
            )
            if was_stopped or self._fail_fast:
                return False
            self._leave_out_failed_steps(attempt, failures)
            if not is_announced:
                _announce(attempt, failures[0])
            return True
        if attempts.retries_used:
            log.warning(
                "%s: %s\nTrying again (%d of %d).",
                attempt.job.label, failures[0]["message"], attempts.retries_used, retries,
            )  # fmt: skip
        else:
            log.info("%s: saved its work and goes on in a new job.", attempt.job.label)
        return True

    def _leave_out_failed_steps(self, attempt: _Attempt, failures: list[dict[str, Any]]) -> None:
        name, path = attempt.job.name, self.launch.failure_path(attempt.job.name)
        self.given_up.give_up(self._jobs[name], failures)
        del self._attempts[name]
        path.rename(path.with_stem(f"{name}-{uuid.uuid4().hex[:6]}"))

    def cancel(self) -> None:
        self.interrupted = True
        submitted.cancel_recorded(self.launch.workdir)

    def lost_track(self, activity: str, error: BaseException) -> None:
        """A thread that the launch depends on has died. The jobs are sound, so they run on."""
        is_bad_input = isinstance(error, UserError)
        self.termination.begin(2 if is_bad_input else 1)
        log.error(
            "makelm: %s failed, so the launcher ends: %s", activity, error,
            exc_info=None if is_bad_input else error,
        )  # fmt: skip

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
        elif code == RESTART:
            message = (
                f"{subject} kept restarting its processes for lack of GPU memory. Lower "
                "'micro_batch_size' in the profile's resources."
            )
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
        step = next(unfinished, job.steps[0])
        return {
            "step": step.name,
            "key": step.key,
            "message": message,
            # The same request was accepted before: the scheduler may only be busy.
            "bad_input": refused and job.name not in self._once_accepted,
            "log": str(log_path),
        }


class Attempts:
    def __init__(self, store: Store, job: Job) -> None:
        self._store, self._job = store, job
        self._seen = self._saved_work()
        self.retries_used = 0
        """Attempts since the last progress that failed or saved nothing."""

    def should_retry(self, retries: int, *, failed: bool) -> bool:
        """Call when an attempt has ended. `failed` is false if it was only stopped."""
        saved = self._saved_work()
        progressed = bool(saved - self._seen)
        self._seen |= saved
        if progressed:
            self.retries_used = 0
        self.retries_used += failed or not progressed
        return self.retries_used <= retries

    def _saved_work(self) -> set[tuple[Path, int]]:
        """Read from the store, since a job that loses its node can't report."""
        saved = set()
        for folder in (self._store.folder(step.output()) for step in self._job.steps):
            if (folder / MANIFEST).exists():
                saved.add((folder, 0))
            for inputs in (folder / SCRATCH).glob("*/"):
                for parent, subfolders, names in os.walk(inputs):
                    subfolders[:] = filter(_is_whole, subfolders)
                    for path in (Path(parent, name) for name in filter(_is_whole, names)):
                        # The same checkpoint, saved again, may differ in size.
                        grows = not path.name.startswith("checkpoint-")
                        with suppress(FileNotFoundError):
                            saved.add((path, path.stat().st_size if grows else 0))
        return saved


def _is_whole(name: str) -> bool:
    return not name.startswith((".", "tmp")) and not name.endswith(".tmp")
