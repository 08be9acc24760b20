"""A step without a model, which is quick to start: one rank runs a line while the rest wait."""

import os
import signal  # noqa: F401
import time

from makelm.planning.steps import StepType, make_step

_KIND = StepType(
    "wait", "pretrain", 1, "support.waiting_step:run", "pretrain_model", distributed=True
)


def waiting_step(rank, line):
    return make_step(_KIND, "waiting", {"rank": rank, "line": line})


def run(context):
    from torch import distributed

    (context.workdir / f"rank-{distributed.get_rank()}.pid").write_text(str(os.getpid()))
    distributed.barrier()
    if distributed.get_rank() == context.settings["rank"]:
        exec(context.settings["line"])
    else:
        # As under NCCL, nothing tells it that its peer is gone.
        time.sleep(3600)
    return {}
