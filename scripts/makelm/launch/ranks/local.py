"""Starts the ranks of a job on this node. They end with each other and with their parent."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from makelm.store.time_limits import PAUSED, RESTART, STOP_SIGNALS

OWN_RANK = "MAKELM_RANK"
# The ranks end each other. This is for one that dies before they have met, or that is stuck.
_GRACE_SECONDS = 2


def run_local_ranks(module: str, arguments: Sequence[str], count: int) -> tuple[int, int | None]:
    """Run `python -m module` as each rank. Returns the exit code, and the first rank to fail."""
    ranks: list[subprocess.Popen[bytes]] = []
    signalled = []

    def forward(number: int, _: Any) -> None:
        signalled.append(number)
        for rank in ranks:
            rank.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in (*STOP_SIGNALS, signal.SIGINT)}
    command = [sys.executable, "-P", "-m", module, *arguments]
    try:
        for rank in range(count):
            environment = os.environ | {OWN_RANK: str(rank)}
            ranks.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment))
        failed = _first_to_fail(ranks)
    finally:
        for process in ranks:
            process.kill()
            process.communicate()
        for number, handler in previous.items():
            signal.signal(number, handler)
    if failed is None:
        return 0, None
    code = ranks[failed].returncode
    if signal.SIGINT in signalled:
        return 130, None
    if code == RESTART:
        return RESTART, None
    if code == PAUSED or -code in STOP_SIGNALS:
        return PAUSED, None
    return max(1, code), failed


def _first_to_fail(ranks: list["subprocess.Popen[bytes]"]) -> int | None:
    failed, limit = None, float("inf")
    while True:
        codes = [process.poll() for process in ranks]
        if failed is None and (ended := [(code, rank) for rank, code in enumerate(codes) if code]):
            # A killed rank, whose code is negative, is the cause of the others' end.
            failed, limit = min(ended)[1], time.monotonic() + _GRACE_SECONDS
        if None not in codes or time.monotonic() > limit:
            return failed
        time.sleep(0.05)


def die_with_parent() -> None:
    """In a rank started here: its input is a pipe that closes when the parent is gone."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
