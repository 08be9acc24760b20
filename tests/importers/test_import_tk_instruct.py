"""Beaker specs for Tk-Instruct."""

import pytest
from support.imports import assert_has, imported

from makelm.errors import UserError

SCRIPTED = """
  - name: small t5
    resources: {gpuCount: 2}
    envVars: [{name: MODEL, value: google/flan-t5-base}, {name: NCCL_DEBUG, value: INFO}]
    command: [/bin/bash, -c]
    arguments:
      - cd /code && python src/run_s2s.py --do_predict --model_name_or_path $MODEL
        --task_dir /ni/tasks --data_dir /ni/held_out --learning_rate 1 --num_beams 4
"""
LAST = "    result: {path: /results}\n"


def tuned(folder, *flags):
    added = "".join(f"\n      - {flag}" for flag in flags)
    result = imported(folder, "experiment.yaml", "--report_to=wandb", f"--report_to=wandb{added}")
    return result.study["finetune"]["small_t5"], result


def test_flags_and_defaults_reach_the_study(tmp_path):
    entry, result = tuned(tmp_path)
    assert_has(
        entry, models=["hf://google-t5/t5-small"], track="xlingual", splits="absent",
        batch_size=24, epochs=3, learning_rate=3e-4, weight_decay=0, precision="bf16", seeds=[42],
        schedule={"kind": "linear", "warmup_fraction": 0.1}, max_source_length=1024,
        max_target_length=32, max_new_tokens=31, max_instances_per_task=None,
        encoding={
            "add_task_name": False, "add_task_definition": True, "num_pos_examples": 0,
            "num_neg_examples": 1, "add_explanation": True, "tk_instruct": False,
        },
    )  # fmt: skip
    assert result.profile["resources"]["finetune.small_t5"] == {
        "gpus": 2, "micro_batch_size": 4, "engine": "zero3", "offload": True, "threads": 6,
        "memory": "65536MB",
    }  # fmt: skip
    assert result.study["tracking"] == {"wandb": {"project": "tuning", "mode": "online"}}
    assert not result.section("Not carried, and may")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--lr_scheduler_type=constant"], {"schedule": {"kind": "constant", "warmup_steps": 0}}),
        (
            ["--lr_scheduler_type=constant_with_warmup", "--warmup_steps=9"],
            {"schedule": {"kind": "constant", "warmup_steps": 9}},
        ),
        (["--max_steps=50", "--num_train_epochs=2"], {"steps": 50, "epochs": "absent"}),
        (["--max_steps", "-1"], {"steps": "absent", "epochs": 3}),
        (["--bf16", "False"], {"precision": "fp32"}),
        (["--max_num_instances_per_task=7"], {"max_instances_per_task": 7}),
        (["--model_revision=v1"], {"models": ["hf://google-t5/t5-small@v1"]}),
        (["--adafactor"], {"optimizer": {"kind": "adafactor"}}),
    ],
)
def test_flags_mean_what_they_mean_to_the_trainer(tmp_path, flags, expected):
    assert_has(tuned(tmp_path, *flags)[0], **expected)


def test_a_second_task_in_a_shell_that_only_predicts(tmp_path):
    result = imported(tmp_path, "experiment.yaml", LAST, LAST + SCRIPTED)
    entry = result.study["evaluate"]["small_t5_2"]
    assert_has(entry, models=["hf://google/flan-t5-base"], dataset="ni_2", learning_rate="absent")
    assert "(was /ni/held_out)" in entry["splits"]
    assert result.profile["resources"]["evaluate.small_t5_2"] == {"gpus": 2, "micro_batch_size": 8}
    assert result.profile["env"] == {"NCCL_DEBUG": "WARN"}
    assert "`--num_beams`" in result.section("Not carried, and may")
    assert "`--learning_rate`" in result.section("Not carried, with no effect")


def test_a_hosts_folder_is_followed_through_its_mount(tmp_path):
    (tmp_path / "tasks").mkdir()
    edits = ("{beaker: someone/instructions}", f"{{hostPath: {tmp_path}}}")
    result = imported(tmp_path, "experiment.yaml", *edits)
    assert result.study["datasets"] == {"ni": {"path": str(tmp_path)}}


def test_a_deepspeed_file_in_the_checkout_beats_its_name(tmp_path):
    (tmp_path / "checkout/ds_configs").mkdir(parents=True)
    config = '{"zero_optimization": {"stage": 1}, "gradient_clipping": "auto"}'
    (tmp_path / "checkout/ds_configs/stage3.config").write_text(config)
    resources = tuned(tmp_path)[1].profile["resources"]["finetune.small_t5"]
    assert_has(resources, engine="zero1", offload="absent")


def test_the_launchers_gpus_decide_the_batch(tmp_path):
    result = imported(tmp_path, "experiment.yaml", "--master_port=29501", "--num_gpus, 1")
    assert result.study["finetune"]["small_t5"]["batch_size"] == 12


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("--master_port=29501", "--num_gpus=4", "needs 4 GPUs, and the task asks for 2"),
        ("run_s2s.py", "run_gpt3.py", "no command runs run_s2s.py"),
        ("--bf16", "--bf16=maybe", "experiment.yaml:26: --bf16: 'maybe' is neither"),
        ("--bf16", "--lr_scheduler_type=inverse_sqrt", "can't be imported"),
        ("--task_dir=/mnt/ni/tasks", "--bf16", "--task_dir is missing"),
    ],
)
def test_bad_specs_are_refused(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        imported(tmp_path, "experiment.yaml", old, new)
