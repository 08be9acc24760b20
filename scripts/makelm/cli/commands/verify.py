"""`makelm verify`: checks the store's checksums, and sets damaged steps aside."""

import argparse
import logging
import time

from makelm.arguments import Commands
from makelm.cli import options
from makelm.units import format_bytes

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "verify",
        help="check the store's checksums, and set damaged steps aside",
        epilog="Exits with 1 if a step is damaged.",
    )
    options.add_workdir(parser)
    parser.add_argument("-n", "--dry-run", action="store_true", help="only list damaged steps")
    parser.set_defaults(handle=verify)


def verify(arguments: argparse.Namespace) -> int:
    from makelm.launch.launch import workdir_lock
    from makelm.store.studies import open_store
    from makelm.workdir.verification import check_steps, set_damaged_aside

    store = open_store(arguments.workdir)
    findings, reported = [], time.monotonic()
    for finding in check_steps(store):
        findings.append(finding)
        if finding.damage:
            folder = store.folder(finding.step).relative_to(store.workdir)
            print(f"{folder}  {finding.name}: {finding.damage}", flush=True)
        if time.monotonic() - reported > _SECONDS_BETWEEN_LINES:
            reported = time.monotonic()
            log.info("%d steps checked so far", len(findings))
    damaged = [finding.step for finding in findings if finding.damage]
    size = format_bytes(sum(finding.size_bytes for finding in findings))
    log.info("Checked %d steps (%s): %s damaged.", len(findings), size, len(damaged) or "none")
    if damaged and not arguments.dry_run:
        with workdir_lock(store.workdir):
            set_damaged_aside(store, damaged)
        log.info("Moved to %s. Run the study to rebuild them.", store.workdir / "retired")
    return int(bool(damaged))
