"""The arguments that every command on a study shares."""

import argparse
from pathlib import Path

from makelm.study.steps import STAGES


def add_workdir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workdir",
        type=lambda text: Path(text).expanduser().resolve(),
        default=".",
        metavar="DIR",
        help="holds the store and the results (default: the current folder)",
    )


def add_study(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config",
        nargs="?",
        type=lambda text: Path(text).expanduser().absolute(),
        default="config.yaml",
        metavar="CONFIG",
        help="the study file (default: config.yaml)",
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
