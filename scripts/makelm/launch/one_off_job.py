"""Submits a one-off job, such as a check or an image's build, and waits for it."""

import logging
import shlex
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType

from makelm.config.resources import Resources
from makelm.errors import UserError
from makelm.launch.messages import log_end
from makelm.launch.profile import Profile
from makelm.launch.schedulers import SCHEDULERS, pjm, slurm
from makelm.launch.schedulers.backlog import submit_when_there_is_room

log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 30


def run_one_off_job(profile: Profile, resources: Resources, lines: list[str], output: Path) -> None:
    """`lines` leave their exit code in `$code`. `output` gets the log, in a folder of its own."""
    name, done = f"makelm-{output.stem}", output.with_name("done")
    body = "\n".join([
        f"exec >>{shlex.quote(str(output))} 2>&1", *lines,
        f'[ "$code" = 0 ] && touch {shlex.quote(str(done))}', "",
    ])  # fmt: skip
    own_log = output.with_name("scheduler.log")
    scheduler = SCHEDULERS[profile.scheduler]
    if profile.scheduler == "pjm":
        job = pjm.JobRequest.of(name, resources, own_log)
        submit = partial(pjm.submit, profile.pjm_for(resources), job, body)
    else:
        (script := output.with_name("job.sh")).write_text(f"#!/bin/bash\n{body}", "utf-8")
        submit = partial(slurm.submit, name, profile.slurm_request(resources), script, own_log)
    job_id = submit_when_there_is_room(submit, scheduler.user_has_jobs)
    log.info("Submitted job %s, and waiting for it. Its log: %s", job_id, output)
    _wait(scheduler, job_id)
    # The file may take a moment to show on a shared file system.
    for _ in range(5):
        if done in output.parent.iterdir():
            return
        time.sleep(1)
    ending = f" {pjm.status(job_id)}" if profile.scheduler == "pjm" else " failed"
    lines = [line for path in (output, own_log) if path.exists() for line in log_end(path)]
    raise UserError("\n    | ".join([f"job {job_id}{ending}. The end of {output}:", *lines]))


def _wait(scheduler: ModuleType, job_id: str) -> None:
    pause = 0.5
    try:
        while True:
            time.sleep(pause := min(_LONGEST_PAUSE_SECONDS, 1.2 * pause))
            with suppress(UserError):  # The job outlasts an outage of the scheduler.
                if not scheduler.live([job_id]):
                    return
    except KeyboardInterrupt:
        scheduler.cancel([job_id])
        raise
