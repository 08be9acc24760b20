"""A killed run goes on with the same command, and ends as an unbroken one would."""

import os
import signal
import subprocess
import time

import pytest
from support import kills
from support.loopback import FileServer
from support.studies import Project, tiny_bert

# The constant schedule, but it waits at step 12 for as long as a file is there.
WAITING_SCHEDULE = """
import pathlib, time

def wait(progress):
    hold = pathlib.Path(__file__).with_name("hold")
    while progress >= 0.6 and hold.exists():
        hold.with_name("waiting").touch()
        time.sleep(0.05)
    return 1.0
"""


def study(folder):
    schedule = {"kind": "schedule.py:wait", "warmup_fraction": 0}
    entry = tiny_bert(steps=20, checkpoint_interval=5, snapshots=[3], schedule=schedule)
    project = Project(folder, pretrain={"bert": entry})
    (folder / "schedule.py").write_text(WAITING_SCHEDULE)
    return project


def test_sigkill_in_training_resumes_to_identical_weights(tmp_path):
    unbroken, killed = study(tmp_path / "unbroken"), study(tmp_path / "killed")
    unbroken.run()
    (killed.folder / "hold").touch()
    command = killed.command("run", "--", "--cores", "1")
    process = subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL)
    try:
        while not (killed.folder / "waiting").exists():
            assert process.poll() is None
            time.sleep(0.05)
        assert "another run is using" in killed.makelm("run", expect=2).stderr
        assert "unfinished" in killed.makelm("plan").stdout
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    assert not killed.manifests("pretrain")
    (killed.folder / "hold").unlink()

    second = killed.makelm("run", "--", "--cores", "1")

    assert "continuing from the checkpoint at step 10" in second.stderr
    weights = [(run.model("bert") / "model.safetensors").read_bytes() for run in (unbroken, killed)]
    assert weights[0] == weights[1]
    (first,), (resumed,) = (run.manifests("pretrain").values() for run in (unbroken, killed))
    assert resumed["outputs"] == first["outputs"]
    assert "snapshot-3/model.safetensors" in resumed["outputs"]
    assert not list(killed.workdir.glob("store/pretrain/*/scratch"))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    with FileServer() as server:
        project = kills.every_stage(folder, kills.serve_corpus(server, folder))
        project.run()
    return project


@pytest.mark.parametrize(("stage", "change"), [("finetune", 30), ("report", 20)])
@pytest.mark.studies
def test_sigkill_in_a_later_stage_leaves_the_same_tables(unbroken, tmp_path, stage, change):
    project = kills.every_stage(tmp_path, unbroken.study["datasets"]["text"])
    kills.start_before(stage, project, unbroken)
    kills.run_watched(project, stage, change)
    assert not project.manifests("report")
    kills.assert_ends_the_same(project, unbroken)
