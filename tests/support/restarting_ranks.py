"""A job script whose worker is this file: its ranks meet, and ask for two restarts."""

import json
import os
import socket
import sys
import time
from dataclasses import replace
from pathlib import Path

from makelm.launch.ranks.process_group import ProcessGroup, find_rank
from makelm.store.time_limits import RESTART

ATTEMPTS = "0 0 0 1 1 1"
"""The ranks that a job of two has started in the end, sorted."""


def pretraining_script(folder, scheduler, worker, **resources):
    """Writes the script of a job with Bash code as its worker. Returns it, and its launch."""
    from support.launches import freeze
    from support.profiles import program
    from support.studies import Project, tiny_bert

    from makelm.launch.job_script import job_script
    from makelm.launch.profile import read_profile
    from makelm.launch.site import JobEnvironment, Site

    launch, jobs = freeze(Project(folder, pretrain={"bert": tiny_bert()}))
    job = next(job for job in jobs if job.rule == "pretrain_model")
    job = replace(job, resources=job.resources.model_copy(update=resources))
    place = JobEnvironment([], python=program(folder / "python", worker))
    site = Site(read_profile(None, {"executor": scheduler}), place, place)
    text = job_script(site, launch, job, submitted=scheduler != "local")
    return program(folder / "job.sh", text), launch.workdir


def worker():
    return f'exec "{sys.executable}" "{__file__}"'


def attempts(workdir):
    return " ".join(sorted((workdir / "attempts").read_text().split()))


def main():
    group = ProcessGroup(find_rank(2), 2)
    group.rendezvous(Path(), "job", one_node=True)
    with Path("attempts").open("a") as handle:
        handle.write(f"{group.rank}\n")
    group.gather(None)
    if len(Path("attempts").read_text().split()) == 6:
        group.finish(0)
    group.gather(None)
    if group.rank == 0:
        # What a rank 0 leaves that is killed while the ranks meet.
        with socket.create_server(("127.0.0.1", 0)) as closed:
            stale = {"address": "127.0.0.1", "port": closed.getsockname()[1], "token": "0" * 32}
        Path("ranks", f"job-{os.environ.get('PJM_JOBID')}.json").write_text(json.dumps(stale))
    group.gather(None)
    if group.rank == 1:
        group.abort(RESTART)
    time.sleep(600)  # As in a collective.


if __name__ == "__main__":
    main()
