"""Stand-ins for PJM's programs, which really run job scripts on this machine."""

import json
import os
import shlex
import sys
import time
from pathlib import Path

import pytest

PROGRAMS = ("pjsub", "pjstat", "pjdel", "pjrls", "mpiexec", "pjshowip", "singularity")


class StandInPjm:
    """One site. Its programs are in `bin`, and its jobs in `folder`/jobs/ID."""

    def __init__(self, folder):
        self.folder, self.bin = folder, folder / "bin"
        self.bin.mkdir(parents=True)
        (folder / "jobs").mkdir()
        self._settings = {"faults": []}
        self.configure()
        for name in PROGRAMS:
            command = [sys.executable, "-ES", str(Path(__file__).with_name(f"{name}.py"))]
            line = f'STAND_IN_PJM={shlex.quote(str(folder))} exec {shlex.join(command)} "$@"'
            (self.bin / name).write_text(f"#!/bin/sh\n{line}\n")
            (self.bin / name).chmod(0o755)

    def configure(self, **settings):
        """Change the site; spool.DEFAULTS lists the settings."""
        self._settings |= settings
        (self.folder / "site.new").write_text(json.dumps(self._settings))
        (self.folder / "site.new").replace(self.folder / "site.json")

    def inject(self, fault, name="", **details):
        """Make `fault` befall the next job whose name contains `name`.

        refuse: pjsub prints an error.      reject: accepted, then RJT.
        hold: HLD until pjrls.              error: ERR until pjdel.
        node_failure, preempt, time_out: once the file `when` exists (a glob; default: at once).
        hide: after its end, the job is missing from `polls` answers of `pjstat -H`.
        """
        fault = {"kind": fault, "name": name, **details}
        self.configure(faults=[*self._settings["faults"], fault])

    def jobs(self):
        """Every job's record, in order of submission."""
        paths = sorted(self.folder.glob("jobs/*/job.json"))
        return [json.loads(path.read_text()) for path in paths]

    def wait(self, job_id, states=("EXT", "CCL", "RJT")):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            job = json.loads((self.folder / "jobs" / job_id / "job.json").read_text())
            if job["st"] in states:
                return job
            time.sleep(0.02)
        raise TimeoutError(f"job {job_id} never reached {states}: {job}")

    def close(self):
        for job in self.jobs():
            (self.folder / "jobs" / job["jid"] / "deleted").touch()
        for job in self.jobs():
            self.wait(job["jid"])


@pytest.fixture
def pjm(tmp_path, monkeypatch):
    """A stand-in site whose programs are first on PATH."""
    site = StandInPjm(tmp_path / "pjm-site")
    monkeypatch.setenv("PATH", f"{site.bin}:{os.environ['PATH']}")
    yield site
    site.close()
