"""Copies of the shipped profiles, studies to interrupt, and runs in the background."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import yaml
from support.studies import ROOT, Project, tiny_bert

ARM_SIF = b"#!/usr/bin/env run-singularity\n\0SIF_MAGIC\x0001\x0004\0"

# The constant schedule. It waits at step N while the workdir has `hold-N`, or until a signal.
WAITING_SCHEDULE = """
import pathlib, time
from makelm.store.time_limits import LIMITS

def wait(progress):
    hold = pathlib.Path(f"hold-{round(20 * progress)}")
    while hold.exists() and not LIMITS.signalled:
        hold.with_suffix(".reached").touch()
        time.sleep(0.05)
    return 1.0
"""


def copy_profile(name, folder, snakemake=(), **changes):
    """A shipped profile as a site edits it. A change of None removes the key."""
    shutil.copytree(ROOT / "profiles" / name, folder, dirs_exist_ok=True)
    impatient = {"seconds-between-status-checks": 1, **dict(snakemake)}
    for file, changed in (("makelm.yaml", changes), ("config.yaml", impatient)):
        settings = yaml.safe_load((folder / file).read_text()) | changed
        kept = {key: value for key, value in settings.items() if value is not None}
        (folder / file).write_text(yaml.safe_dump(kept))
    return folder


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{script}\n")
    path.chmod(0o755)
    return str(path)


def holdable_study(folder, **sections):
    """Twenty steps without dropout; see `WAITING_SCHEDULE`."""
    entry = tiny_bert(steps=20, schedule={"kind": "schedule.py:wait", "warmup_fraction": 0})
    entry["model"]["dropout"] = 0
    project = Project(folder, pretrain={"bert": entry}, **sections)
    (project.folder / "schedule.py").write_text(WAITING_SCHEDULE)
    project.workdir.mkdir()
    return project


def losses(project):
    """Every loss that training recorded, by stage, step and name."""
    return {
        (path.parents[1].name, point["step"], name): value
        for path in project.workdir.glob("store/*/*/history.jsonl")
        for point in map(json.loads, path.read_text().splitlines())
        for name, value in point.items()
        if "loss" in name
    }


def plain_snakemake(project, profile, *arguments):
    """The command without `makelm run`, to start in the checkout."""
    command = [sys.executable, "-m", "snakemake", *arguments, "--profile", profile]
    command += ["--configfile", project.save(), "--config", f"workdir={project.workdir}"]
    return list(map(str, command))


class Run:
    def __init__(self, process, log):
        self.process, self._log = process, log

    @property
    def output(self):
        return self._log.read_text()

    def until(self, condition):
        limit = time.monotonic() + 1500
        while not (found := condition()):
            assert self.process.poll() is None, self.output
            assert time.monotonic() < limit, self.output
            time.sleep(0.1)
        return found

    def signal(self, number):
        """As a terminal does: to the whole process group."""
        os.killpg(self.process.pid, number)

    def finish(self, expect=0):
        assert self.process.wait(1500) == expect, self.output
        return self.output


@contextmanager
def in_background(command, log, popen=subprocess.Popen):
    with log.open("w") as handle:
        process = popen(
            command, stdout=handle, stderr=handle, cwd=ROOT, start_new_session=True,
            # A test run that was itself started in the background ignores SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )  # fmt: skip
    try:
        yield Run(process, log)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def scripted_run(folder, name, worker, *, until="train_tokenizer", patch="", **changes):
    """A tiny study, and the command that runs its first jobs with Bash code as their worker.

    `patch` is Python that runs in the launcher before makelm does.
    """
    project = Project(folder, pretrain={"bert": tiny_bert()})
    python = program(folder / "python", worker)
    profile = copy_profile(name, folder / "profile", container=None, python=python, **changes)
    command = project.command("run", "--profile", profile, "--", "--until", until)
    command[1:3] = ["-c", f"{patch}\nimport runpy; runpy.run_module('makelm', run_name='__main__')"]
    return project, command
