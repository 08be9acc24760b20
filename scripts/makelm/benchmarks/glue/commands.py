"""`makelm score glue`: the official metrics for predictions made anywhere."""

import argparse
import json
from pathlib import Path

from makelm.arguments import Commands
from makelm.benchmarks.glue.tasks import ALL_TASKS, task_name
from makelm.errors import UserError, suggest


def register(_: Commands, scorers: Commands) -> None:
    about = "print one GLUE task's metrics, from 0 to 100, as JSON"
    parser = scorers.add_parser("glue", help=about, description=about)
    parser.add_argument("--task", required=True, help=f"one of {', '.join(ALL_TASKS)}")
    parser.add_argument(
        "--gold", required=True, type=Path, metavar="FILE", help="labelled examples, as in dev.tsv"
    )
    parser.add_argument(
        "--predictions",
        required=True,
        type=Path,
        metavar="FILE",
        help="the columns index and prediction, as in a submission",
    )
    parser.set_defaults(handle=_score_glue)


def _score_glue(arguments: argparse.Namespace) -> None:
    from makelm.benchmarks.glue.prediction_files import score_prediction_file

    spelling = arguments.task.lower()
    name = "mnli" if spelling in ("mnli-m", "mnli-mm") else task_name(spelling)
    if name is None:
        raise UserError(f"'{arguments.task}' is not a GLUE task. {suggest(spelling, ALL_TASKS)}")
    print(json.dumps(score_prediction_file(ALL_TASKS[name], arguments.gold, arguments.predictions)))
