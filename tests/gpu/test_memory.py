"""Running out of a GPU's memory, whose size only the simulation can set to suit a tiny model."""

import gc
import json

import pytest
import torch
from safetensors.torch import load_file
from support.gpt import tiny_gpt
from support.gpus import assert_within_rounding, on_gpu
from support.ranks import environment
from support.studies import Project

from makelm.errors import UserError
from makelm.training.engine import Engine

pytestmark = pytest.mark.gpu


@pytest.fixture
def leave_free(simcuda, monkeypatch):
    def limit(num_bytes):
        gc.collect()
        monkeypatch.setattr(simcuda.memory, "total", simcuda.memory.allocated() + int(num_bytes))

    return limit


def peak_of(case):
    gc.collect()
    before = torch.cuda.memory_allocated()
    return case.run_here().manifest.measurements["peak_gpu_memory_bytes"] - before


def test_training_halves_its_micro_batch_and_goes_on(on_cpu, tmp_path, leave_free, caplog):
    settings = {
        "batch_size": 16,
        "model": on_cpu["gpt", "clm"].step.settings["model"] | {"dropout": 0.1},
    }
    asked = on_gpu(on_cpu["gpt", "clm"], tmp_path / "asked", settings, micro_batch_size=4)
    leave_free(1.2 * peak_of(asked))
    case = on_gpu(on_cpu["gpt", "clm"], tmp_path / "found", settings)
    case.run_here(pause_after=1).run_here()
    # The second job starts from the size that the first one found.
    assert [message.partition(": ")[2] for message in caplog.messages if "memory" in message] == [
        f"the GPU ran out of memory with {rows} examples at a time; going on with "
        f"micro_batch_size {rows // 2}"
        for rows in (16, 8)
    ]
    assert case.manifest.measurements["micro_batch_size"] == 4
    assert case.manifest.outputs == asked.manifest.outputs


@pytest.mark.parametrize(
    "entry", [("latent", "vae_score"), ("rescored", "glue_score"), ("untuned", "sft_answers")]
)
def test_scoring_and_generation_go_on_with_fewer_rows(on_cpu, tmp_path, leave_free, caplog, entry):
    settings = {"precision": "fp32"}
    peak = peak_of(on_gpu(on_cpu[entry], tmp_path / "roomy", settings))
    one = peak_of(on_gpu(on_cpu[entry], tmp_path / "one", settings, micro_batch_size=1))
    case = on_gpu(on_cpu[entry], tmp_path / "tight", settings)
    leave_free((peak + one) / 2)
    with pytest.MonkeyPatch.context() as patch:
        # As if another program held most of the card.
        patch.setattr("makelm.training.instructions.answering.usable_bytes", lambda _: 2**36)
        case.run_here()
    assert "ran out of memory" in caplog.text
    assert_within_rounding(case, on_cpu[entry])


def test_generation_batches_are_sized_to_the_card(on_cpu, tmp_path, leave_free, caplog):
    reference, settings = on_cpu["untuned", "sft_answers"], {"precision": "fp32"}
    one = peak_of(on_gpu(reference, tmp_path / "one", settings, micro_batch_size=1))
    assert peak_of(on_gpu(reference, tmp_path / "roomy", settings)) > 1.5 * one
    leave_free(1.5 * one)
    assert_within_rounding(on_gpu(reference, tmp_path / "tight", settings).run_here(), reference)
    assert "ran out of memory" not in caplog.text


@pytest.mark.parametrize(
    ("times_weights", "message"),
    [
        (0.9, r"weights alone take 184 kB\. The job has .* no micro-batch size can fit: use 'eng"),
        (3.5, r"weights alone take 184 kB, and 735 kB with their gradients and the optimizer's"),
        (6, r"out of memory with one example at a time\. .*'activation_checkpointing: true'"),
    ],
)
def test_what_no_micro_batch_can_mend_is_said(on_cpu, tmp_path, leave_free, times_weights, message):
    leave_free(times_weights * 4 * on_cpu["gpt", "clm"].manifest.result["parameters"])
    with pytest.raises(UserError, match=message):
        on_gpu(on_cpu["gpt", "clm"], tmp_path, {"sequence_length": 256}).run_here()


@pytest.mark.parametrize("entry", [("adapted", "sft_trial"), ("perplexity", "lm")])
def test_frozen_and_scored_matrices_have_the_compute_type(on_cpu, tmp_path, monkeypatch, entry):
    types, forward = {}, Engine._forward

    def noted(engine, batch):
        types.update({name: one.dtype for name, one in engine.objective.named_parameters()})
        return forward(engine, batch)

    monkeypatch.setattr(Engine, "_forward", noted)
    on_gpu(on_cpu[entry], tmp_path, {"precision": "bf16"}).run_here()
    rounded = {name for name, dtype in types.items() if dtype == torch.bfloat16}
    assert len(rounded) == 8  # Two layers with four matrices each.
    assert not [name for name in rounded if "lora" in name or "wte" in name or "bias" in name]


def test_frozen_weights_are_saved_as_they_came(on_cpu, tmp_path):
    case = on_gpu(on_cpu["glue", "glue_trial"], tmp_path, {"freeze_encoder": True}).run_here()
    start, tuned = (
        load_file(one.folder / "model" / "model.safetensors")
        for one in (on_cpu["bert", "mlm"], case)
    )
    shared = [name for name in start if name in tuned]
    assert len(shared) > 30
    for name in shared:
        assert torch.equal(start[name], tuned[name]), name


@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_several_ranks_start_again_with_half_the_micro_batch(simcuda, tmp_path, engine):
    """Through `makelm run`, since the job's script is what starts them again."""
    entry = tiny_gpt({"dropout": 0}, batch_size=64, sequence_length=128, steps=2, precision="fp32")
    entry |= {"optimizer": {"kind": "adamw", "eps": 1e-4}, "max_eval_examples": 2}
    reference, project = (Project(tmp_path / name, pretrain={"gpt": entry}) for name in "ab")
    reference.run()
    profile = tmp_path / "profile"
    profile.mkdir()
    (profile / "config.yaml").write_text("cores: 2\n")
    deepspeed = tmp_path / "buckets.json"
    deepspeed.write_text(json.dumps({"zero_optimization": {"reduce_bucket_size": 10_000}}))
    resources = {"gpus": 2, "engine": engine}
    resources |= {"deepspeed_config": str(deepspeed)} if engine != "ddp" else {}
    settings = {"gpu_groups": "auto", "resources": {"pretrain": resources}}
    (profile / "makelm.yaml").write_text(json.dumps(settings))
    variables = environment(
        SIMCUDA_CARDS="2", SIMCUDA_MEMORY="20000000", MAKELM_CARD_LOCKS=str(tmp_path / "cards")
    )
    done = project.makelm("run", "--profile", profile, env=variables)
    assert (
        "with 32 examples at a time; going on with micro_batch_size 16" in done.stdout + done.stderr
    )
    (ours,), (theirs,) = (one.manifests("pretrain").values() for one in (project, reference))
    assert ours["measurements"]["micro_batch_size"] == 16
    assert ours["result"]["scores"][0]["value"] == pytest.approx(
        theirs["result"]["scores"][0]["value"], abs=1e-4
    )
