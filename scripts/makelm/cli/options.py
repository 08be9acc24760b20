"""The arguments that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path

from makelm.study.steps import STAGES


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"'{text}' is no whole number of {least} or more")
        return int(text)

    return whole_number


def add_workdir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workdir",
        type=lambda text: Path(text).expanduser().resolve(),
        default=".",
        metavar="DIR",
        help="holds the store and the results (default: the current folder)",
    )


def add_study(parser: argparse.ArgumentParser) -> None:
    _add_config(parser, "config.yaml", "config.yaml")


def add_last_study(parser: argparse.ArgumentParser) -> None:
    _add_config(parser, None, "the one last run in the workdir")


def _add_config(parser: argparse.ArgumentParser, default: str | None, described: str) -> None:
    parser.add_argument(
        "config",
        nargs="?",
        type=lambda text: Path(text).expanduser().absolute(),
        default=default,
        metavar="CONFIG",
        help=f"the study file (default: {described})",
    )
    add_workdir(parser)


def add_profile(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--profile", default="local", metavar="NAME_OR_DIR", help="where to run (default: local)"
    )


def add_redo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--redo",
        action="append",
        default=[],
        choices=STAGES,
        metavar="STAGE",
        help=f"run a stage and its dependants again: {', '.join(STAGES)}",
    )
