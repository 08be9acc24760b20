"""`makelm import`: another tool's job file to a study and a profile."""

import argparse
import logging
import shlex
from pathlib import Path

from makelm.arguments import Commands

log = logging.getLogger(__name__)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "import",
        help="turn another tool's job file into a study and a profile",
        description="Reads ExtremeBERT's pipeline YAML, a Beaker spec for Tk-Instruct, a Philly "
        "job for Optimus, a PJM script for Megatron, or NeMo Customizer's values. Runs nothing.",
    )
    parser.add_argument("file", type=_path, metavar="FILE", help="the job file")
    parser.add_argument(
        "--output",
        type=_path,
        required=True,
        metavar="DIR",
        help="gets config.yaml, profile/ and import.md",
    )
    parser.add_argument("--force", action="store_true", help="replace those files if they differ")
    parser.set_defaults(handle=import_job)


def import_job(arguments: argparse.Namespace) -> None:
    from makelm.importers.account import summary
    from makelm.importers.formats import import_file
    from makelm.importers.output import ACCOUNT, write_import

    folder: Path = arguments.output
    job = import_file(arguments.file)
    write_import(job, folder, force=arguments.force)
    print(summary(job), flush=True)
    log.info(
        "Imported %s. %s lists every setting.\nNext: cd %s && makelm plan --profile profile",
        job.tool,
        folder / ACCOUNT,
        shlex.quote(str(folder)),
    )
