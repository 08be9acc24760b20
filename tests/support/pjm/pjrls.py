"""Stand-in pjrls: releases held jobs."""

import sys

import spool

for job_id in sys.argv[1:]:
    spool.flag(spool.load(job_id), "released")
