"""Snakemake has the release's rules, though the step types now make them."""

import subprocess
import sys

from support.studies import ROOT

from makelm.planning.step_types import rules_of, step_types
from makelm.planning.steps import STAGES

LOCAL = {
    "download_url", "download_dataset", "download_model", "download_metric", "copy_tokenizer",
    "prepare_task", "select_best", "write_submission", "write_report",
}  # fmt: skip
SUBMITTED = {
    "train_tokenizer", "tokenize_pieces", "merge_shards", "check_megatron", "pretrain_model",
    "finetune_glue", "finetune_ni", "finetune_sft", "evaluate_glue", "generate_answers",
    "evaluate_ni", "evaluate_sft", "score_sft", "evaluate_lm", "evaluate_vae", "find_contamination",
}  # fmt: skip


def test_snakemake_lists_the_released_rules_and_each_step_type_s(tmp_path):
    command = [sys.executable, "-m", "snakemake", "--list-rules", "--config", f"workdir={tmp_path}"]
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    own = {one.rule for one in step_types().values()}
    assert set(listed.split()) >= {"all", "run_job", *LOCAL, *SUBMITTED, *own}


def test_light_rules_stay_on_the_login_node():
    rules = {name: is_local for stage in STAGES for name, is_local in rules_of(stage).items()}
    assert all(rules[name] for name in LOCAL)
    assert not any(rules[name] for name in SUBMITTED)
    assert all(rules[one.rule] == one.light for one in step_types().values())
