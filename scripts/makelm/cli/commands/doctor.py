"""`makelm doctor`: checks that this machine can run a profile."""

import argparse
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from makelm.arguments import Commands
from makelm.cli import options
from makelm.errors import UserError

_REPORT = "doctor.json"


def register(commands: Commands) -> None:
    parser = commands.add_parser("doctor", help="check that this machine can run a profile")
    options.add_profile(parser)
    options.add_workdir(parser)
    more = parser.add_mutually_exclusive_group()
    more.add_argument(
        "--submit", action="store_true", help="also run an all-reduce, on two nodes of a cluster"
    )
    more.add_argument(
        "--train",
        action="store_true",
        help="instead run every step type on this machine's devices, time them, and write "
        f"{_REPORT} to the workdir",
    )
    parser.set_defaults(handle=doctor)


def doctor(arguments: argparse.Namespace) -> int:
    return _train(arguments.workdir) if arguments.train else _check_profile(arguments)


def _check_profile(arguments: argparse.Namespace) -> int:
    from makelm.launch.doctor import Doctor
    from makelm.launch.profile import find_profile, read_profile

    checker = Doctor(read_profile(find_profile(arguments.profile)), arguments.workdir)
    healthy = True
    for name, check in checker.checks(submit=arguments.submit):
        if name == "all-reduce" and not healthy:
            _show("skipped", name, "fix the above first")
            continue
        try:
            _show("ok", name, check())
        except UserError as error:
            _show("FAILED", name, str(error))
            healthy = False
    return 0 if healthy else 2


def _train(workdir: Path) -> int:
    from makelm.files import write_json
    from makelm.selftest.self_test import SelfTest

    workdir.mkdir(parents=True, exist_ok=True)
    findings = []
    with TemporaryDirectory(prefix="doctor-", dir=workdir) as folder:
        self_test = SelfTest(Path(folder))
        for finding in self_test.findings():
            _show(finding.verdict, finding.check, finding.text)
            findings.append(asdict(finding))
    healthy = all(finding["verdict"] != "FAILED" for finding in findings)
    write_json(workdir / _REPORT, {"ok": healthy, "findings": findings, **self_test.report})
    print(f"Wrote {workdir / _REPORT}")
    return 0 if healthy else 2


def _show(verdict: str, check: str, text: str) -> None:
    print(f"{verdict:<7}  {check:<10}  {text}", flush=True)
