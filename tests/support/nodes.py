"""Real processes on stand-in nodes, which share a file system but not its flocks or a kernel."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

SITE = Path(__file__).with_name("node_site")
PATIENCE_SECONDS = 180
NEVER = 10**6
"""An expiry that no test lives to see."""


def on_node(name, flock="always", expiry=NEVER, clock=0):
    """The variables of a process on this node. Each PJM job is a node of its own.

    `flock` always succeeds, is `real`, is `local` to the node, or fails with ENOSYS or ENOLCK.
    Leases expire after `expiry` seconds (0: as shipped), and the clock is `clock` seconds ahead.
    """
    return {
        "PYTHONPATH": os.pathsep.join(map(str, (SITE, SITE.parents[1]))),
        "NODE_NAME": name,
        "NODE_FLOCK": flock,
        "NODE_EXPIRY": str(expiry),
        "NODE_CLOCK": str(clock),
    }


def through_llio(pjm, expiry=NEVER):
    """As on Fugaku's data areas: in the site's containers, no job's `flock` keeps out another's.

    Returns the words before a command that put it on the login node.
    """
    singularity = pjm.bin / "singularity"
    plain = singularity.rename(pjm.bin / "plain-singularity")
    # The image's Python ignores the host's PYTHONPATH.
    singularity.write_text(f"""#!/bin/bash
for word; do
    [ "$word" = -m ] && word={shlex.quote(str(SITE / "sitecustomize.py"))}
    words+=("$word")
done
SINGULARITYENV_NODE_EXPIRY={expiry} exec {shlex.quote(str(plain))} "${{words[@]}}"
""")
    singularity.chmod(0o755)
    return ["env", *map("=".join, on_node("login", expiry=expiry).items())]


class Process:
    """Python code, or a command, in a process group of its own."""

    def __init__(self, command, env, log):
        self._log = log
        with log.open("w") as output:
            self.popen = subprocess.Popen(
                command, env=os.environ | env, cwd=log.parent, stdout=output, stderr=output,
                start_new_session=True,
            )  # fmt: skip

    @property
    def output(self):
        return self._log.read_text()

    def until(self, condition):
        limit = time.monotonic() + PATIENCE_SECONDS
        while True:
            has_ended = self.popen.poll() is not None
            if condition():
                return self
            assert not has_ended and time.monotonic() < limit, self.output
            time.sleep(0.02)

    def until_it_says(self, text):
        return self.until(lambda: text in self.output)

    def signal(self, number):
        os.killpg(self.popen.pid, number)

    def kill(self):
        if self.popen.returncode is None:
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
            self.popen.wait()

    def finish(self, expect=0):
        assert self.popen.wait(PATIENCE_SECONDS) == expect, self.output
        return self.output


@pytest.fixture
def start(tmp_path):
    """Starts a `Process` in `tmp_path`, and ends it with the test."""
    started = []

    def start(code, env, prefix=()):
        command = [*prefix, sys.executable, "-u", "-c", code] if isinstance(code, str) else code
        started.append(Process(command, env, tmp_path / f"process-{len(started)}.log"))
        return started[-1]

    yield start
    for process in started:
        process.kill()
