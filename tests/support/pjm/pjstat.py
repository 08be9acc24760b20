"""Stand-in pjstat: unfinished jobs, or with -H only finished ones."""

# Without pathlib, these often-called programs start sooner.
# ruff: noqa: PTH208

import os
import sys

import spool

COLUMNS = {"jid": "JOB_ID", "jnam": "JOB_NAME", "st": "ST", "ec": "EC", "pc": "PC", "sn": "SN"}

words = sys.argv[1:]
if spool.site()["pjstat_down"]:
    sys.exit("[ERR.] pjstat: Unable to connect to the job manager.")
chosen = words[words.index("--choose") + 1].split(",") if "--choose" in words else list(COLUMNS)
rows = []
for job_id in list(filter(str.isdecimal, words)) or sorted(os.listdir(f"{spool.FOLDER}/jobs")):
    job = spool.load(job_id)
    if not job or (job["st"] in spool.FINISHED) != ("-H" in words):
        continue
    polls = job["fault"].get("polls", 1) if job["fault"].get("kind") == "hide" else 0
    if "-H" in words and any(spool.claim(f"jobs/{job_id}/hidden-{n}") for n in range(polls)):
        continue
    rows.append(job | {"jnam": job["name"][:10]})
if not rows and any(map(str.isdecimal, words)) and spool.site()["unknown_id_fails"]:
    sys.exit("[ERR.] pjstat: no such job.")
for row in [COLUMNS, *rows] if rows else []:
    print(" ".join(f"{row[item]:<{10 if item[0] == 'j' else 3}}" for item in chosen))
