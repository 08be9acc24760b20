"""`makelm plan`: checks a study, and says what would run and why."""

import argparse
import json
from typing import TYPE_CHECKING

from makelm.cli import options
from makelm.study.steps import STAGES

if TYPE_CHECKING:
    from makelm.cli.main import Commands

_MAX_LISTED = 20


def register(commands: "Commands") -> None:
    parser = commands.add_parser("plan", help="check a study, and say what would run and why")
    options.add_study(parser)
    options.add_profile(parser)
    options.add_redo(parser)
    parser.add_argument("--json", action="store_true", help="list every step, as JSON")
    parser.set_defaults(handle=plan)


def plan(arguments: argparse.Namespace) -> None:
    from makelm.launch.profile import find_profile, read_profile
    from makelm.store.plan import make_plan
    from makelm.store.store import Store
    from makelm.study.builder import build_graph

    read_profile(find_profile(arguments.profile))
    graph = build_graph(arguments.config, arguments.workdir)
    planned = make_plan(graph, Store(arguments.workdir), arguments.redo)
    reasons = planned.reasons()
    steps = [
        {
            "stage": step.kind.stage,
            "name": step.name,
            "key": key,
            "state": "todo" if key in planned.todo else "done",
            "reason": reasons[key],
        }
        for key, step in graph.steps.items()
    ]
    print(json.dumps({"steps": steps}, indent=1) if arguments.json else _as_text(steps))


def _as_text(steps: list[dict[str, str]]) -> str:
    lines = []
    for stage in STAGES:
        own = [step for step in steps if step["stage"] == stage]
        todo = [step for step in own if step["state"] == "todo"]
        if own:
            lines.append(f"{stage}: {len(todo)} to run, {len(own) - len(todo)} done")
        lines += [f"  {step['name']}  [{step['reason']}]" for step in todo[:_MAX_LISTED]]
        if len(todo) > _MAX_LISTED:
            lines.append(f"  and {len(todo) - _MAX_LISTED} more; --json lists them all")
    if other_code := sum("by other code" in step["reason"] for step in steps):
        lines.append(
            f"{other_code} stored steps came from other code. --redo STAGE runs them again."
        )
    return "\n".join(lines)
