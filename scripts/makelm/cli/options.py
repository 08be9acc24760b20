"""The arguments that several commands share."""

import argparse
from pathlib import Path

from makelm.planning.steps import STAGES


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


def add_only(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="ENTRY[/AXIS=LEVEL...]",
        help="just this entry, arm or table cell, and what it needs; may be repeated",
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
