"""Stand-in pjsub: checks the options, prints the job id, and leaves a process to run the job."""

# Without pathlib, these often-called programs start sooner.
# ruff: noqa: PTH101, PTH119, PTH123, PTH208

import itertools
import math
import os
import re
import shlex
import sys

import node
import spool

VALUED = ("-L", "--mpi", "-x", "-g", "-N", "-o", "-e", "--spath")
SWITCHES = ("-j", "-s", "-S", "-X", "--restart", "--norestart")


def refuse(code, message):
    # The exit status of the real one is unknown, so this gives the most misleading one.
    print(f"[ERR.] PJM {code} pjsub {message}", file=sys.stderr)
    sys.exit(0)


def read_options(words, options, switches=SWITCHES):
    words = iter(words)
    for word in words:
        if word in ("-L", "--mpi", "-x"):
            options[word].update(item.split("=", 1) for item in next(words).split(","))
        elif word in VALUED:
            options[word] = next(words)
        elif word in switches:
            options[word] = True
        else:
            refuse("0001", f"Unknown option {word}.")


def read_job(script, words):
    options = {"-L": {}, "--mpi": {}, "-x": {}}
    for line in script.splitlines():
        if line.startswith("#PJM "):
            read_options(shlex.split(line[5:]), options)
        elif line.strip() and not line.startswith("#"):
            break
    read_options(words, options, (*SWITCHES, "--no-check-directory"))
    elapse = options["-L"].get("elapse", "60").split(":")
    nodes = math.prod(map(int, options["-L"].get("node", "1").split(":")[0].split("x")))
    ranks = int(options["--mpi"].get("proc", nodes))
    return {
        "options": options,
        "name": options.get("-N", os.path.basename(sys.argv[-1])),
        "elapse": sum(int(part) * 60**place for place, part in enumerate(reversed(elapse))),
        "nodes": nodes,
        "ranks": ranks,
        "ranks_per_node": int(options["--mpi"].get("max-proc-per-node", -(-ranks // nodes))),
    }


def check(job, site):
    for name, value in (("node", job["nodes"]), ("elapse", job["elapse"])):
        limit = site["max_nodes" if name == "node" else "max_elapse"]
        if value > limit:
            refuse("0057", f"{name}={value} is greater than the upper limit ({limit}).")
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9._-]{0,62}", job["name"]):
        refuse("0002", "Invalid job name.")
    known = filter(None, map(spool.load, os.listdir(f"{spool.FOLDER}/jobs")))
    unfinished = sum(other["st"] not in spool.FINISHED for other in known)
    if site["max_accepted"] is not None and unfinished >= site["max_accepted"]:
        refuse("0099", "No more jobs.")
    group = job["options"].get("-g")
    if (site["groups"] and group not in site["groups"]) or job["fault"].get("kind") == "refuse":
        refuse("0071", "Group not authorized to submit a job: group(59999)")


def main():
    with open(sys.argv[-1]) as handle:
        script = handle.read()
    site, job = spool.site(), read_job(script, sys.argv[1:-1])
    faults = (
        fault
        for index, fault in enumerate(site["faults"])
        if fault["name"] in job["name"] and spool.claim(f"fault-{index}")
    )
    job["fault"] = next(faults, {})
    check(job, site)
    job_id = next(str(n) for n in itertools.count(49047001) if spool.claim(f"jobs/{n}"))
    with open(spool.path(job_id, "script"), "w") as handle:
        handle.write(script)
    os.chmod(spool.path(job_id, "script"), 0o755)
    spool.save(job, jid=job_id, st="QUE", ec="-", pc="-", sn="-")
    print(f"[INFO] PJM 0000 pjsub Job {job_id} submitted.", flush=True)
    if os.fork() == 0:
        os.setsid()
        for descriptor in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        node.run(job, site)


main()
