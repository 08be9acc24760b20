"""Stand-in mpiexec: starts the ranks here, with their output in files and not in the job's log."""

# Without pathlib, these often-called programs start sooner.
# ruff: noqa: PTH103, PTH120, PTH123

import os
import signal
import subprocess
import sys

if "PJM_JOBID" not in os.environ:
    sys.exit("mpiexec works only inside a job.")
allocated, folder = os.environ["PJM_MPI_PROC"], f"output.{os.environ['PJM_JOBID']}/0/1"
options = {"-n": allocated, "-stdout-proc": f"{folder}/stdout", "-stderr-proc": f"{folder}/stderr"}
command = sys.argv[1:]
while command[0].startswith("-"):
    if command[0] not in options:
        sys.exit(f"mpiexec: unknown option {command[0]}")
    options[command[0]], command = command[1], command[2:]
if int(options["-n"]) > int(allocated):
    sys.exit(f"mpiexec: {options['-n']} processes exceed the {allocated} of the job.")


def output(option, rank):
    os.makedirs(os.path.dirname(options[option]) or ".", exist_ok=True)
    return open(f"{options[option]}.1.{rank}", "w")


ranks = {}
for rank in range(int(options["-n"])):
    on_node = rank % int(os.environ["PJM_PROC_BY_NODE"])
    env = {**os.environ, "PMIX_RANK": str(rank), "PLE_RANK_ON_NODE": str(on_node)}
    out, err = output("-stdout-proc", rank), output("-stderr-proc", rank)
    process = subprocess.Popen(command, env=env, stdout=out, stderr=err)
    ranks[process.pid] = process
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The scheduler signals each rank itself.

first_failure = 0
while ranks:
    pid, status = os.wait()
    del ranks[pid]
    if status and not first_failure:
        code = os.waitstatus_to_exitcode(status)
        first_failure = code if code > 0 else 128 - code
        for other in ranks:
            os.kill(other, signal.SIGTERM)
sys.exit(first_failure)
