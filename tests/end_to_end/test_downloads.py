"""A study on hub data, through Snakemake, the real clients and a hub on loopback."""

import json
import os

import pytest
from support.hub_server import HubServer
from support.studies import Project, tiny_bert, tiny_glue


@pytest.fixture
def hub():
    with HubServer() as server:
        yield server


def test_hub_sources_are_pinned_and_nothing_else_needs_the_network(hub, tmp_path):
    project = Project(
        tmp_path,
        datasets={"text": {"hf": "acme/text", "max_documents": 150}, "glue": {"hf": "acme/glue"}},
        pretrain={"bert": tiny_bert()},
        finetune={"glue": tiny_glue()},
    )
    commit = hub.add_corpus("acme/text", project.corpus.read_text().split("\n\n"))
    rows = [("a good story", 1), ("the dull road", 0)]
    hub.add_glue("acme/glue", {"sst2": {"train": rows * 8, "validation": rows * 2}})
    env = os.environ | hub.environment(tmp_path / "hf")

    project.makelm("run", "--", "--cores", "1", "--until", "download_dataset", env=env)
    hub.revisions.clear()
    assert not [step for step in project.run() if step.kind.stage == "download"]

    pins = json.loads((project.workdir / "makelm.lock").read_text())["revisions"]
    assert pins["dataset:acme/text@main"] == commit
    (pretrained,) = project.manifests("pretrain").values()
    (corpus,) = pretrained["result"]["corpora"]
    assert corpus["train"]["documents"] + corpus["validation"]["documents"] == 150
    assert project.rows(entry="glue")[0]["examples"] == "4"


def test_what_only_a_download_reveals_is_refused_right_after_it(hub, tmp_path):
    config = json.dumps({"model_type": "bert", "max_position_embeddings": 16}).encode()
    hub.add_model(
        "acme/short", {"config.json": config, "model.safetensors": b"0", "vocab.txt": b"a"}
    )
    project = Project(tmp_path, finetune={"glue": tiny_glue(models=["hf://acme/short"])})
    done = project.makelm("run", expect=2, env=os.environ | hub.environment(tmp_path / "hf"))
    message = "finetune.glue.max_length: hf://acme/short: the model takes 16 tokens, not 32"
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    (left,) = project.workdir.glob("store/finetune/*/*")
    assert left.name == "failure.txt" and message in left.read_text()
    assert message in project.makelm("plan", expect=2).stderr
