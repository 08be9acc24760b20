"""`makelm run`: builds a study through Snakemake."""

import argparse
import atexit
import gc
import json
import logging
import os
import sys

from makelm.arguments import Commands, at_least
from makelm.assets import assets_folder
from makelm.cli import options
from makelm.errors import UserError

_LOUD = {"-n", "--dry-run", "--dryrun", "-p", "--printshellcmds", "--verbose", "-q", "--quiet"}


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "run", help="build a study", epilog="Arguments after -- go to Snakemake."
    )
    options.add_study(parser)
    options.add_profile(parser)
    options.add_redo(parser)
    options.add_only(parser)
    parser.add_argument(
        "--cores", type=at_least(1), metavar="N", help="of this machine (default: the profile's)"
    )
    parser.add_argument(
        "--fail-fast", action="store_true", help="start no more jobs once a step has failed"
    )
    parser.set_defaults(handle=run)


def run(arguments: argparse.Namespace) -> None:
    # Modules and the plan live to the end, so searching them for garbage only delays each run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from makelm.launch.launch import make_workdir
    from makelm.launch.profile import find_profile, read_profile
    from makelm.launch.snakemake.quiet import hide_profile_line

    profile = find_profile(arguments.profile)
    if arguments.cores and read_profile(profile).scheduler != "local":
        raise UserError(
            f"--cores is for a run on this machine, and the profile '{arguments.profile}' submits "
            "jobs. Set 'threads' in its resources, or limit its jobs with: -- --jobs N"
        )
    make_workdir(arguments.workdir)
    # The Snakefile reads the profile's name from here.
    sys.argv[1:] = [
        *("--snakefile", str(assets_folder() / "Snakefile")),
        *("--profile", str(profile)),
        *("--directory", str(arguments.workdir)),
        "--drop-metadata",  # No launch reads another's, and only their owner could copy them.
        *(() if _LOUD & set(arguments.passed_on) else ("--quiet", "rules", "progress", "host")),
        *(("--cores", str(arguments.cores)) if arguments.cores else ()),
        *arguments.passed_on,
    ]
    # Not --configfile and --config: Snakemake would parse both, with its own errors and types.
    request = {
        "study": str(arguments.config),
        "workdir": str(arguments.workdir),
        "redo": arguments.redo,
        "only": arguments.only,
        "fail_fast": arguments.fail_fast,
    }
    os.environ["MAKELM_RUN"] = json.dumps(request)
    # Snakemake sets up its own logging. It runs in this process, which has makelm loaded already.
    logging.getLogger().handlers.clear()
    from snakemake.cli import main

    hide_profile_line()
    main(sys.argv[1:])
