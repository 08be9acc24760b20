"""The GPT and VAE recipes at their full model size, for a few updates on a little real text."""

import json
import math

import pytest
import yaml
from support.studies import ROOT, Project
from transformers import AutoModelForCausalLM, AutoTokenizer

from makelm.planning.graph import build_graph


def recipe(name):
    return yaml.safe_load((ROOT / "recipes" / f"{name}.yaml").read_text())


def history(project, key):
    lines = (project.workdir / "store" / "pretrain" / key / "history.jsonl").read_text()
    return [point for point in map(json.loads, lines.splitlines()) if "loss" in point]


def test_the_gpt_recipe_warns_that_it_ends_within_its_warmup(tmp_path, caplog):
    build_graph(ROOT / "recipes" / "fugaku-gpt.yaml", tmp_path)
    assert "warmup takes 3,200 updates and the run only 100, so it ends at 3.1%" in caplog.text


def test_the_vae_recipe_plans_offline(tmp_path):
    steps = build_graph(ROOT / "recipes" / "optimus.yaml", tmp_path).steps.values()
    kinds = [step.kind.name for step in steps]
    assert [kinds.count(kind) for kind in ("vae", "vae_score", "glue_trial")] == [2, 2, 18]


@pytest.mark.slow
def test_the_reference_gpt_takes_steps_on_four_ranks(tmp_path, shared):
    study = recipe("fugaku-gpt")
    study["datasets"]["code"] = {"path": str(shared / "data/corpora/wikipedia/wiki_00.jsonl")}
    study["pretrain"]["gpt"] |= {"steps": 3, "max_eval_examples": 1}
    job = {
        "ranks_per_node": 4,
        "threads": 1,
        "micro_batch_size": 1,
        "activation_checkpointing": True,
        "time": "3h",
    }
    profile = tmp_path / "profile"
    profile.mkdir()
    (profile / "config.yaml").write_text("cores: 4\n")
    (profile / "makelm.yaml").write_text(yaml.safe_dump({"resources": {"pretrain": job}}))
    project = Project(tmp_path, **study)
    project.makelm("run", "--profile", profile)
    ((key, manifest),) = project.manifests("pretrain").items()
    result, points = manifest["result"], history(project, key)
    assert manifest["resources"]["ranks_per_node"] == 4
    assert (result["parameters"], result["tokens"]) == (124_475_904, 3 * 4 * 1024)
    assert manifest["measurements"]["flops_per_token"] * 4096 == pytest.approx(4.351e12, rel=1e-4)
    assert [point["learning_rate"] for point in points] == pytest.approx([0, 4.6875e-8, 9.375e-8])
    assert result["initial_loss"] == pytest.approx(math.log(50304), abs=0.3)
    assert result["scores"][0]["value"] < result["initial_loss"]
    assert AutoModelForCausalLM.from_pretrained(project.model("gpt")).config.vocab_size == 50304


@pytest.mark.slow
def test_the_reference_vae_takes_steps_from_bert_and_gpt2(tmp_path, shared):
    study = recipe("optimus")
    del study["finetune"]
    sentences = shared / "data/corpora/snli-sentences"
    files = {"wikipedia": "train.txt", "snli_train": "valid.txt", "snli_test": "test.txt"}
    study["datasets"] = {
        name: {"path": str(sentences / file), "documents": "lines", "max_documents": 500}
        for name, file in files.items()
    }
    few = {"epochs": None, "steps": 3, "max_eval_examples": 8, "holdout_fraction": 0.02}
    for entry in study["pretrain"].values():
        entry |= few | {"batch_size": 5, "log_interval": 1, "eval_interval": 3}
    study["evaluate"]["latent"] |= {
        "models": ["optimus_snli"],
        "max_examples": 2,
        "importance_samples": 5,
    }
    project = Project(tmp_path, **study)
    project.run()
    for manifest in project.manifests("pretrain").values():
        result = manifest["result"]
        assert result["steps"] == 3
        # A decoder that had lost its weights, or got random rows for its markers, is above 10.
        first = history(project, manifest["key"])[0]
        assert first["reconstruction"] * 5 / first["tokens"] < 9
        assert math.isfinite(result["scores"][0]["value"])
    tokenizer = AutoTokenizer.from_pretrained(project.model("optimus_snli") / "decoder")
    assert tokenizer.convert_tokens_to_ids(["<PAD>", "<BOS>", "<EOS>"]) == [50257, 50258, 50259]
    assert (tokenizer.pad_token, tokenizer.bos_token) == ("<PAD>", "<BOS>")
    (row,) = project.rows(entry="latent", metric="perplexity")
    assert row["status"] == "ok"
