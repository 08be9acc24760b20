"""`makelm run`: builds a study through Snakemake."""

import argparse
import atexit
import gc
import json
import logging
import os
import sys
from typing import TYPE_CHECKING

from makelm.assets import assets_folder
from makelm.cli import options

if TYPE_CHECKING:
    from makelm.cli.main import Commands

_LOUD = {"-n", "--dry-run", "--dryrun", "-p", "--printshellcmds", "--verbose", "-q", "--quiet"}


def register(commands: "Commands") -> None:
    parser = commands.add_parser(
        "run", help="build a study", epilog="Arguments after -- go to Snakemake."
    )
    options.add_study(parser)
    options.add_profile(parser)
    options.add_redo(parser)
    parser.set_defaults(handle=run)


def run(arguments: argparse.Namespace) -> None:
    # Modules and the plan live to the end, so searching them for garbage only delays each run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from makelm.launch.launch import make_workdir
    from makelm.launch.profile import find_profile

    make_workdir(arguments.workdir)
    # The Snakefile reads the profile's name from here.
    sys.argv[1:] = [
        *("--snakefile", str(assets_folder() / "Snakefile")),
        *("--profile", str(find_profile(arguments.profile))),
        *("--directory", str(arguments.workdir)),
        *(() if _LOUD & set(arguments.passed_on) else ("--quiet", "rules", "progress", "host")),
        *arguments.passed_on,
    ]
    # Not --configfile and --config: Snakemake would parse both, with its own errors and types.
    request = {
        "study": str(arguments.config),
        "workdir": str(arguments.workdir),
        "redo": arguments.redo,
    }
    os.environ["MAKELM_RUN"] = json.dumps(request)
    # Snakemake sets up its own logging. It runs in this process, which has makelm loaded already.
    logging.getLogger().handlers.clear()
    from snakemake.cli import main

    main(sys.argv[1:])
