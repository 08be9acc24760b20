"""`makelm score`: the official metrics for predictions made anywhere."""

import argparse
import json
from pathlib import Path

from makelm.cli.main import Commands
from makelm.cli.ni_options import add_instances, read_instances
from makelm.errors import UserError, suggest
from makelm.study.glue_tasks import ALL_TASKS, task_name
from makelm.study.ni_settings import BASELINES, TRACKS, XLINGUAL_TOKENIZER
from makelm.study.ni_tasks import SCORED_INSTANCES


def register(commands: Commands) -> None:
    parser = commands.add_parser("score", help="score a file of predictions")
    benchmarks = parser.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    _register_glue(benchmarks)
    _register_ni(benchmarks)


def _register_glue(benchmarks: Commands) -> None:
    about = "print one GLUE task's metrics, from 0 to 100, as JSON"
    parser = benchmarks.add_parser("glue", help=about, description=about)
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
    from makelm.evaluation.glue.prediction_files import score_prediction_file

    spelling = arguments.task.lower()
    name = "mnli" if spelling in ("mnli-m", "mnli-mm") else task_name(spelling)
    if name is None:
        raise UserError(f"'{arguments.task}' is no GLUE task. {suggest(spelling, ALL_TASKS)}")
    print(json.dumps(score_prediction_file(ALL_TASKS[name], arguments.gold, arguments.predictions)))


def _register_ni(benchmarks: Commands) -> None:
    about = "print the metrics of Super-NaturalInstructions, from 0 to 100, as JSON"
    parser = benchmarks.add_parser("ni", help=about, description=about)
    add_instances(parser)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add(
        "--predictions",
        type=Path,
        metavar="FILE",
        help="lines of id and prediction, or Tk-Instruct's predicted_examples.jsonl",
    )
    add("--baseline", choices=BASELINES)
    parser.add_argument("--track", choices=TRACKS, default="default")
    parser.add_argument(
        "--tokenizer",
        default=XLINGUAL_TOKENIZER,
        help="where GPT-2's tokenizer is, for the cross-lingual track (default: the hub)",
    )
    parser.set_defaults(handle=_score_ni)


def _score_ni(arguments: argparse.Namespace) -> None:
    items = read_instances(arguments, first=SCORED_INSTANCES)

    from makelm.evaluation.instructions import metrics, ni_scores
    from makelm.evaluation.instructions.prediction_files import read_predictions

    if arguments.baseline:
        predictions = ni_scores.baseline_answers(arguments.baseline, items)
    else:
        predictions = read_predictions(arguments.predictions, items)
    tokens: metrics.Tokenize = metrics.english_tokens
    if arguments.track == "xlingual":
        from makelm.data.download.hub_model import locate_tokenizer

        tokens = metrics.gpt2_tokens(locate_tokenizer(arguments.tokenizer))
    values = metrics.score_answers(predictions, [one["output"] for _, one in items], tokens)
    print(json.dumps({"examples": len(items), **ni_scores.official_metrics(items, values)}))
