"""Masked-LM pretraining: its masks, optimizers, budgets and saved models."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.studies import Project, tiny_bert, tiny_glue
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from makelm.benchmarks.glue.classification import Classifier
from makelm.data.token_stream import TokenStream, shard_prefixes
from makelm.data.tokenizers.loading import load_tokenizer
from makelm.models.bert.fast_path import encode_at
from makelm.objectives.mlm.steps import MaskedRows
from makelm.training.optimizers import Lamb

LOAD_WITHOUT_MAKELM = """
import json, sys
sys.modules["makelm"] = None
from transformers import AutoModel, AutoTokenizer
outputs = {}
for folder in sys.argv[1:]:
    inputs = AutoTokenizer.from_pretrained(folder)("the cat likes apples", return_tensors="pt")
    states = AutoModel.from_pretrained(folder)(inputs["input_ids"]).last_hidden_state
    outputs[folder] = [inputs["input_ids"].tolist(), states.tolist()]
print(json.dumps(outputs))
"""


def results(project):
    return [manifest["result"] for manifest in project.manifests("pretrain").values()]


def pretrained(folder, **changes):
    project = Project(folder, pretrain={"bert": tiny_bert(**changes)})
    project.run()
    return project


@pytest.mark.parametrize(
    ("steps", "warmup", "warnings"),
    [(1, 1, ["nothing is learned"]), (1, 0, []), (2, 2, ["never reached"]), (2, 1, [])],
)
def test_a_warmup_that_takes_the_whole_run_is_said_so(tmp_path, caplog, steps, warmup, warnings):
    caplog.set_level("INFO", "makelm")
    pretrained(tmp_path, steps=steps, schedule={"warmup_steps": warmup})
    said = [text for text in ("nothing is learned", "never reached") if text in caplog.text]
    assert said == warnings


def test_masks_are_80_10_10_dynamic_and_never_on_special_tokens(tmp_path):
    project = pretrained(tmp_path, steps=1)
    (shards,) = (path.parent for path in project.workdir.glob("store/preprocess/*/train-00000.idx"))
    tokenizer = load_tokenizer(project.model("bert"))
    stream = TokenStream(shard_prefixes(shards, "train"))
    rows = MaskedRows(stream, tokenizer, 128, 0.15, None, [0])
    batch = rows.collate([3] * 1000, range(1000)).tensors
    original = np.array([tokenizer.cls_id, *stream.read(3 * 126, 126), tokenizer.sep_id])
    positions, labels = batch["positions"], batch["labels"].view(1000, 19)
    assert np.array_equal(labels, original[positions])
    assert not set(labels.flatten().tolist()) & tokenizer.special_ids
    shown = batch["input_ids"].gather(1, positions)
    assert (shown == tokenizer.mask_id).float().mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == labels).float().mean() == pytest.approx(0.1, abs=0.01)
    assert np.array_equal(
        batch["input_ids"].scatter(1, positions, labels), np.tile(original, (1000, 1))
    )
    assert len({frozenset(row) for row in positions.tolist()}) == 1000
    assert torch.equal(rows.collate([3], [7]).tensors["input_ids"][0], batch["input_ids"][7])


def test_every_optimizer_lowers_the_held_out_loss(tmp_path):
    (tmp_path / "own.py").write_text("import torch\nclass Own(torch.optim.RMSprop): pass\n")
    rates = {"adamw": 0.02, "sgd": 1, "sgd-momentum": 0.3, "lamb": 0.1, "adafactor": 0.02}
    bundles = {kind: {"optimizer": kind, "learning_rate": rate} for kind, rate in rates.items()}
    bundles["own"] = {
        "optimizer": {"kind": "own.py:Own", "options": {"alpha": 0.9}},
        "learning_rate": 0.02,
    }
    found = results(pretrained(tmp_path, steps=20, matrix={"optimizer": bundles}))
    assert len({result["initial_loss"] for result in found}) == 1
    losses = {result["scores"][0]["value"] for result in found}
    assert len(losses) == 6
    assert max(losses) < found[0]["initial_loss"] - 0.8


def test_a_lamb_step_is_as_long_as_the_rate_times_the_weights():
    weight = torch.nn.Parameter(torch.tensor([3.0, 4.0]))
    weight.grad = torch.tensor([100.0, -0.01])
    Lamb([{"params": [weight]}], 0.1, (0.9, 0.999), 1e-12).step()
    torch.testing.assert_close(weight.data, torch.tensor([3 - 0.5**1.5, 4 + 0.5**1.5]))


def test_each_budget_gives_its_steps(tmp_path):
    budgets = {
        "tokens": {"tokens": 1000},
        "epochs": {"epochs": 0.5},
        "hours": {"hours": 0.2 / 3600},
    }
    project = pretrained(tmp_path, steps=None, matrix={"budget": budgets})
    found = {
        name: manifest["result"]
        for manifest in project.manifests("pretrain").values()
        for name in budgets
        if manifest["settings"][name]
    }
    assert (found["tokens"]["steps"], found["tokens"]["tokens"]) == (4, 4 * 8 * 32)
    rows = found["epochs"]["corpora"][0]["train"]["tokens"] // 30
    assert found["epochs"]["steps"] == -(-rows // 16)
    assert found["hours"]["tokens"] == found["hours"]["steps"] * 8 * 32 > 0


def test_accumulation_changes_only_rounding(tmp_path):
    model = tiny_bert()["model"] | {"dropout": 0}
    losses = []
    for size in (8, 3):
        project = Project(
            tmp_path / str(size), pretrain={"bert": tiny_bert(model=model, learning_rate=0.02)}
        )
        project.run(micro_batch_size=size)
        losses.append(float(project.rows()[0]["value"]))
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_trains_like_full(tmp_path, precision):
    project = pretrained(tmp_path, learning_rate=0.01, matrix={"precision": ["fp32", precision]})
    full, half = (float(row["value"]) for row in project.rows())
    assert full != half
    assert half == pytest.approx(full, abs=0.03)


def test_continuing_starts_at_the_checkpoints_loss(tmp_path):
    more = tiny_bert(model={"checkpoint": "bert"}, tokenizer=None)
    project = Project(tmp_path, pretrain={"bert": tiny_bert(learning_rate=0.02), "more": more})
    project.run()
    (first,), (second,) = project.rows(entry="bert"), project.rows(entry="more")
    initial = project.manifests()[second["key"]]["result"]["initial_loss"]
    assert initial == pytest.approx(float(first["value"]), abs=1e-6)


def test_the_grid_is_selected_by_held_out_loss_and_divergence_passes_down(tmp_path):
    project = Project(
        tmp_path,
        pretrain={
            "bert": tiny_bert(grid={"learning_rate": [1e-5, 0.02, 1e12]}),
            "broken": tiny_bert(learning_rate=1e12),
        },
        finetune={"glue": tiny_glue(models=["bert", "broken"])},
    )
    project.run()
    assert [(row["status"], row["selected"]) for row in project.rows(entry="bert")] == [
        ("ok", "False"), ("ok", "True"), ("diverged", "False"),
    ]  # fmt: skip
    assert project.model("bert").resolve().parent.name == project.rows(entry="bert")[1]["key"]
    assert {row["model"]: row["status"] for row in project.rows(entry="glue")} == {
        "bert": "ok",
        "broken": "diverged",
    }
    assert not project.plan().todo


def test_plain_transformers_loads_each_saved_model_and_gives_the_same_outputs(tmp_path):
    kinds = {
        "post": {},
        "pre": {"model.layer_norm": "pre"},
        "roberta": {"model.type": "roberta", "tokenizer": {"train": "bpe", "vocab_size": 300}},
        "distilbert": {"model.type": "distilbert"},
    }
    project = Project(
        tmp_path,
        pretrain={"bert": tiny_bert(matrix={"kind": kinds})},
        finetune={"glue": tiny_glue()},
    )
    project.run()
    folders = sorted(map(str, project.model("").iterdir()))
    assert len(folders) == 8
    command = [sys.executable, "-c", LOAD_WITHOUT_MAKELM, *folders]
    outputs = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    for folder, (ids, states) in outputs.items():
        name, ids = folder.rpartition("/")[2], torch.tensor(ids)
        assert (
            ids[0].tolist()
            == load_tokenizer(project.model(name)).backend.encode("the cat likes apples").ids
        )
        tuned = name.startswith("glue")
        auto_class = AutoModelForSequenceClassification if tuned else AutoModelForMaskedLM
        model, report = auto_class.from_pretrained(folder, output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        if name.endswith(("pre", "post")):
            ours = encode_at(model.base_model, torch.arange(ids.shape[1])[None], ids)
            torch.testing.assert_close(ours, torch.tensor(states))
        if tuned:
            torch.testing.assert_close(
                Classifier(model)({"input_ids": ids, "attention_mask": torch.ones_like(ids)})[
                    "logits"
                ],
                model(ids).logits,
            )


def test_training_still_gives_the_losses_that_stored_results_have(tmp_path):
    """If this fails on purpose, raise the versions of the kinds `mlm` and `glue_trial`."""
    project = Project(
        tmp_path,
        pretrain={"bert": tiny_bert(learning_rate=0.01)},
        finetune={"glue": tiny_glue(tasks=["stsb"], learning_rate=0.01)},
    )
    project.run()
    assert float(project.rows(entry="bert")[0]["value"]) == pytest.approx(4.56058, abs=2e-4)
    (path,) = project.workdir.glob("store/finetune/*/examples-validation.jsonl")
    assert json.loads(path.read_text().splitlines()[0])["prediction"] == pytest.approx(
        0.06299, abs=2e-4
    )
