"""`status`, `gc` and a second run know what runs on other nodes, though `flock` always succeeds."""

import json

from support.launches import freeze
from support.nodes import on_node, start  # noqa: F401

from makelm.locks import lease
from makelm.store.store import Store

# ruff: noqa: F811

HOLD = """
import pathlib, time
from makelm.launch.launch import workdir_lock
from makelm.locks import locked
with {}:
    print("holding")
    time.sleep(600)
"""


def test_a_job_on_another_node_runs_until_its_lease_expires(project, makelm, start, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    (parent,) = project.manifests("pretrain")
    project.study["finetune"]["glue"]["seeds"] = [1]
    store, trial = Store(project.workdir), freeze(project)[1][0].steps[0].output()
    store.folder(trial).mkdir()
    holding = HOLD.format(f"locked(pathlib.Path({str(store.lock_path(trial))!r}))")
    job = start(holding, on_node("a")).until_it_says("holding")
    assert "finetune: 1 running" in makelm("status")

    project.study["pretrain"]["bert"]["steps"] = 2
    project.run()
    makelm("gc", "--delete")
    assert parent in project.manifests("pretrain") and store.folder(trial).exists()

    job.kill()
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
    monkeypatch.setattr(lease, "WATCH_SECONDS", 0.1)
    makelm("gc", "--delete")
    assert parent not in project.manifests("pretrain") and not store.folder(trial).exists()
    assert not lease.leased_paths(store.root / "locks")


def test_a_run_on_another_login_node_is_seen_until_it_dies(project, makelm, start, monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)
    holding = HOLD.format(f"workdir_lock(pathlib.Path({str(project.workdir)!r}))")
    run = start(holding, on_node("login1")).until_it_says("holding")
    holder = f"process {run.popen.pid} on login1"
    assert json.loads(makelm("status", "--json"))["launcher"] == holder
    assert f"another run is using {project.workdir} ({holder})" in makelm(
        "gc", "--delete", expect=2
    )

    run.kill()
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
    monkeypatch.setattr(lease, "WATCH_SECONDS", 0.1)
    assert "no run is going" in makelm("status")
    assert "Freed" in makelm("gc", "--delete")
