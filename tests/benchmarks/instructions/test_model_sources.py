"""NGC through a stand-in for its SDK, and metrics through a stand-in for the hub."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.hub_server import HubServer
from support.instructions import DATASETS, scored_ni
from support.studies import Project

from makelm.errors import UserError
from makelm.store.lock_file import read_pins

KEY = "nvapi-made-up-for-this-test"
METRIC = """
import datasets
import evaluate

from .counting import count  # From: URL/counting.py


class Tally(evaluate.Metric):
    def _info(self):
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": datasets.List(text)})
        return evaluate.MetricInfo("", "", features)

    def _compute(self, predictions, references):
        return {"tally": count(references), "other": 0}
"""


def install_sdk(monkeypatch, fill):
    """`fill` writes a model's files. Returns the calls made, in the shape of ngcsdk 4.37."""
    calls = []

    def download_version(target, destination):
        calls.append(target)
        fill(Path(destination) / "tiny_v2")
        return SimpleNamespace(status="COMPLETED")

    models = SimpleNamespace(
        download_version=download_version,
        info=lambda _: SimpleNamespace(model=SimpleNamespace(latestVersionIdStr="2")),
    )
    client = SimpleNamespace(
        configure=lambda api_key, org_name: calls.append(api_key),
        registry=SimpleNamespace(model=models),
    )
    monkeypatch.setitem(sys.modules, "ngcsdk", SimpleNamespace(Client=lambda: client))
    monkeypatch.setenv("NGC_API_KEY", KEY)
    return calls


def ngc_project(folder):
    entry = scored_ni(models=["ngc://acme/team/tiny"], max_eval_instances_per_task=1)
    return Project(folder, datasets=DATASETS, evaluate={"ni": entry})


def test_an_ngc_model_is_fetched_pinned_and_scored(tmp_path, monkeypatch, model_folder):
    calls = install_sdk(monkeypatch, lambda to: shutil.copytree(model_folder("llama"), to / "hf"))
    project = ngc_project(tmp_path)
    project.run()
    assert calls == [KEY, "acme/team/tiny:2"]
    assert read_pins(project.workdir) == {"ngc:acme/team/tiny": "2"}
    assert project.rows(task="all", metric="rougeL")[0]["status"] == "ok"
    files = [path for path in project.workdir.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in path.read_bytes() for path in files)


def test_ngc_refusals(tmp_path, monkeypatch):
    def nemo(folder):
        folder.mkdir()
        (folder / "tiny.nemo").touch()

    def denied(_):
        raise RuntimeError(f"401 for {KEY}")

    for fill, message in ((nemo, "tiny:2 is a NeMo archive"), (denied, r"401 for \*\*\*")):
        install_sdk(monkeypatch, fill)
        with pytest.raises(UserError, match=message):
            ngc_project(tmp_path).run()
    monkeypatch.setitem(sys.modules, "ngcsdk", None)
    with pytest.raises(UserError, match="needs makelm's extra 'ngc'"):
        ngc_project(tmp_path).run()


@pytest.mark.slow
def test_a_metric_is_fetched_in_a_download_step_and_scored_offline(tmp_path):
    entry = scored_ni(models=["copy_input"], metrics="tally")
    project = Project(tmp_path, datasets=DATASETS, evaluate={"ni": entry})
    with HubServer() as hub:
        hub.files["/counting.py"] = b"def count(lists):\n    return sum(map(len, lists))\n"
        script = METRIC.replace("URL", hub.url).encode()
        commit = hub.commit("space", "evaluate-metric/tally", {"tally.py": script})
        first = os.environ | hub.environment(tmp_path / "first")
        project.makelm("run", "--", "--until", "download_metric", env=first)
        hub.requests.clear()
        project.makelm("run", env=os.environ | hub.environment(tmp_path / "second"))
        assert not hub.requests
    assert read_pins(project.workdir) == {"space:evaluate-metric/tally@main": commit}
    assert project.rows(metric="tally")[0]["value"] == "8.0"
