"""Adapters through whole studies: what stays frozen, and what plain peft makes of the files."""

import json
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from safetensors.torch import load_file
from support.instructions import DATASETS, scored_sft, tiny_sft
from support.studies import Project, tiny_bert, tiny_glue
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM
from transformers import AutoModelForSequenceClassification as AutoClassifier

from makelm.errors import UserError
from makelm.models.folders import load_model
from makelm.models.text_models import load_text_model, model_input
from makelm.training.instructions import tuning

ARMS = {
    "all_weights": {},
    "lora": {"method": "lora"},
    "merged": {"method": "lora", "lora.merge": True},
    "p_tuning": {"method": "p_tuning"},
}
IDS = torch.tensor([[7, 30, 41, 8, 99]])


@pytest.fixture(scope="module", params=["t5-v1.1", "gpt2"])
def tuned(request, tmp_path_factory, model_folder):
    """The project, the starting model's folder, and each arm's weights as training left them."""
    base, trained = model_folder(request.param), []
    entry = tiny_sft(
        models=[base], matrix={"arm": ARMS}, early_stopping=False, weight_decay=0.1,
        lora={"rank": 2}, p_tuning={"virtual_tokens": 3, "hidden_size": 8},
    )  # fmt: skip
    project = Project(
        tmp_path_factory.mktemp("methods"), datasets=DATASETS, finetune={"own": entry},
        evaluate={"again": scored_sft(models=["own"]), "untuned": scored_sft(models=[base])},
    )  # fmt: skip
    save = tuning.save_tuned

    def keep(context, model, weights, *arguments, **options):
        trained.append({name: value.clone() for name, value in weights.items()})
        return save(context, model, weights, *arguments, **options)

    with mock.patch.object(tuning, "save_tuned", keep):
        project.run()
    return project, Path(base), dict(zip(ARMS, trained, strict=True))


def plain(folder):
    is_t5 = json.loads((folder / "config.json").read_text())["model_type"] == "t5"
    return (AutoModelForSeq2SeqLM if is_t5 else AutoModelForCausalLM).from_pretrained(folder)


def logits(model, **inputs):
    decoder = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model.eval()(**inputs, **decoder).logits[:, -IDS.shape[1] :]


@pytest.mark.parametrize("arm", ARMS)
def test_only_all_weights_changes_the_base(tuned, arm):
    _, base, trained = tuned
    weights = {name.replace(".base_layer", ""): value for name, value in trained[arm].items()}
    same = [value.equal(weights[name]) for name, value in plain(base).state_dict().items()]
    assert set(same) == {arm != "all_weights"}


@pytest.mark.parametrize("arm", ARMS)
def test_a_saved_model_has_the_loss_that_training_measured(tuned, arm):
    project, _, _ = tuned
    measured, again, untuned = (
        float(project.rows(metric="loss", **where)[0]["value"])
        for where in (
            {"entry": "own", "arm": arm},
            {"entry": "again", "arm": arm},
            {"entry": "untuned"},
        )
    )
    assert again == pytest.approx(measured, rel=1e-5)
    assert measured != pytest.approx(untuned, rel=1e-4)


@pytest.mark.parametrize("arm", ["lora", "p_tuning"])
def test_plain_peft_loads_the_adapter(tuned, arm):
    project, base, _ = tuned
    folder = project.model(f"own-arm={arm}")
    assert [path.name for path in folder.glob("*.safetensors")] == ["adapter_model.safetensors"]
    ours = load_text_model(folder)
    ids = torch.tensor([ours.codec.with_virtual(IDS[0].tolist())])
    expected = logits(ours.model, **model_input(ours.model, ids))
    assert not torch.allclose(expected, logits(plain(base), input_ids=IDS), atol=1e-3)
    for theirs in (
        peft.PeftModel.from_pretrained(plain(base), folder),
        (
            peft.AutoPeftModelForSeq2SeqLM
            if ours.codec.has_encoder
            else peft.AutoPeftModelForCausalLM
        ).from_pretrained(folder),
    ):
        torch.testing.assert_close(logits(theirs, input_ids=IDS), expected, rtol=1e-4, atol=1e-4)


def test_a_merged_model_is_whole_and_keeps_its_adapter(tuned):
    project, base, _ = tuned
    folder = project.model("own-arm=merged")
    adapted = peft.PeftModel.from_pretrained(plain(base), folder / "adapter")
    torch.testing.assert_close(
        logits(plain(folder), input_ids=IDS), logits(adapted, input_ids=IDS), rtol=1e-4, atol=1e-4
    )


def test_an_adapter_without_its_base_says_so(tuned, tmp_path):
    project, _, _ = tuned
    shutil.copytree(project.model("own-arm=lora"), tmp_path / "copy", ignore=lambda *_: ["base"])
    with pytest.raises(UserError, match=r"is an adapter for .* not at hand"):
        load_text_model(tmp_path / "copy")


def test_lora_for_glue(tmp_path):
    lora = {"method": "lora", "lora": {"rank": 2}, "learning_rate": 1e-2}
    project = Project(
        tmp_path,
        pretrain={"bert": tiny_bert(steps=1)},
        finetune={
            "first": tiny_glue(**lora),
            "next": tiny_glue(models=["first"], tasks=["stsb"], **lora),
        },
        evaluate={
            "again": {
                "benchmark": "glue",
                "dataset": "glue",
                "models": ["first"],
                "tasks": ["sst2"],
                "max_length": 32,
            }
        },
    )
    project.run()
    folder = project.model("first")
    saved = load_file(folder / "adapter_model.safetensors")
    assert {name.split(".")[-2] for name in saved} == {"lora_A", "lora_B", "classifier", "dense"}
    assert all(value.any() for value in saved.values())
    ours, new = load_model(AutoClassifier, folder)
    theirs = peft.PeftModel.from_pretrained(
        AutoClassifier.from_pretrained(project.model("bert")), folder
    )
    assert not new
    torch.testing.assert_close(ours.eval()(IDS).logits, theirs.eval()(IDS).logits)
    scores = [
        project.rows(entry=entry, metric="accuracy")[0]["value"] for entry in ("first", "again")
    ]
    assert scores[0] == scores[1]
    assert load_model(AutoClassifier, project.model("next"))[0].classifier.out_features == 1
