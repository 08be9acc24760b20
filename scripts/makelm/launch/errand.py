"""Submits one script outside any study, and waits for it: a check, or the build of an image."""

import logging
import shlex
import time
from contextlib import suppress
from pathlib import Path

from makelm.errors import UserError
from makelm.launch import slurm
from makelm.launch.messages import log_end
from makelm.launch.pjm import scheduler as pjm
from makelm.launch.pjm.script import Job
from makelm.launch.profile import Profile
from makelm.study.resources import Resources

log = logging.getLogger(__name__)

_LONGEST_PAUSE_SECONDS = 30


def run_errand(profile: Profile, resources: Resources, lines: list[str], output: Path) -> None:
    """`lines` leave their exit code in `$code`. `output` gets the log, in a folder of its own."""
    name, done = f"makelm-{output.stem}", output.with_name("done")
    body = "\n".join([
        f"exec >>{shlex.quote(str(output))} 2>&1", *lines,
        f'[ "$code" = 0 ] && touch {shlex.quote(str(done))}', "",
    ])  # fmt: skip
    own_log = output.with_name("scheduler.log")
    if profile.scheduler == "pjm":
        job = Job(name, resources.time_seconds, own_log, resources.nodes, resources.local_ranks)
        job_id = pjm.submit(profile.pjm_for(resources), job, body)
    else:
        (script := output.with_name("job.sh")).write_text(f"#!/bin/bash\n{body}", "utf-8")
        job_id = slurm.submit(name, resources, profile.settings.gpu_type, script, own_log)
    log.info("Submitted job %s, and waiting for it. Its log: %s", job_id, output)
    _wait(profile, job_id)
    # The file may take a moment to show on a shared file system.
    for _ in range(5):
        if done in output.parent.iterdir():
            return
        time.sleep(1)
    ending = f" {pjm.status(job_id)}" if profile.scheduler == "pjm" else " failed"
    lines = [line for path in (output, own_log) if path.exists() for line in log_end(path)]
    raise UserError("\n    | ".join([f"job {job_id}{ending}. The end of {output}:", *lines]))


def _wait(profile: Profile, job_id: str) -> None:
    scheduler = pjm if profile.scheduler == "pjm" else slurm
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
