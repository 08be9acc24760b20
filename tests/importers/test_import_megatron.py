"""PJM scripts for Megatron."""

import pytest
from support.imports import assert_has, imported

from makelm.errors import UserError

SPLIT = "--tensor-model-parallel-size ${TP}"
DEEPSPEED = """cat > ds.json <<END
{"zero_optimization": {"stage": $TP, "offload_optimizer": {"device": "cpu"}},
 "gradient_clipping": 0.5, "optimizer": {"type": "Lamb"}}
END
mpiexec"""


def gpt(folder, *edits):
    result = imported(folder, "job.sh", *edits)
    return result.study["pretrain"]["gpt"], result.profile["resources"]["pretrain"], result


def test_flags_variables_and_defaults_reach_the_study(tmp_path):
    entry, resources, result = gpt(tmp_path)
    assert entry["model"] == {
        "layers": 4, "hidden_size": 256, "heads": 4, "intermediate_size": 1024,
        "max_positions": 256, "vocab_multiple": 256, "init_std": 0.02,
        "config": {"attn_pdrop": 0, "resid_pdrop": 0.1, "embd_pdrop": 0.1},
    }  # fmt: skip
    assert_has(
        entry, corpus=["ja", "en"], corpus_weights=[0.75, 0.25], split=[98, 2], steps=500,
        batch_size=16, sequence_length=128, learning_rate=3e-4, weight_decay=0.01, seeds=[1234],
        precision="bf16", max_eval_examples=1600,
        schedule={"kind": "linear", "warmup_steps": 10, "min_learning_rate": 0},
        optimizer={"kind": "adamw", "betas": [0.9, 0.95], "eps": 1e-8},
    )  # fmt: skip
    assert_has(
        resources, nodes=4, ranks_per_node=2, gpus=0, threads=24, time="1h30m",
        tensor_parallel_size=2, micro_batch_size=2,
    )  # fmt: skip
    assert result.profile["pjm"] == {
        "rscgrp": "large", "group": "ab123456", "limits": {"freq": "2200"}, "statistics": True,
        "variables": {"PJM_LLIO_GFSCACHE": "/vol0005"}, "merge_output": False,
    }  # fmt: skip
    assert result.profile["env"] == {"GLOO_SOCKET_IFNAME": "tofu0"}
    assert "`--seed` = 1234" in result.section("The tool's defaults")
    assert "(was $SCRATCH/en_text_document)" in result.study["datasets"]["en"]["megatron"]


@pytest.mark.parametrize(
    ("launcher", "nodes", "per_node"),
    [
        ("mpiexec python3", 4, 2),
        ("mpirun -n 4 python3", 4, 1),
        ("mpiexec -np $PJM_MPI_PROC python3 -u", 4, 2),
        ("torchrun --nproc-per-node=4", 1, 4),
        ("mpiexec -n $PJM_NODE torchrun --nnodes $PJM_NODE --nproc_per_node 6", 4, 6),
        ("python -m torch.distributed.launch --nnodes 2 --nproc_per_node 3 --use_env", 2, 3),
        ("deepspeed --include a:0,1@b:0,1", 2, 2),
    ],
)
def test_the_launcher_decides_the_default_batch(tmp_path, launcher, nodes, per_node):
    entry, resources, _ = gpt(tmp_path, "mpiexec python3", launcher, " --global-batch-size 16", "")
    assert_has(resources, nodes=nodes, ranks_per_node=per_node)
    # Two samples on each copy of the model, which takes two processes.
    assert entry["batch_size"] == nodes * per_node


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--train-tokens 204800", {"steps": 100}),
        ("--lr 1e-2", {"learning_rate": 1e-2}),
        ("--split '90, 5, 5'", {"split": [90, 5, 5]}),
        ("--split 100,0,0", {"split": "absent", "holdout_fraction": 0.001}),
        ("--optimizer sgd", {"optimizer": {"kind": "sgd_momentum", "momentum": 0.9}}),
        ("--data-path /old/web_text_document $UNSET", {"corpus": ["web"]}),
        ("--data-path 1 $A 3 $B $UNSET", {"corpus_weights": [1, 3]}),
        ("--seed 7 --eval-iters 3", {"seeds": [7], "max_eval_examples": 48}),
    ],
)
def test_further_flags(tmp_path, flags, expected):
    assert_has(gpt(tmp_path, "--no-cuda", f"--no-cuda {flags}")[0], **expected)


def test_a_limit_in_tokens_leaves_the_schedule_its_length(tmp_path):
    entry, _, _ = gpt(tmp_path, "--bf16", "--train-tokens 204800")
    assert entry["schedule"]["decay_steps"] == 500


def test_a_deepspeed_file_that_the_script_writes_is_read(tmp_path):
    edits = ("mpiexec", DEEPSPEED, "--no-cuda", "--deepspeed --deepspeed_config ds.json")
    entry, resources, result = gpt(tmp_path, *edits, SPLIT, "")
    assert_has(resources, engine="zero2", offload=True, gpus=2)
    assert entry["clip_grad_norm"] == 0.5
    assert "ds.json: optimizer.type" in result.section("Not carried, and may")
    _, resources, result = gpt(tmp_path, *edits)
    assert_has(resources, engine="ddp", offload="absent")
    assert "doesn't combine ZeRO" in result.account


@pytest.mark.parametrize("flag", ["--load /old/other", "--eod-mask-loss", "--swiglu", "$MORE"])
def test_what_changes_results_is_set_apart(tmp_path, flag):
    _, _, result = gpt(tmp_path, "--bf16", flag)
    assert f"`{flag.split()[0]}` (line 27)" in result.section("Not carried, and may")


def test_flags_that_a_comment_cut_off_are_named(tmp_path):
    entry, _, result = gpt(tmp_path, "  --attention-dropout 0", "  # --fp16 \\\n  --seed 1")
    assert_has(entry, seeds=[1234], precision="fp32")
    assert "`--seed ...` (line 28)" in result.section("Not carried, and may")


def test_files_that_exist_need_no_filling_in(tmp_path):
    (tmp_path / "checkout").mkdir()
    for name in ("text.bin", "text.idx", "vocab.json"):
        (tmp_path / "checkout" / name).touch()
    edits = ("$DATA --split", "text --split", "/old-cluster/vocab.json", "vocab.json")
    entry, _, result = gpt(tmp_path, *edits)
    assert result.study["datasets"] == {"text": {"megatron": str(tmp_path / "checkout/text")}}
    assert entry["tokenizer"]["vocab_file"] == str(tmp_path / "checkout/vocab.json")
    assert entry["tokenizer"]["merge_file"].startswith("FILL_IN")


def test_directives_after_the_first_command_have_no_effect(tmp_path):
    _, resources, result = gpt(tmp_path, "TP=2", "TP=2\n#PJM -L node=9")
    assert resources["nodes"] == 4
    assert "`#PJM -L node` (line 14): PJM ignores" in result.account


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("TP=2", "TP=3", "job.sh:23: --tensor-model-parallel-size: 8 processes"),
        ("batch-size 16", "batch-size 12", "job.sh:22: --global-batch-size: .* takes 8 samples"),
        ("--lr=3e-4", "--lr $RATE", r"job.sh:21: --lr: the value of \$RATE"),
        ("--lr=3e-4", "--lr fast", "'fast' is no number"),
        ("--lr=3e-4", "", "--lr is missing"),
        ("$((WIDTH / 64))", "5", "--num-attention-heads .* doesn't divide by 5"),
        ("LENGTH:-128", "LENGTH:-512", "--max-position-embeddings .* use 512 or more"),
        ("--bf16", "--bf16 --fp16", "choose one precision"),
        ("--bf16", "--lr-warmup-fraction 0.1", "give one warmup"),
        ("elapse=5400", "elapse=soon", "job.sh:2: #PJM -L elapse: 'soon' is no time limit"),
        ("mpiexec", "torchrun --nnodes 8 --nproc_per_node 1", "needs 8 nodes"),
        ("pretrain_gpt.py", "pretrain_bert.py", "no command runs pretrain_gpt.py"),
        ("TP=2", "TP=2; python pretrain_gpt.py", "lines 13 and 20 may both"),
        ("mpiexec", "[ -d x ] && MODEL+=(--swiglu)\nmpiexec", "job.sh:20: whether this line"),
    ],
)
def test_jobs_that_could_not_run_or_be_read_are_refused(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        gpt(tmp_path, old, new)
