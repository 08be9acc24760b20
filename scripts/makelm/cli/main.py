"""Parses the command line. Data goes to stdout, messages to stderr, and bad input exits with 2."""

import argparse
import importlib
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence

from makelm.cli import commands as command_modules
from makelm.environment import silence_libraries
from makelm.errors import UserError
from makelm.registry import built_in_names
from makelm.version import __version__

_BENCHMARKS = "makelm.benchmarks"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="makelm", description="Reproducible language-model benchmarks from one YAML file."
    )
    parser.add_argument("--version", action="version", version=f"makelm {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in pkgutil.iter_modules(command_modules.__path__):
        importlib.import_module(f"{command_modules.__name__}.{module.name}").register(commands)
    score = commands.add_parser("score", help="score a file of predictions")
    scorers = score.add_subparsers(title="benchmarks", metavar="BENCHMARK", required=True)
    for name in built_in_names(_BENCHMARKS, "commands"):
        importlib.import_module(f"{_BENCHMARKS}.{name}.commands").register(commands, scorers)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    passed_on: list[str] = []
    if words[:1] == ["run"] and "--" in words:
        words, passed_on = words[: words.index("--")], words[words.index("--") + 1 :]
    arguments = build_parser().parse_args(words, argparse.Namespace(passed_on=passed_on))
    silence_libraries()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("makelm").setLevel(logging.INFO)
    try:
        return int(arguments.handle(arguments) or 0)
    except UserError as error:
        print(f"makelm: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        # The reader of stdout has left, as `head` does: keep Python's last flush quiet.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
