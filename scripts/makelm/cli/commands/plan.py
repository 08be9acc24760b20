"""`makelm plan`: checks a study, and says what would run, why, and at what cost."""

import argparse
import json
import logging
import shutil
from collections import Counter
from typing import TYPE_CHECKING

from makelm.arguments import Commands
from makelm.cli import options
from makelm.planning.steps import STAGES

if TYPE_CHECKING:
    from makelm.store.plan import Plan
    from makelm.workdir.estimate import Cost

log = logging.getLogger(__name__)

_MAX_LISTED = 20


def register(commands: Commands) -> None:
    parser = commands.add_parser("plan", help="check a study; say what runs, why, and its cost")
    options.add_study(parser)
    options.add_profile(parser)
    options.add_redo(parser)
    options.add_only(parser)
    parser.add_argument("--json", action="store_true", help="list every step, as JSON")
    parser.set_defaults(handle=plan)


def plan(arguments: argparse.Namespace) -> None:
    from makelm.launch.config_checks import check_model_configs
    from makelm.launch.memory_limits import memory_problems
    from makelm.launch.profile import check_profile, find_profile, read_profile
    from makelm.planning.graph import build_graph
    from makelm.store.plan import make_plan
    from makelm.store.prospects import perhaps_not_needed
    from makelm.store.store import Store
    from makelm.workdir.estimate import estimate_cost

    profile = read_profile(find_profile(arguments.profile))
    graph = build_graph(arguments.config, arguments.workdir)
    planned = make_plan(graph, Store(arguments.workdir), arguments.redo, arguments.only)
    check_profile(planned, profile)
    check_model_configs(planned)
    # Only a warning here: what a study would cost is also asked on a laptop.
    for problem in memory_problems(planned, profile):
        log.warning("Warning: a run would be refused. %s", problem)
    cost = estimate_cost(planned, profile)
    describe = _as_json if arguments.json else _as_text
    print(describe(planned, cost, perhaps_not_needed(planned)))


def _as_json(planned: "Plan", cost: "Cost", spared: set[str]) -> str:
    from makelm.workdir.estimate import Total

    reasons, wrong = planned.reasons(), _wrong_results(planned)
    steps = [
        {
            "stage": step.kind.stage,
            "name": step.name,
            "key": key,
            "state": _state(planned, key),
            "reason": reasons[key],
            "perhaps_not_needed": key in spared,
            "wrong": wrong.get(key),
            "estimate": vars(cost.steps[key]) if key in cost.steps else None,
        }
        for key, step in planned.graph.steps.items()
    ]
    total = {**vars(Total.of(cost.steps.values())), "assumptions": cost.assumptions}
    return json.dumps({"steps": steps, "estimate": total}, indent=1)


def _state(planned: "Plan", key: str) -> str:
    return "todo" if key in planned.todo else "left out" if key in planned.left_out else "done"


def _as_text(planned: "Plan", cost: "Cost", spared: set[str]) -> str:
    from makelm.workdir.estimate import Total, describe_cost

    reasons, lines = planned.reasons(), []
    reasons |= {key: f"{reasons[key]}; perhaps not needed" for key in spared}
    for stage in STAGES:
        own = [step for step in planned.graph.steps.values() if step.kind.stage == stage]
        todo = [step for step in own if step.key in planned.todo]
        total = Total.of(cost.steps[step.key] for step in todo)
        if own:
            price = f"; {total}" if todo and stage != "report" else ""
            states = Counter(_state(planned, step.key) for step in own)
            left_out = f", {states['left out']} left out" if states["left out"] else ""
            lines.append(f"{stage}: {len(todo)} to run, {states['done']} done{left_out}{price}")
        lines += [f"  {step.name}  [{reasons[step.key]}]" for step in todo[:_MAX_LISTED]]
        if len(todo) > _MAX_LISTED:
            lines.append(f"  and {len(todo) - _MAX_LISTED} more; --json lists them all")
    if spared:
        lines.append(
            f"{len(spared)} of these steps are perhaps not needed: where their inputs come out the "
            "same, a stored result is reused. The estimates count them all."
        )
    lines += _describe_corrections(planned)
    if other_code := sum("by other code" in reason for reason in reasons.values()):
        lines.append(
            f"{other_code} stored steps came from other code. --redo STAGE runs them again."
        )
    if len(planned.todo) > 1:
        workdir = planned.store.root
        existing = next(folder for folder in (workdir, *workdir.parents) if folder.is_dir())
        lines += describe_cost(cost, shutil.disk_usage(existing).free)
    return "\n".join(lines)


def _wrong_results(planned: "Plan") -> dict[str, str]:
    """By key, what is the matter with a stored step, or with one that it rests on."""
    graph = planned.graph
    return {
        key: doubt.of(graph.steps[key])
        for key, doubt in planned.doubts.items()
        if key in planned.manifests and key != graph.report.key
    }


def _describe_corrections(planned: "Plan") -> list[str]:
    """However many they are, since their numbers may have been passed on."""
    lines = []
    for key, matter in _wrong_results(planned).items():
        step, doubt = planned.graph.steps[key], planned.doubts[key]
        if doubt.certain or doubt.origin is step:
            lines.append(f"  {step.kind.stage} {step.name}  [{matter}]")
    return ["Stored results that this makelm corrects:", *lines] if lines else []
