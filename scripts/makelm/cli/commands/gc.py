"""`makelm gc`: lists what no study in the workdir uses, and with `--delete` removes it."""

import argparse
import logging
from contextlib import nullcontext
from pathlib import Path

from makelm.arguments import Commands
from makelm.cli import options
from makelm.units import format_bytes

log = logging.getLogger(__name__)


def register(commands: Commands) -> None:
    parser = commands.add_parser("gc", help="list what no study uses; --delete removes it")
    options.add_workdir(parser)
    parser.add_argument("--delete", action="store_true", help="remove what is listed")
    parser.add_argument(
        "--forget",
        action="append",
        default=[],
        type=lambda text: Path(text).expanduser().absolute(),
        metavar="CONFIG",
        help="stop keeping this study's steps",
    )
    parser.add_argument(
        "--trunks", action="store_true", help="also the checkpoints that studies could go on from"
    )
    parser.set_defaults(handle=collect)


def collect(arguments: argparse.Namespace) -> None:
    from makelm.launch.launch import workdir_lock
    from makelm.store.studies import open_store
    from makelm.workdir.garbage import find_garbage, remove_garbage

    store = open_store(arguments.workdir)
    with workdir_lock(store.workdir, frees_space=True) if arguments.delete else nullcontext():
        garbage = find_garbage(store, arguments.forget, trunks=arguments.trunks)
        for config in (*(record.config for record in garbage.kept), *garbage.also_kept):
            log.info("Keeping what %s uses.", config)
        if garbage.trunk_bytes:
            size = format_bytes(garbage.trunk_bytes)
            log.info("Keeping %s of trunks for further training. --trunks lists them too.", size)
        for doubt in garbage.doubts:
            log.warning("Warning: keeping everything, since %s", doubt)
        for item in garbage.unused:
            path = item.path.relative_to(store.workdir)
            print(f"{format_bytes(item.size_bytes):>9}  {path}  {item.description}", flush=True)
        if arguments.delete:
            remove_garbage(store, garbage)
    size = format_bytes(sum(item.size_bytes for item in garbage.unused))
    if garbage.doubts:
        log.info("Nothing was changed.")
    elif arguments.delete:
        log.info("Freed %s.", size)
    elif garbage.unused or garbage.forgotten:
        log.info("Nothing was changed. Add --delete to free %s.", size)
    else:
        log.info("Nothing to free.")
