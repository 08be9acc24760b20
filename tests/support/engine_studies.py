"""A tiny entry of each objective, without dropout, and what it takes for two runs to agree."""

import pytest
import torch
from safetensors.torch import load_file
from support.gpt import tiny_gpt, tiny_lm
from support.instructions import DATASETS, tiny_model, tiny_ni, tiny_sft
from support.studies import Project, tiny_bert, tiny_glue
from support.vaes import tiny_scoring, tiny_vae, vae_project

# An odd batch gives ranks different numbers of targets. The limit on the norm is always reached.
# Adam's usual eps would blow rounding up to whole steps where a gradient is zero in theory.
TRAINING = {
    "batch_size": 5,
    "steps": 4,
    "learning_rate": 0.02,
    "clip_grad_norm": 0.2,
    "weight_decay": 0.1,
    "optimizer": {"kind": "adamw", "eps": 1e-4},
    "schedule": {"warmup_fraction": 0},
}
_PRETRAINING = TRAINING | {"max_eval_examples": 7, "eval_interval": 3, "holdout_fraction": 0.1}
# From the usual small start, so narrow a model gives all inputs nearly the same output.
_SHAPE = {"layers": 2, "hidden_size": 16, "heads": 2, "dropout": 0, "init_std": 0.2}
_LLAMA = _SHAPE | {"type": "llama", "heads": 4, "kv_heads": 2, "layers": 3}
# Unlike Adam, plain SGD without clipping shows a gradient that is wrong by a factor.
_SGD = {"optimizer": "sgd_momentum", "clip_grad_norm": 0, "learning_rate": 0.3}


def every_objective(folder):
    pretrain = {
        "bert": tiny_bert(model=_SHAPE | {"max_positions": 128}, **_PRETRAINING),
        "gpt": tiny_gpt(_SHAPE, **_PRETRAINING),
        "llama": tiny_gpt(_LLAMA, **_PRETRAINING | _SGD),
        "muon": tiny_gpt(_SHAPE, **_PRETRAINING | {"optimizer": {"kind": "muon", "eps": 1e-4}}),
        "vae": tiny_vae(model=_SHAPE | {"latent_size": 3}, **_PRETRAINING),
    }
    tuning = TRAINING | {"dropout": 0, "max_eval_examples": 11}
    # At a higher rate all predictions become the mean, and their correlation is then noise.
    finetune = {"glue": tiny_glue(tasks=["stsb"], **tuning | {"learning_rate": 0.002})}
    finetune["frozen"] = tiny_glue(freeze_encoder=True, **tuning | {"batch_size": 1})
    evaluate = {"lm": tiny_lm(max_examples=5, window=16), "elbo": tiny_scoring(max_examples=5)}
    return vae_project(folder, pretrain=pretrain, finetune=finetune, evaluate=evaluate)


def instruction_tuning(folder):
    t5, flan, llama, gpt2 = (
        [tiny_model(folder / kind, kind)] for kind in ("t5", "t5-v1.1", "llama", "gpt2")
    )
    tuning = TRAINING | {"dropout": 0}
    lora = {"method": "lora", "lora": {"rank": 3, "dropout": 0}}
    finetune = {
        "t5": tiny_ni(models=t5, **tuning),
        "t5-packed": tiny_sft(models=flan, pack_size=96, **tuning | _SGD),
        "llama-sft": tiny_sft(models=llama, **tuning),
        "gpt2-sft": tiny_sft(models=gpt2, **tuning),
        "lora": tiny_sft(models=t5, **tuning | lora),
        "p-tuning": tiny_sft(models=llama, method="p_tuning", **tuning),
    }
    return Project(folder, datasets=DATASETS, finetune=finetune)


def saved_weights(case):
    return {
        (str(path.relative_to(case.folder)), name): value
        for path in case.folder.rglob("*.safetensors")
        for name, value in load_file(path).items()
    }


def assert_agree(case, reference, tolerance=1e-4, relative=0):
    """The same curve, scores, weights and files."""
    if "optimizer" in case.step.settings:
        assert len(case.losses()) == case.manifest.result["steps"]
        assert case.losses() == pytest.approx(reference.losses(), abs=tolerance, rel=relative)
        assert case.manifest.result["tokens"] == reference.manifest.result["tokens"]
        expected = saved_weights(reference)
        assert expected
        torch.testing.assert_close(saved_weights(case), expected, atol=tolerance, rtol=tolerance)
    assert case.scores() == pytest.approx(reference.scores(), abs=tolerance, rel=tolerance)
    assert case.manifest.outputs.keys() == reference.manifest.outputs.keys()
    for name, listed in reference.manifest.outputs.items():
        if name.endswith("config.json"):
            assert case.manifest.outputs[name] == listed, name
