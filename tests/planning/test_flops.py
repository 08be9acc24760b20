import pytest
import torch
from support.gpt import tiny_gpt, tokenizer_of_size
from torch.utils.flop_counter import FlopCounterMode

from makelm.models.configs import shape_of
from makelm.models.new_models import starting_model
from makelm.objectives.clm.spec import Clm
from makelm.planning.flops import Shape, decoder_flops, peak_tflops


def test_an_update_of_the_reference_job_takes_megatrons_flops():
    per_token = decoder_flops(Shape(12, 768, 3072, 50304), 1024).training(recomputed=True)
    formula = 96 * 4 * 1024 * 12 * 768**2 * (1 + 1024 / (6 * 768) + 50304 / (16 * 12 * 768))
    assert 4 * 1024 * per_token == pytest.approx(formula, rel=1e-12)
    assert 4 * 1024 * per_token == pytest.approx(4.351e12, abs=5e8)


@pytest.mark.parametrize("shape", [{}, {"type": "llama", "heads": 4, "kv_heads": 2}])
def test_the_count_is_that_of_torchs_counter(shape):
    model = starting_model(Clm(**tiny_gpt(shape)), {}, tokenizer_of_size(100), causal=True)
    model.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.randint(100, (3, 32))).logits.sum().backward()
    ours = 3 * 32 * decoder_flops(shape_of(model.config), 32).training()
    # Rotary angles are a small matrix product too.
    assert ours == pytest.approx(counter.get_total_flops(), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "precision", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989),
        ("NVIDIA H100 PCIe", "fp16", 756),
        ("NVIDIA A100-SXM4-40GB", "fp32", 19.5),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bf16", None),
        ("NVIDIA RTX A1000", "bf16", None),
        ("A64FX", "bf16", None),
    ],
)
def test_a_peak_is_known_only_for_a_whole_listed_device(name, precision, peak):
    assert peak_tflops(name, precision) == peak
