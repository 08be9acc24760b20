"""Puts Snakemake's executors under a `Supervisor`, by subclassing them.

A submitted job then runs its script directly. Snakemake would start itself in the job, which needs
its Python on the node, and dies of the signal that tells training to save. This relies on
Snakemake's internals, which is why it and its Slurm plugin are pinned exactly.
"""

import asyncio
import re
import shlex
import threading
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

from makelm.errors import UserError
from makelm.launch.schedulers import SCHEDULERS, slurm
from makelm.launch.schedulers.backlog import Backlog
from makelm.launch.snakemake.supervisor import Supervisor

if TYPE_CHECKING:
    Executor = Any
else:
    Executor = object

_SHORTEST_PAUSE_SECONDS = 3
_SLURM_ENDINGS = {
    "TIMEOUT": "reached its time limit",
    "CANCELLED": "was cancelled",
    "NODE_FAIL": "lost a node",
    "OUT_OF_MEMORY": "ran out of memory",
}


def supervise(supervisor: Supervisor) -> None:
    """Call before Snakemake makes its executors."""
    profile = supervisor.site.profile
    mixins = {"local": _Supervised}
    if profile.scheduler != "local":
        known = {"slurm": _Slurm, "pjm": _Queued}
        mixins[profile.snakemake["executor"]] = known.get(profile.scheduler, _Remote)
    for name, mixin in mixins.items():
        plugin: Any = ExecutorPluginRegistry().get_plugin(name)
        plugin.executor = type("Executor", (mixin, plugin.executor), {"supervisor": supervisor})


def name_of(job: Any) -> str:
    """Empty for the rule `all`."""
    return str(job.wildcards_dict.get("job", ""))


class _Supervised(Executor):  # type: ignore[misc]
    supervisor: Supervisor
    submits = False

    def run_jobs(self, jobs: list[Any]) -> None:
        empty = [job for job in filter(name_of, jobs) if not self.supervisor.has_work(name_of(job))]
        for job in empty:
            self.workflow.scheduler.submit_callback(job)
            self.workflow.scheduler.finish_callback(job)
        jobs = [job for job in jobs if job not in empty]
        for job in filter(name_of, jobs):
            self.supervisor.start(
                name_of(job), cpus=job.threads, memory_mb=job.resources.mem_mb,
                minutes=job.resources.runtime, submit=self.submits,
            )  # fmt: skip
        super().run_jobs(jobs)

    def handle_job_success(self, job: Any) -> None:
        super().handle_job_success(job)
        if name_of(job):
            self.supervisor.succeeded(name_of(job))

    def handle_job_error(self, job: Any) -> None:
        super().handle_job_error(job)
        if name_of(job):
            again = self.supervisor.should_retry(
                name_of(job), self.workflow.execution_settings.retries
            )
            # Snakemake's next line compares these two.
            job.rule.restart_times = job.attempt if again else 0

    def cancel(self) -> None:
        if self.supervisor.termination.exit_code is not None:
            self.shutdown()
            return
        self.supervisor.cancel()
        try:
            super().cancel()
        finally:
            if self.submits:
                # Snakemake misses jobs that it was submitting or asking about at that moment.
                self.supervisor.cancel()


class _Remote(_Supervised):
    submits = True
    _last_submission = 0.0

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._is_needed = threading.Event()
        super().__init__(*arguments, **options)

    def _wait_thread(self) -> None:
        """Snakemake starts this thread before the executor and its scheduler are whole."""
        self._is_needed.wait()
        try:
            asyncio.run(self._wait_for_jobs())
        except BaseException as error:
            self._give_up("polling the scheduler", error)

    def _give_up(self, activity: str, error: BaseException) -> None:
        if self.wait:
            self.supervisor.lost_track(activity, error)
            self.workflow.scheduler.executor_error_callback(WorkflowError(f"{activity} failed."))

    def run_jobs(self, jobs: list[Any]) -> None:
        self._is_needed.set()
        super().run_jobs(jobs)

    def shutdown(self) -> None:
        self.wait = False
        self._is_needed.set()
        # A launcher that must end doesn't wait for a scheduler's answer.
        if self.supervisor.termination.exit_code is None:
            super().shutdown()

    def format_job_exec(self, job: Any) -> str:
        command = shlex.join(["bash", str(self.supervisor.launch.script_path(name_of(job)))])
        suffix = self.get_job_exec_suffix(job)
        return f"{command} && {suffix}" if suffix else f"exec {command}"

    def report_job_submission(self, job_info: Any, register_job: bool = True) -> None:
        self._last_submission = time.monotonic()
        self.supervisor.accepted(name_of(job_info.job), str(job_info.external_jobid))
        super().report_job_submission(job_info, register_job)

    def print_job_error(self, job_info: Any, msg: str | None = None, **_: Any) -> None:
        """The supervisor reports instead, since a job that is resubmitted has not failed."""
        self.supervisor.note(name_of(job_info.job), (msg or "").strip())

    async def sleep(self) -> None:
        """Ask often while jobs are young, and wake up when the run ends."""
        started = time.monotonic()
        longest = self.workflow.remote_execution_settings.seconds_between_status_checks
        while self.wait:
            pause = max(_SHORTEST_PAUSE_SECONDS, (started - self._last_submission) / 8)
            if time.monotonic() - started >= min(longest, pause):
                return
            await asyncio.sleep(0.2)


class _Queued(_Remote):
    """An executor for Slurm or PJM, whose queue may be full.

    The executor's `submit` returns a job's `SubmittedJobInfo`, or raises its refusal.
    """

    def __post_init__(self) -> None:
        scheduler = SCHEDULERS[self.supervisor.site.profile.scheduler]
        self._backlog = Backlog(scheduler.user_has_jobs)
        super().__post_init__()

    def run_job(self, job: Any) -> None:
        try:
            with self._backlog.lock:
                if self.wait and not self.supervisor.interrupted:
                    self._try_to_submit(job)
        except Exception as error:  # In a pool's thread nobody would hear of it.
            self._give_up("submitting a job", error)

    def _try_to_submit(self, job: Any) -> None:
        try:
            job_info = self.submit(job)
        except UserError as error:
            self._backlog.refused(job, self.supervisor.job(name_of(job)).resources, str(error))
        except WorkflowError as error:
            self._fail(job, str(error))
        else:
            self._backlog.queued.add(job_info.external_jobid)
            self.report_job_submission(job_info)

    def _fail(self, job: Any, message: str) -> None:
        self.report_job_error(SubmittedJobInfo(job), message)

    def report_job_success(self, job_info: Any) -> None:
        self._backlog.ended(job_info.external_jobid)
        super().report_job_success(job_info)

    def report_job_error(self, job_info: Any, msg: str | None = None, **details: Any) -> None:
        if job_info.external_jobid:
            self._backlog.ended(job_info.external_jobid)
        super().report_job_error(job_info, msg, **details)

    async def sleep(self) -> None:
        self._backlog.review(self.run_job, self._fail)
        await super().sleep()


class _Slurm(_Queued):
    def __post_init__(self) -> None:
        self._unlisted: set[str] = set()
        super().__post_init__()

    def submit(self, job: Any) -> SubmittedJobInfo:
        from makelm.launch.snakemake import sbatch

        job_id, log = sbatch.submit(self, job)
        return SubmittedJobInfo(job, external_jobid=job_id, aux={"slurm_logfile": log})

    def report_job_error(self, job_info: Any, msg: str | None = None, **details: Any) -> None:
        if job_info.external_jobid:
            state = re.search(r"status is: '(\w+)", msg or "")
            msg = _SLURM_ENDINGS.get(state[1] if state else "", "")
        super().report_job_error(job_info, msg, **details)

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        """The plugin waits for ever for a job that was preempted or that Slurm has forgotten, and
        drops all jobs when one query fails. So a job that squeue twice omits has ended."""
        async for _ in super().check_active_jobs(active_jobs):
            pass
        open_jobs = [job for job in active_jobs if job.external_jobid in self._backlog.queued]
        ids, unlisted = {job.external_jobid for job in open_jobs}, set()
        if ids and not self.supervisor.site.profile.names_clusters:
            try:
                unlisted = ids - slurm.live(ids)
            except UserError as error:
                self.logger.debug(str(error))
        ended, self._unlisted = unlisted & self._unlisted, unlisted
        for job in open_jobs:
            if job.external_jobid not in ended:
                yield job
            elif self.supervisor.has_receipt(name_of(job.job)):
                self.report_job_success(job)
            else:
                self.report_job_error(job)
