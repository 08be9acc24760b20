"""What a run shows on a terminal and in a log, through a part of a study and a failure."""

import re
import subprocess
import time

import pytest
from support.studies import Project, tiny_bert
from support.terminal import Terminal

pytestmark = pytest.mark.studies

# It holds training at its second update until the file `go` exists.
SCHEDULE = """
import os, time

def rate(progress, go=None):
    if go is None:
        raise RuntimeError("no luck")
    while progress > 0.3 and not os.path.exists(go):
        time.sleep(0.05)
    return 1.0
"""
RUNNING = (
    r"running: pretrain bert \(luck=good.*step 1/6.*\s+2 of 4 steps done, 1 running;.*about .* left"
)


@pytest.fixture
def project(tmp_path):
    (tmp_path / "schedule.py").write_text(SCHEDULE)
    arms = {
        name: {"schedule": {"kind": "schedule.py:rate", "options": options}}
        for name, options in (("good", {"go": str(tmp_path / "go")}), ("bad", {}))
    }
    return Project(tmp_path, pretrain={"bert": tiny_bert(matrix={"luck": arms})})


def until(terminal, pattern):
    deadline = time.monotonic() + 200
    while not re.search(pattern, terminal.shown):
        assert terminal.process.poll() is None and time.monotonic() < deadline, terminal.shown
        time.sleep(0.1)


def test_a_part_with_live_progress_and_then_a_failure_in_a_log(project):
    run = Terminal(project.command("run", "--cores", 1, "--only", "bert/luck=good"))
    try:
        until(run, RUNNING)
        watch = Terminal(project.command("status", "--watch"))
        piped = subprocess.Popen(project.command("status", "--watch"), stdout=subprocess.PIPE)
        until(watch, RUNNING)
        assert piped.stdout.readline().startswith(b"2 of 4 steps done, 1 running; ")
    finally:
        (project.folder / "go").touch()
    assert (run.wait(), watch.wait()) == (0, 0)
    assert b"\x1b" not in piped.communicate()[0]
    assert "steps done" not in run.screen + watch.screen
    assert "\nmerge_shards text: done\n" in run.screen and "Results are in" in run.screen
    assert "pretrain: 1 done, 1 not started" in watch.screen
    assert [row["status"] for row in project.rows()] == ["ok", "missing"]
    assert [one["resources"]["threads"] for one in project.manifests("pretrain").values()] == [1]
    assert not project.manifests("report")

    log = project.makelm("run", "--fail-fast", expect=2).stderr
    assert log.index("failed: ") < log.index("no luck") < log.index("Traceback")
    assert not re.search(r"\x1b|\r|steps done|snakemake|Exception|Error in rule", log), log
    assert "Using profile" not in log
    for path in (project.workdir, *project.workdir.rglob("*")):
        assert path.stat().st_mode & 0o044 == project.config.stat().st_mode & 0o044, path


def test_cores_are_refused_where_jobs_are_submitted(project):
    done = project.makelm("run", "--cores", 2, "--profile", "slurm", expect=2)
    assert "--cores is for a run on this machine" in done.stderr
