"""`makelm report`: the tables and the report from what is stored now, also while jobs run."""

import argparse
import sys

from makelm.arguments import Commands
from makelm.cli import options
from makelm.errors import UserError


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "report", help="write the tables and the report from what is stored, also during a run"
    )
    options.add_last_study(parser)
    parser.set_defaults(handle=report)


def report(arguments: argparse.Namespace) -> None:
    from makelm.report.write import show_so_far
    from makelm.results.api import results_of, study_graph
    from makelm.store.earlier_results import showing
    from makelm.store.studies import open_store, results_folder

    store = open_store(arguments.workdir)
    # First, since a study that can't be read must not set the shown results aside.
    graph = study_graph(store, arguments.config)
    try:
        with showing(store, graph.document.path):
            show_so_far(store, lambda: results_of(graph, store))
    except OSError as error:
        hint = "Check the workdir's permissions and free space."
        raise UserError(f"the results can't be written: {error}. {hint}") from None
    results = results_folder(store.workdir)
    print((results / "summary.txt").read_text("utf-8"), flush=True)
    print(f"The report is {results / 'report.html'}", file=sys.stderr)
