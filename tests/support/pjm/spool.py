"""What the stand-ins share: the site's settings and the jobs' records."""

# Without pathlib, these often-called programs start sooner.
# ruff: noqa: PTH102, PTH105, PTH110, PTH123

import json
import os

FOLDER = os.environ["STAND_IN_PJM"]
FINISHED = ("EXT", "CCL", "RJT")
DEFAULTS = {
    "max_nodes": 384,
    "max_elapse": 72 * 3600,
    "max_accepted": None,  # unfinished jobs; the real words for this refusal are unknown
    "groups": None,  # the project groups that may submit; None: any, or none at all
    "grace_seconds": 10,  # between the warning signal and SIGKILL
    "pjstat_down": False,
    "unknown_id_fails": False,  # what the real pjstat does with an unlisted id is unknown
    "job_env": {},  # added to the clean environment of every job
    "break_python": False,  # as across architectures: the host's Python can't start in a job
}


def site():
    with open(f"{FOLDER}/site.json") as handle:
        return DEFAULTS | json.load(handle)


def path(job_id, name=""):
    return f"{FOLDER}/jobs/{job_id}/{name}"


def load(job_id):
    try:
        with open(path(job_id, "job.json")) as handle:
            return json.load(handle)
    except FileNotFoundError:
        return None


def save(job, **changes):
    job.update(changes)
    with open(path(job["jid"], "job.new"), "w") as handle:
        json.dump(job, handle)
    os.replace(path(job["jid"], "job.new"), path(job["jid"], "job.json"))


def claim(name):
    """Whether this is the first call with that name."""
    try:
        os.mkdir(f"{FOLDER}/{name}")
    except FileExistsError:
        return False
    return True


def flagged(job, name):
    return os.path.exists(path(job["jid"], name))


def flag(job, name):
    open(path(job["jid"], name), "w").close()
