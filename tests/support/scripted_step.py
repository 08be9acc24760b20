"""A step that notes each of its starts, then runs its process's code. It is quick to start."""

import os
import platform
import time
from pathlib import Path

from makelm.planning.steps import StepType, make_step

_FUNCTION = "support.scripted_step:run"
STEP = make_step(
    StepType("scripted", "preprocess", 1, _FUNCTION, "merge_shards", part_function=_FUNCTION),
    "a",
    {},
)


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.02)


def run(context):
    node = platform.node()
    with (context.workdir / "starts").open("a") as starts:
        starts.write(node)
    (context.folder / "output").write_text(node)
    print("started")
    exec(os.environ.get("STEP_CODE", ""), {"context": context, "wait_for": wait_for})
    return {"node": node}
