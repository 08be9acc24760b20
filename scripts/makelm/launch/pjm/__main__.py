"""The submit, status and cancel commands of Snakemake's cluster-generic executor.

The executor runs its cancel command as one word, for 2 seconds at most: give it `pjdel` itself.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from makelm.errors import UserError
from makelm.launch.pjm import scheduler
from makelm.launch.pjm.scheduler import State
from makelm.launch.pjm.script import Job, Pjm


def _submit(arguments: argparse.Namespace) -> None:
    try:
        site = Pjm.model_validate_json(arguments.site.read_bytes()) if arguments.site else Pjm()
    except (OSError, ValueError) as error:
        raise UserError(f"{arguments.site} holds no PJM settings: {error}") from None
    job = Job(
        arguments.name,
        arguments.seconds or arguments.minutes * 60,
        arguments.log.absolute(),
        arguments.nodes,
        arguments.ranks_per_node,
    )
    # A copy: Snakemake deletes its job scripts when it exits, though the job may still be queued.
    try:
        copy = scheduler.save_script(arguments.script.read_text(encoding="utf-8"), job)
    except OSError as error:
        raise UserError(f"Could not copy the job script: {error}") from None
    print(scheduler.submit(site, job, ["bash", str(copy)], arguments.setup))


def _status(arguments: argparse.Namespace) -> None:
    found = scheduler.settled_status(arguments.job_id, arguments.history_days)
    if found.state not in (State.WAITING, State.RUNNING, State.SUCCEEDED):
        print(f"PJM job {arguments.job_id} {found}.", file=sys.stderr)
    # While pjstat is down the job may well be alive, and a retry would run beside it.
    if found.state.live or found.state is State.UNKNOWN:
        print("running")
    else:
        print("success" if found.state is State.SUCCEEDED else "failed")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is no whole number above 0")
    return int(text)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {__package__}", description=__doc__)
    commands = parser.add_subparsers(required=True)

    submit = commands.add_parser("submit", help="submit a shell script, and print the job id")
    submit.add_argument("--site", type=Path, help="the profile's `pjm` section, as a JSON file")
    submit.add_argument("--name", default="makelm")
    submit.add_argument("--log", type=Path, required=True, help="%%j stands for the job id")
    limit = submit.add_mutually_exclusive_group(required=True)
    limit.add_argument("--minutes", type=_positive)
    limit.add_argument("--seconds", type=_positive)
    submit.add_argument("--nodes", type=_positive, default=1)
    submit.add_argument("--ranks-per-node", type=_positive, default=1)
    submit.add_argument("--setup", action="append", default=[], metavar="LINE")
    submit.add_argument("script", type=Path)
    submit.set_defaults(handle=_submit)

    status = commands.add_parser("status", help="print running, success or failed")
    status.add_argument("--history-days", type=_positive, default=3)
    status.add_argument("job_id")
    status.set_defaults(handle=_status)

    cancel = commands.add_parser("cancel", help="delete jobs")
    cancel.add_argument("job_ids", nargs="+")
    cancel.set_defaults(handle=lambda arguments: scheduler.cancel(arguments.job_ids))

    arguments = parser.parse_args(argv)
    try:
        arguments.handle(arguments)
    except UserError as error:
        print(f"makelm: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
