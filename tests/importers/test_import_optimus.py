"""Philly jobs for Optimus."""

import pytest
from support.imports import assert_has, imported

from makelm.errors import UserError

PRETRAINING = ("vae_training.py", "vae_pretraining_phdist_beta.py")


def test_flags_and_defaults_reach_the_study(tmp_path):
    result = imported(tmp_path, "philly.json")
    assert_has(
        result.study["pretrain"]["optimus"], batch_size=40, epochs=1, learning_rate=5e-5,
        weight_decay=0, precision="fp16", length_weighting=True, seeds=[42],
        schedule={"kind": "linear", "warmup_steps": 0},
        kl={"beta": 0.5, "cycles": 1, "ratio_zero": 0.25, "ratio_increase": 0.25, "free_bits": 3},
        model={
            "encoder": "hf://google-bert/bert-base-cased", "decoder": "hf://openai-community/gpt2",
            "latent_size": 32, "injection": "memory",
        },
    )  # fmt: skip
    assert_has(result.study["datasets"]["Snli_train"], documents="lines", max_words=100)
    assert_has(result.study["evaluate"]["latent"], dataset="Snli_eval", models=["optimus"])
    assert result.profile["resources"]["pretrain"] == {
        "gpus": 4,
        "micro_batch_size": 5,
        "threads": 3,
    }
    assert result.profile["env"] == {"NCCL_DEBUG": "WARN"}


@pytest.mark.parametrize(("flag", "beta"), [("--use_beta_schedule", 0.5), ("", 0)])
def test_pretraining_raises_beta_only_with_its_schedule(tmp_path, flag, beta):
    result = imported(tmp_path, "philly.json", *PRETRAINING, "--fp16", flag)
    assert_has(result.study["pretrain"]["optimus"]["kl"], beta=beta, cycles=10)
    assert ("`kl.beta` is 0" in result.section("Different")) == (not beta)
    assert_has(result.study["datasets"]["Snli_train"], documents="sentences", max_words=63)


def test_more_gpus_than_a_node_has_take_a_cluster(tmp_path):
    result = imported(tmp_path, "philly.json", '"MinGPUs": 4', '"MinGPUs": 32')
    assert_has(result.profile["resources"]["pretrain"], nodes=4, gpus=8)
    assert result.study["pretrain"]["optimus"]["batch_size"] == 320
    assert "executor: slurm" in (result.folder / "profile" / "config.yaml").read_text()


def test_other_starts_and_budgets(tmp_path):
    flags = "--use_random_weight --max_steps 70 --num_train_epochs 2"
    entry = imported(tmp_path, "philly.json", "--fp16", flags).study["pretrain"]["optimus"]
    assert_has(entry, steps=70, epochs="absent", decoder_tokenizer="hf://openai-community/gpt2")
    assert_has(entry["model"], size="base", encoder="absent")
    result = imported(tmp_path, "philly.json", "--fp16", "--use_pretrained_model")
    assert list(result.study["pretrain"]["optimus"]["model"]) == ["checkpoint"]


def test_a_lost_checkpoint_is_asked_for_with_a_name_that_a_study_accepts(tmp_path):
    result = imported(tmp_path, "philly.json", "--fp16", "--decoder_model_name_or_path /old/gpt")
    assert "usually hf://openai-community/gpt2 (was /old/gpt)" in result.section("To fill in")


def test_scoring_alone_trains_nothing(tmp_path):
    result = imported(tmp_path, "philly.json", "--do_train", "")
    assert "pretrain" not in result.study and list(result.study["datasets"]) == ["Snli_eval"]
    assert "`--beta`" in result.section("Not carried, with no effect")
    assert not result.section("Not carried, and may")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("run_lm_vae_training", "run_glue", "philly.json:4: ConfigFile: the job runs run_glue.py"),
        ("--fp16", "--ratio_zero 0.9", "leaves 0.1 of the cycle"),
        ("--fp16", "--latent_as_gpt_memory 0", "never get the latent"),
        ("--fp16", "--decoder_model_type roberta", "'roberta' can't be imported"),
        ("--fp16", "'open", "a quote is never closed"),
        ("--beta 0.5", "--beta 0.5 1", "--beta: it takes one value, and has 2"),
    ],
)
def test_bad_jobs_are_refused(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        imported(tmp_path, "philly.json", old, new)
