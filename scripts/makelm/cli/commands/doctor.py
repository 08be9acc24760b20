"""`makelm doctor`: checks that this machine can run a profile."""

import argparse
from typing import TYPE_CHECKING

from makelm.cli import options
from makelm.errors import UserError

if TYPE_CHECKING:
    from makelm.cli.main import Commands


def register(commands: "Commands") -> None:
    parser = commands.add_parser("doctor", help="check that this machine can run a profile")
    options.add_profile(parser)
    options.add_workdir(parser)
    parser.add_argument(
        "--submit", action="store_true", help="also run an all-reduce, on two nodes of a cluster"
    )
    parser.set_defaults(handle=doctor)


def doctor(arguments: argparse.Namespace) -> int:
    from makelm.launch.doctor import Doctor
    from makelm.launch.profile import find_profile, read_profile

    examined = Doctor(read_profile(find_profile(arguments.profile)), arguments.workdir)
    healthy = True
    for name, check in examined.checks(submit=arguments.submit):
        if name == "all-reduce" and not healthy:
            print(f"skipped  {name:<10}  mend the above first")
            continue
        try:
            print(f"ok       {name:<10}  {check()}", flush=True)
        except UserError as error:
            print(f"FAILED   {name:<10}  {error}", flush=True)
            healthy = False
    return 0 if healthy else 2
