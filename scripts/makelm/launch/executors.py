"""Puts Snakemake's executors under a `Supervisor`, by subclassing them.

A submitted job then runs its script directly. Snakemake would start itself in the job, which needs
its Python on the node, and dies of the signal that tells training to save. This relies on
Snakemake's internals, which is why it and its Slurm plugin are pinned exactly.
"""

import asyncio
import re
import shlex
import time
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

from makelm.errors import UserError
from makelm.launch import slurm
from makelm.launch.supervisor import Supervisor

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
        mixins[profile.snakemake["executor"]] = _Slurm if profile.scheduler == "slurm" else _Remote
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
            again = self.supervisor.go_on(name_of(job), self.workflow.execution_settings.retries)
            # Snakemake's next line compares these two.
            job.rule.restart_times = job.attempt if again else 0

    def cancel(self) -> None:
        self.supervisor.cancel()
        try:
            super().cancel()
        finally:
            if self.submits:
                # Snakemake misses jobs that it was submitting or asking about at that moment.
                self.supervisor.cancel()


class _Remote(_Supervised):
    submits = True
    _last_news = 0.0

    def format_job_exec(self, job: Any) -> str:
        command = shlex.join(["bash", str(self.supervisor.launch.script_path(name_of(job)))])
        suffix = self.get_job_exec_suffix(job)
        return f"{command} && {suffix}" if suffix else f"exec {command}"

    def report_job_submission(self, job_info: Any, register_job: bool = True) -> None:
        self._last_news = time.monotonic()
        self.supervisor.accepted(name_of(job_info.job), str(job_info.external_jobid))
        super().report_job_submission(job_info, register_job)

    def print_job_error(self, job_info: Any, msg: str | None = None, **_: Any) -> None:
        """The supervisor speaks instead, since a job that goes on in the next is no error."""
        self.supervisor.note(name_of(job_info.job), (msg or "").strip())

    async def sleep(self) -> None:
        """Ask often while jobs are young, and wake up when the run ends."""
        started = time.monotonic()
        longest = self.workflow.remote_execution_settings.seconds_between_status_checks
        while self.wait:
            pause = max(_SHORTEST_PAUSE_SECONDS, (started - self._last_news) / 8)
            if time.monotonic() - started >= min(longest, pause):
                return
            await asyncio.sleep(0.2)


class _Slurm(_Remote):
    def __post_init__(self) -> None:
        self._reported: set[str] = set()
        self._unlisted: set[str] = set()
        # Otherwise the plugin puts the command between double quotes, for a shell to expand.
        self.workflow.executor_settings.pass_command_as_script = True
        super().__post_init__()

    def get_account_arg(self, job: Any) -> Iterator[str]:
        """Without an account, Slurm's default is better than the plugin's guess."""
        yield from super().get_account_arg(job) if job.resources.get("slurm_account") else [""]

    def report_job_success(self, job_info: Any) -> None:
        self._reported.add(job_info.external_jobid)
        super().report_job_success(job_info)

    def report_job_error(self, job_info: Any, msg: str | None = None, **details: Any) -> None:
        self._reported.add(job_info.external_jobid)
        if job_info.external_jobid is None:
            msg = (msg or "").partition("sbatch call:")[0]
        else:
            state = re.search(r"status is: '(\w+)", msg or "")
            msg = _SLURM_ENDINGS.get(state[1] if state else "", "")
        super().report_job_error(job_info, msg, **details)

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        """The plugin waits for ever for a job that was preempted or that Slurm has forgotten, and
        drops all jobs when one query fails. So a job that squeue twice omits has ended."""
        async for _ in super().check_active_jobs(active_jobs):
            pass
        open_jobs = [job for job in active_jobs if job.external_jobid not in self._reported]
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
