"""`makelm export`: a trained model as a folder for the hub, with its model card."""

import argparse
import logging
import shlex
from pathlib import Path

from makelm.arguments import Commands
from makelm.cli import options

log = logging.getLogger(__name__)


def register(commands: Commands) -> None:
    about = "write a model as a folder that stands alone, with a model card"
    parser = commands.add_parser("export", help=about, description=about)
    parser.add_argument("model", metavar="MODEL", help="a name in results/models, or its path")
    parser.add_argument(
        "--output", required=True, type=_path, metavar="DIR", help="a new or empty folder"
    )
    parser.add_argument(
        "--study", type=_path, metavar="CONFIG", help="(default: the one that results/ shows)"
    )
    options.add_workdir(parser)
    parser.set_defaults(handle=export)


def export(arguments: argparse.Namespace) -> None:
    from makelm.export.folder import CARD, export_model
    from makelm.export.provenance import find_model

    model, output = (
        find_model(arguments.model, arguments.workdir, arguments.study),
        arguments.output,
    )
    export_model(model, output)
    log.info(
        "Wrote %s. Read its %s and add a licence; then share it with: hf upload USER/NAME %s",
        output, CARD, shlex.quote(str(output)),
    )  # fmt: skip


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()
