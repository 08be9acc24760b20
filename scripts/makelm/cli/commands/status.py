"""`makelm status`: what is done, running, queued and failed."""

import argparse
import json
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING

from makelm.cli import options
from makelm.study.steps import STAGES
from makelm.units import format_duration

if TYPE_CHECKING:
    from makelm.cli.main import Commands
    from makelm.workdir.status import Status, StepStatus

_MAX_LISTED = 20


def register(commands: "Commands") -> None:
    parser = commands.add_parser("status", help="say what is done, running, queued and failed")
    options.add_last_study(parser)
    parser.add_argument("--json", action="store_true", help="list every step, as JSON")
    parser.set_defaults(handle=status)


def status(arguments: argparse.Namespace) -> None:
    from makelm.store.store import Store
    from makelm.workdir.status import read_status

    found = read_status(Store(arguments.workdir), arguments.config)
    print(json.dumps(asdict(found), indent=1) if arguments.json else _as_text(found))


def _as_text(found: "Status") -> str:
    from makelm.workdir.status import STATES

    launch = f"a run is going ({found.launcher})" if found.launcher else "no run is going"
    lines = [f"{found.study}: {launch}"]
    if jobs := found.cluster_jobs:
        ids = " ".join(job.id for job in jobs[:_MAX_LISTED]) + " ..." * (len(jobs) > _MAX_LISTED)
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
    detail, progress = step.detail, step.progress
    if progress:
        total = f"/{progress['total_steps']}" if progress["total_steps"] else ""
        detail = f"step {progress['step']}{total}, loss {progress['loss']:.3f}"
        detail += f", {format_duration(progress['seconds_left'])} left"
    log = f"\n    log: {step.log}" if step.log and step.state != "running" else ""
    return f"  {step.state}: {step.name}{f': {detail}' if detail else ''}{log}"
