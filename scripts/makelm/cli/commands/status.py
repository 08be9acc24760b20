"""`makelm status`: what is done, running, queued and failed."""

import argparse
import json
import sys
import time
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING

from makelm.arguments import Commands
from makelm.cli import options
from makelm.planning.steps import STAGES

if TYPE_CHECKING:
    from makelm.workdir.progress import Follower, Progress
    from makelm.workdir.status import Status, StepStatus

_MAX_LISTED = 20
# For `makelm run & makelm status --watch`.
_START_SECONDS = 10


def register(commands: Commands) -> None:
    parser = commands.add_parser("status", help="say what is done, running, queued and failed")
    options.add_last_study(parser)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="list every step, as JSON")
    form.add_argument("--watch", action="store_true", help="show progress until the run ends")
    parser.set_defaults(handle=status)


def status(arguments: argparse.Namespace) -> None:
    from makelm.store.store import Store
    from makelm.workdir.progress import Follower

    follower = Follower(Store(arguments.workdir), arguments.config)
    progress = _watch(follower) if arguments.watch else follower.look()
    found = progress.status
    print(json.dumps(asdict(found), indent=1) if arguments.json else _as_text(found))
    if progress.time_left and not arguments.json:
        print(progress)


def _watch(follower: "Follower") -> "Progress":
    """A pipe or a file gets a line whenever the counts change."""
    from makelm.cli.live import is_terminal
    from makelm.cli.panel import Panel

    follower.await_run(_START_SECONDS)
    said = None
    with Panel(sys.stdout) as panel:
        while (progress := follower.look()).is_going:
            if is_terminal(sys.stdout):
                panel.show(progress)
            elif progress.counts() != said:
                said = progress.counts()
                print(progress, flush=True)
            time.sleep(follower.pause_seconds)
    return progress


def _as_text(found: "Status") -> str:
    from makelm.workdir.status import STATES

    launch = f"a run is going ({found.launcher})" if found.launcher else "no run is going"
    lines = [f"{found.study}: {launch}"]
    if jobs := found.cluster_jobs:
        more = f" and {len(jobs) - _MAX_LISTED} more" * (len(jobs) > _MAX_LISTED)
        ids = " ".join(job.id for job in jobs[:_MAX_LISTED]) + more
        whose = "submitted" if found.launcher else "left by an earlier run, and maybe still going"
        lines.append(f"{jobs[0].scheduler} jobs {whose}: {ids}")
    for stage in STAGES:
        steps = [step for step in found.steps if step.stage == stage]
        counts = Counter(step.state for step in steps)
        if steps:
            listed = (f"{counts[state]} {state}" for state in STATES if counts[state])
            lines.append(f"{stage}: {', '.join(listed)}")
        notable = [s for s in steps if s.detail or s.state in ("running", "stopped")]
        notable.sort(key=lambda step: step.state == "done")
        lines += [_describe(step) for step in notable[:_MAX_LISTED]]
        if len(notable) > _MAX_LISTED:
            lines.append(f"  and {len(notable) - _MAX_LISTED} more; --json lists them all")
    return "\n".join(lines)


def _describe(step: "StepStatus") -> str:
    detail = step.describe_progress() if step.progress else step.detail
    log = f"\n    log: {step.log}" if step.log and step.state != "running" else ""
    return f"  {step.state}: {step.name}{f': {detail}' if detail else ''}{log}"
