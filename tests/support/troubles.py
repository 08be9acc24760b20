"""A tiny training step in which something chosen happens midway."""

from support.engine_studies import TRAINING
from support.gpt import tiny_gpt
from support.ranks import cases_of
from support.studies import Project

STEPS = 8
# The constant schedule. Just before the sixth update it runs the line in TROUBLE.
_SCHEDULE = f"""
import os, signal, time, torch

def rate(progress):
    if round(progress * {STEPS}) == 5:
        exec(os.environ.get("TROUBLE", ""))
    return 1.0
"""


def troubled_project(folder, **changes):
    schedule = {"kind": "schedule.py:rate", "warmup_fraction": 0}
    settings = TRAINING | {"steps": STEPS, "checkpoint_interval": 2, "schedule": schedule}
    project = Project(folder, pretrain={"gpt": tiny_gpt({"dropout": 0}, **settings | changes)})
    (folder / "schedule.py").write_text(_SCHEDULE)
    return project


def unbroken_case(folder, **changes):
    return cases_of(troubled_project(folder, **changes))["gpt"]


def checkpoints(case):
    return sorted(case.folder.glob("scratch/*/checkpoint-*.pt"))
