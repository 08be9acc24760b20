"""A study with every stage, and a way to kill its run at a chosen change to the workdir."""

import hashlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

from support.nodes import SITE
from support.studies import Project, tiny_bert, tiny_glue, write_corpus

from makelm.planning.steps import STAGES

_RUN = ("run", "--", "--cores", "1")


def serve_corpus(server, folder):
    """Returns the dataset that downloads it."""
    content = write_corpus(folder / "served.txt").read_bytes()
    server.files["/corpus.txt"] = content
    return {"url": f"{server.url}/corpus.txt", "sha256": hashlib.sha256(content).hexdigest()}


def every_stage(folder, corpus):
    glue = tiny_glue(steps=6, checkpoint_interval=2, grid={"learning_rate": [1e-3, 2e-3]})
    return Project(
        folder,
        datasets={"text": corpus | {"deduplicate": True}},
        pretrain={"bert": tiny_bert(steps=12, checkpoint_interval=3)},
        finetune={"glue": glue},
        report={"plots": False},
    )


def start_before(stage, project, finished):
    """Give `project` the stages of `finished` that come before this one."""
    for earlier in STAGES[: STAGES.index(stage)]:
        source, target = (each.workdir / "store" / earlier for each in (finished, project))
        shutil.copytree(source, target, symlinks=True)


def run_watched(project, stage, kill_at=0, delay=0.0):
    """Run the study, and return how many changes it made to this stage's files."""
    places = [project.workdir / "store" / stage]
    places += [project.workdir / "results"] * (stage == "report")
    ledger, group = project.folder / "changes", project.folder / "group"
    ledger.unlink(missing_ok=True)
    search = [str(Path(__file__).with_name("killer")), os.environ.get("PYTHONPATH")]
    if str(SITE) in (search[1] or ""):
        del search[0]  # Python loads one sitecustomize, and a node's loads the killer.
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, search)),
        "KILL_PLACES": os.pathsep.join(map(str, places)),
        "KILL_LEDGER": str(ledger),
        "KILL_GROUP": str(group),
        "KILL_AT": str(kill_at),
        "KILL_DELAY": str(delay),
    }
    process = subprocess.Popen(
        project.command(*_RUN), env=env, start_new_session=True, stderr=subprocess.PIPE, text=True
    )
    group.write_text(str(process.pid))
    _, messages = process.communicate()
    assert process.returncode == (-signal.SIGKILL if kill_at else 0), messages
    return ledger.stat().st_size


def assert_ends_the_same(project, unbroken):
    project.makelm(*_RUN)
    assert _tables(project) == _tables(unbroken)
    assert _outputs(project) == _outputs(unbroken)
    project.makelm("verify")


def _tables(project):
    results = project.workdir / "results"
    tables = {path.name: path.read_bytes() for path in results.glob("*.*") if _is_table(path)}
    assert {"runs.csv", "glue.md", "glue.csv", "glue.tex"} <= tables.keys()
    return tables


def _is_table(path):
    return path.suffix in (".md", ".csv", ".tex")


def _outputs(project):
    manifests = project.manifests().items()
    return {key: step["outputs"] for key, step in manifests if step["stage"] != "report"}
