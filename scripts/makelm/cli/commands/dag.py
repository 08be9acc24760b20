"""`makelm dag`: the graph of all steps, stored ones too, for Graphviz."""

import argparse
import json

from makelm.arguments import Commands
from makelm.cli import options


def register(commands: Commands) -> None:
    parser = commands.add_parser("dag", help="print the graph of all steps, for Graphviz")
    options.add_study(parser)
    parser.set_defaults(handle=dag)


def dag(arguments: argparse.Namespace) -> None:
    from makelm.planning.graph import build_graph
    from makelm.store.plan import make_plan
    from makelm.store.store import Store

    plan = make_plan(build_graph(arguments.config, arguments.workdir), Store(arguments.workdir))
    print("digraph study {\n  rankdir=LR; node [shape=box];")
    for key, step in plan.graph.steps.items():
        label = json.dumps(f"{step.kind.rule}\n{step.name}", ensure_ascii=False)
        print(f'  "{key}" [label={label}, style={"dashed" if key in plan.todo else "solid"}];')
        for parent in dict.fromkeys(source.key for source in step.parents):
            print(f'  "{parent}" -> "{key}";')
    print("}")
