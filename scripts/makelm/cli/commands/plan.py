"""`makelm plan`: checks a study, and says what would run, why, and at what cost."""

import argparse
import json
import shutil
from typing import TYPE_CHECKING

from makelm.cli import options
from makelm.study.steps import STAGES

if TYPE_CHECKING:
    from makelm.cli.main import Commands
    from makelm.store.plan import Plan
    from makelm.workdir.cost.estimate import Cost

_MAX_LISTED = 20


def register(commands: "Commands") -> None:
    parser = commands.add_parser("plan", help="check a study; say what runs, why, and its cost")
    options.add_study(parser)
    options.add_profile(parser)
    options.add_redo(parser)
    parser.add_argument("--json", action="store_true", help="list every step, as JSON")
    parser.set_defaults(handle=plan)


def plan(arguments: argparse.Namespace) -> None:
    from makelm.launch.profile import check_profile, find_profile, read_profile
    from makelm.store.plan import make_plan
    from makelm.store.store import Store
    from makelm.study.builder import build_graph
    from makelm.workdir.cost.estimate import estimate_cost

    profile = read_profile(find_profile(arguments.profile))
    graph = build_graph(arguments.config, arguments.workdir)
    planned = make_plan(graph, Store(arguments.workdir), arguments.redo)
    check_profile(planned, profile)
    cost = estimate_cost(planned, profile)
    print(_as_json(planned, cost) if arguments.json else _as_text(planned, cost))


def _as_json(planned: "Plan", cost: "Cost") -> str:
    from makelm.workdir.cost.summary import Total

    reasons = planned.reasons()
    steps = [
        {
            "stage": step.kind.stage,
            "name": step.name,
            "key": key,
            "state": "todo" if key in planned.todo else "done",
            "reason": reasons[key],
            "estimate": vars(cost.steps[key]) if key in cost.steps else None,
        }
        for key, step in planned.graph.steps.items()
    ]
    total = {**vars(Total.of(cost.steps.values())), "assumptions": cost.assumptions}
    return json.dumps({"steps": steps, "estimate": total}, indent=1)


def _as_text(planned: "Plan", cost: "Cost") -> str:
    from makelm.workdir.cost.summary import Total, describe_cost

    reasons, lines = planned.reasons(), []
    for stage in STAGES:
        own = [step for step in planned.graph.steps.values() if step.kind.stage == stage]
        todo = [step for step in own if step.key in planned.todo]
        total = Total.of(cost.steps[step.key] for step in todo)
        if own:
            price = f"; {total}" if todo and stage != "report" else ""
            lines.append(f"{stage}: {len(todo)} to run, {len(own) - len(todo)} done{price}")
        lines += [f"  {step.name}  [{reasons[step.key]}]" for step in todo[:_MAX_LISTED]]
        if len(todo) > _MAX_LISTED:
            lines.append(f"  and {len(todo) - _MAX_LISTED} more; --json lists them all")
    if other_code := sum("by other code" in reason for reason in reasons.values()):
        lines.append(
            f"{other_code} stored steps came from other code. --redo STAGE runs them again."
        )
    if len(planned.todo) > 1:
        workdir = planned.store.root
        existing = next(folder for folder in (workdir, *workdir.parents) if folder.is_dir())
        lines += describe_cost(cost, shutil.disk_usage(existing).free)
    return "\n".join(lines)
