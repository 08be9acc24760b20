"""`makelm report`: the tables and the report from what is stored now, also while jobs run."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from makelm.cli import options
from makelm.errors import UserError

if TYPE_CHECKING:
    from makelm.cli.main import Commands


def register(commands: "Commands") -> None:
    parser = commands.add_parser(
        "report", help="write the tables and the report from what is stored, also during a run"
    )
    options.add_last_study(parser)
    parser.set_defaults(handle=report)


def report(arguments: argparse.Namespace) -> None:
    from makelm.reporting.report import show_results
    from makelm.store.published import results_folder
    from makelm.study.builder import build_graph
    from makelm.workdir.activity import open_store, study_records

    store = open_store(arguments.workdir)
    configs = [arguments.config] if arguments.config else [r.config for r in study_records(store)]
    if not configs:
        raise UserError(f"no study has run in {store.workdir}. Name the study file.")
    outline = build_graph(configs[-1], store.workdir).outline
    try:
        with tempfile.TemporaryDirectory(prefix="makelm-report-") as folder:
            show_results(outline, store, Path(folder), key=None)
    except OSError as error:
        cure = "Check the workdir's permissions and free space."
        raise UserError(f"the results can't be written: {error}. {cure}") from None
    results = results_folder(store.workdir)
    print((results / "summary.txt").read_text("utf-8"), flush=True)
    print(f"The report is {results / 'report.html'}", file=sys.stderr)
