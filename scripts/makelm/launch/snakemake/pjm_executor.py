"""Snakemake's executor `pjm`: submit, status and cancel. It serves makelm's workflow only."""

import logging
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings

if TYPE_CHECKING:
    from makelm.launch.snakemake.supervisor import Supervisor

log = logging.getLogger(__name__)

common_settings = CommonSettings(
    non_local_exec=True, implies_no_shared_fs=False, job_deploy_sources=False
)

# A job that has just ended may be in neither of pjstat's lists for a moment.
_UNLISTED_SECONDS = 180


class Executor(RemoteExecutor):  # type: ignore[misc]
    # Every start of Snakemake imports this module, so the methods import what they need.
    supervisor: "Supervisor"

    def __post_init__(self) -> None:
        self._last_states: dict[str, tuple[Any, float]] = {}

    def run_job(self, job: Any) -> None:
        self.report_job_submission(self.submit(job))

    def submit(self, job: Any) -> SubmittedJobInfo:
        from makelm.launch.schedulers import pjm

        launch, own = self.supervisor.launch, self.supervisor.job(job.wildcards_dict["job"])
        name = f"{own.rule}-{own.name}"
        log_path = launch.folder / "logs" / f"{name}.pjm-%j.log"
        request = pjm.JobRequest.of(name, own.resources, log_path)
        site = self.supervisor.site.profile.pjm_for(own.resources)
        job_id = pjm.submit(site, request, launch.script_path(own.name).read_text("utf-8"))
        return SubmittedJobInfo(job, external_jobid=job_id)

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        from makelm.launch.schedulers.pjm import State, status

        for job in active_jobs:
            async with self.status_rate_limiter:
                found = status(job_id := job.external_jobid)
            state = found.state
            if self._last_states.get(job_id, (None,))[0] is not state:
                self._last_states[job_id] = (state, time.monotonic())
                if state in (State.HELD, State.UNKNOWN):
                    log.warning("Job %s %s.", job_id, found)
            is_lost = time.monotonic() - self._last_states[job_id][1] > _UNLISTED_SECONDS
            # While pjstat is down the job may well be alive, and a retry would run beside it.
            if state.live or state is State.UNKNOWN or (state is State.UNLISTED and not is_lost):
                yield job
            elif state is State.SUCCEEDED:
                self.report_job_success(job)
            else:
                self.report_job_error(job, msg=str(found))

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        self.supervisor.cancel()
