"""Takes one stand-in job from the queue to its end."""

# Without pathlib, these often-called programs start sooner.
# ruff: noqa: PTH109, PTH123, PTH207, PTH208

import contextlib
import glob
import os
import signal
import subprocess
import time

import spool

# The scheduler's end code (PC) and the first signal for each way of being stopped.
STOPS = {
    "deleted": (1, signal.SIGTERM),
    "time_out": (11, signal.SIGXCPU),
    "preempt": (18, signal.SIGTERM),
    "node_failure": (20, signal.SIGKILL),
}
POLL_SECONDS = 0.05


def run(job, site):
    fault = job["fault"].get("kind")
    if fault == "reject":
        return spool.save(job, st="RJT", ec=0, pc=2, sn=0)
    if fault in ("hold", "error"):
        spool.save(job, st="HLD" if fault == "hold" else "ERR")
        while not (spool.flagged(job, "deleted") or spool.flagged(job, "released")):
            time.sleep(POLL_SECONDS)
    if spool.flagged(job, "deleted"):
        return spool.save(job, st="CCL", ec=0, pc=1, sn=0)
    try:
        process = start(job, site)
    except OSError:
        return spool.save(job, st="EXT", ec=0, pc=16, sn=0)
    spool.save(job, st="RUN")
    deadline, stop = time.monotonic() + job["elapse"], None
    while process.poll() is None and not (stop := reason_to_stop(job, deadline)):
        time.sleep(POLL_SECONDS)
    if stop:
        end_code, number = STOPS[stop]
        signal_job(process, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(site["grace_seconds"])
        result = {"ec": 0, "pc": end_code, "sn": int(number)}
    else:
        result = {"ec": max(process.returncode, 0), "pc": 0, "sn": max(-process.returncode, 0)}
    signal_job(process, signal.SIGKILL)
    process.wait()
    return spool.save(job, st="EXT", **result)


def reason_to_stop(job, deadline):
    fault = job["fault"]
    if spool.flagged(job, "deleted"):
        return "deleted"
    if fault.get("kind") in STOPS and glob.glob(fault.get("when", "/"), recursive=True):
        return fault["kind"]
    return "time_out" if time.monotonic() >= deadline else None


def signal_job(process, number):
    """Signal every process in the session that the job's script leads."""
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(ProcessLookupError):
            if os.getsid(pid) == process.pid:
                os.kill(pid, number)


def start(job, site):
    options = job["options"]
    clean = {"PATH": f"{spool.FOLDER}/bin:/usr/bin:/bin", "HOME": os.environ.get("HOME", "/")}
    env = {
        **(os.environ if "-X" in options else clean),
        **({"PYTHONHOME": "/another/architecture"} if site["break_python"] else {}),
        **site["job_env"],
        **options["-x"],
        "PJM_JOBID": job["jid"],
        "PJM_SUBJOBID": job["jid"],
        "PJM_JOBNAME": job["name"],
        "PJM_NODE": str(job["nodes"]),
        "PJM_MPI_PROC": str(job["ranks"]),
        "PJM_PROC_BY_NODE": str(job["ranks_per_node"]),
        "PJM_ELAPSE_LIMIT": str(job["elapse"]),
        "PJM_O_WORKDIR": os.getcwd(),
        "PJM_RSCGRP": options["-L"].get("rscgrp", "small"),
    }

    def create(option, suffix):
        path = options.get(option, f"{job['name']}.%j.{suffix}")
        return open(path.replace("%j", job["jid"]), "w")

    if "-S" in options or "-s" in options:
        with create("--spath", "stats") as statistics:
            statistics.write(f" JOB ID : {job['jid']}\n")
    output = create("-o", "out")
    errors = output if "-j" in options else create("-e", "err")
    script = spool.path(job["jid"], "script")
    return subprocess.Popen([script], env=env, stdout=output, stderr=errors, start_new_session=True)
