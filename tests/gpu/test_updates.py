"""What an update does on a GPU: it never waits, is one graph, and counts what fp16 skips."""

import logging
from unittest import mock

import pytest
import torch
import transformers
from support.gpus import assert_within_rounding, never_waiting, on_gpu

from makelm.benchmarks.glue.classification import Classifier
from makelm.models.fast_paths import _TAKE_ADDITIVE_MASKS
from makelm.store.time_limits import RESTART
from makelm.training.engine import Engine
from makelm.training.gpu import compiling

pytestmark = pytest.mark.gpu
ADAMW = {"kind": "adamw", "eps": 1e-4}


def watching_updates(watch):
    update = Engine.update

    def watched(*arguments):
        with watch():
            return update(*arguments)

    return mock.patch.object(Engine, "update", watched)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_adamw_update_never_waits_for_the_device(on_cpu, tmp_path, precision):
    trainings = [case for case in on_cpu.values() if "optimizer" in case.step.settings]
    assert len(trainings) >= 10
    for number, case in enumerate(trainings):
        settings = {"precision": precision, "optimizer": ADAMW, "clip_grad_norm": 1.0}
        with watching_updates(never_waiting):
            on_gpu(case, tmp_path / str(number), settings, micro_batch_size=3).run_here()


@pytest.mark.parametrize("model_type", sorted(_TAKE_ADDITIVE_MASKS - {"t5", "mt5"}))
def test_stock_encoders_classify_padded_rows_without_waiting(model_type):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=30, initializer_range=0.5, **sizes
    )
    classifier = Classifier(transformers.AutoModelForSequenceClassification.from_config(config))
    batch = {
        "input_ids": torch.tensor([[5, 6, 7, 8], [9, 10, 11, 12]]),
        "attention_mask": torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]]),
    }
    expected = classifier.eval()(batch)["logits"]
    classifier, batch = classifier.cuda(), {name: one.cuda() for name, one in batch.items()}
    with never_waiting():
        logits = classifier(batch)["logits"]
    torch.testing.assert_close(logits.cpu(), expected, atol=1e-3, rtol=1e-3)


def test_waiting_is_noticed():
    with pytest.raises(RuntimeError, match="synchronizing"), never_waiting():
        float(torch.ones((), device="cuda"))


@pytest.mark.parametrize("entry", [("gpt", "clm"), ("llama", "clm"), ("bert", "mlm")])
def test_a_compiled_update_is_one_graph_and_agrees(on_cpu, tmp_path, entry):
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        name = "inductor" if compiling.can_compile() else "eager"
        return torch._dynamo.lookup_backend(name)(graph, inputs)

    compiling.can_compile()
    with mock.patch.object(torch, "compile", lambda model, **_: real(model, backend=backend)):
        case = on_gpu(on_cpu[entry], tmp_path, compile=True).run_here()
    assert len(graphs) == 1
    assert_within_rounding(case, on_cpu[entry])


def test_compiled_dropout_in_recomputed_layers_resumes_bit_for_bit(on_cpu, tmp_path):
    reference, real = on_cpu["gpt", "clm"], torch.compile
    backend = "inductor" if compiling.can_compile() else "aot_eager"
    settings = {"precision": "fp32", "model": reference.step.settings["model"] | {"dropout": 0.1}}
    resources = {"compile": True, "activation_checkpointing": True, "deterministic": True}
    unbroken, resumed = (on_gpu(reference, tmp_path / name, settings, **resources) for name in "ab")
    with mock.patch.object(torch, "compile", lambda model, **_: real(model, backend=backend)):
        unbroken.run_here()
        resumed.run_here(pause_after=1).run_here()
    assert resumed.manifest.outputs == unbroken.manifest.outputs
    assert unbroken.losses() != pytest.approx(reference.losses(), abs=1e-4)


@pytest.mark.parametrize(
    ("steps", "resources", "compiled"),
    [(3, {}, False), (10**6, {}, True), (10**6, {"compile": False}, False)],
)
def test_long_pretraining_is_compiled_unless_told_not_to(
    on_cpu, tmp_path, steps, resources, compiled
):
    case = on_gpu(on_cpu["gpt", "clm"], tmp_path, {"steps": steps}, **resources)
    with (
        mock.patch.object(compiling, "can_compile", lambda: True),
        mock.patch.object(torch, "compile", side_effect=lambda model, **_: model) as compiler,
    ):
        case.run_here(pause_after=1)
    assert compiler.called == compiled


def test_compiling_that_nobody_asked_for_cannot_fail_the_step(on_cpu, tmp_path, caplog):
    def broken(graph, inputs):
        raise RuntimeError("no kernel image")

    real, case = torch.compile, on_gpu(on_cpu["gpt", "clm"], tmp_path)
    with (
        mock.patch("makelm.training.pretraining.is_worth_compiling", lambda *_: True),
        mock.patch.object(torch, "compile", lambda model, **_: real(model, backend=broken)),
    ):
        assert [case.work_here(), case.work_here()] == [RESTART, 0]
    assert "goes on uncompiled" in caplog.text
    assert_within_rounding(case, on_cpu["gpt", "clm"])


def test_updates_that_fp16_skips_are_counted_across_a_restart(on_cpu, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    scaler = torch.amp.GradScaler

    def too_high(*arguments, **options):
        return scaler(*arguments, **options, init_scale=2.0**40, backoff_factor=2.0**-16)

    case = on_gpu(on_cpu["gpt", "clm"], tmp_path, {"precision": "fp16", "steps": 5})
    with mock.patch.object(torch.amp, "GradScaler", too_high):
        case.run_here(pause_after=1).run_here()
    # The scale is 2**40, then 2**24, and from then on 2**8.
    assert case.manifest.measurements["skipped_updates"] == 2
    assert case.manifest.result["warnings"] == [
        "fp16 skipped 2 of 5 updates, whose gradients overflowed."
    ]
    assert "fp16 skipped 2 of 5 updates" in caplog.text


def test_fp16_agrees_with_the_cpu(on_cpu, tmp_path):
    for entry in [("gpt", "clm"), ("bert", "mlm"), ("packed", "sft_trial")]:
        case = on_gpu(on_cpu[entry], tmp_path / entry[0], {"precision": "fp16"}).run_here()
        assert case.manifest.measurements["skipped_updates"] == 0
        assert_within_rounding(case, on_cpu[entry])


def test_packed_rows_use_variable_length_attention(on_cpu, tmp_path):
    from torch.nn.attention import varlen

    with mock.patch.object(varlen, "varlen_attn", side_effect=varlen.varlen_attn) as kernel:
        case = on_gpu(on_cpu["packed", "sft_trial"], tmp_path).run_here()
    assert kernel.call_count >= 6
    assert_within_rounding(case, on_cpu["packed", "sft_trial"])


def kernel_switches(case):
    """As they stood in training, and in scoring."""
    seen, on_device = {}, Engine._on_device

    def noted(engine, batch):
        cuda = torch.backends.cuda
        seen[torch.is_grad_enabled()] = {
            "tf32": cuda.matmul.allow_tf32,
            "cudnn": cuda.cudnn_sdp_enabled(),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
        }
        return on_device(engine, batch)

    with mock.patch.object(Engine, "_on_device", noted):
        case.run_here()
    return [{name for name, is_on in seen[trains].items() if is_on} for trains in (True, False)]


def test_kernels_are_chosen_by_the_work(on_cpu, tmp_path):
    gpt, glue = on_cpu["gpt", "clm"], on_cpu["glue", "glue_trial"]
    hopper = {"cudnn"} if torch.cuda.get_device_capability()[0] >= 9 else set()
    exact = on_gpu(gpt, tmp_path / "fp32", {"precision": "fp32"}, tf32=True)
    assert kernel_switches(exact) == [{"tf32"} | hopper, set()]
    assert kernel_switches(on_gpu(glue, tmp_path / "varying")) == [set(), set()]
    repeatable = on_gpu(gpt, tmp_path / "deterministic", deterministic=True)
    assert kernel_switches(repeatable) == [{"deterministic"}] * 2
    assert not torch.are_deterministic_algorithms_enabled()
