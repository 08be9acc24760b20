"""Stand-in pjdel."""

import sys

import spool

for job_id in sys.argv[1:]:
    job = spool.load(job_id)
    if job and job["st"] not in spool.FINISHED:
        spool.flag(job, "deleted")
        print(f"[INFO] PJM 0100 pjdel Accepted job {job_id}.")
    else:
        print(f"[ERR.] PJM 0112 pjdel Job {job_id} does not exist.", file=sys.stderr)
