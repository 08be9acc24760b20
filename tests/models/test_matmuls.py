from dataclasses import replace

import pytest
import torch
from support.step_contexts import attempt_context

from makelm.config.resources import Resources
from makelm.models import matmuls
from makelm.models.attention import attention
from makelm.models.matmuls import fast_matmuls, has_fast_matmuls, keeps_every_bit
from makelm.training import engine

ZEN = {"cpu_name": "AMD EPYC", "avx512_bf16": True, "amx_tile": False}


@pytest.mark.parametrize("shape", [(3, 64, 40), (300, 256, 1024), (64, 4100, 96)])
def test_products_and_their_gradients_are_as_exact_as_fp32(shape):
    rows, inner, columns = shape
    torch.manual_seed(0)
    given = torch.randn(2, rows, inner), torch.randn(columns, inner), torch.randn(columns)

    def outputs(dtype):
        leaves = [tensor.to(dtype).requires_grad_() for tensor in given]
        values = torch.nn.functional.linear(*leaves)
        mixed = values.mT @ values
        return values, mixed, *torch.autograd.grad(mixed.square().sum(), leaves)

    with fast_matmuls():
        got = outputs(torch.float32)
    for value, exact in zip(got, outputs(torch.float64), strict=True):
        # Rounding the factors to bf16 would give 2e-3.
        assert (value - exact).norm() < 1e-5 * exact.norm()


def test_the_probe_notices_products_that_round():
    assert keeps_every_bit()
    with torch.autocast("cpu", torch.bfloat16):
        assert not keeps_every_bit()


@pytest.mark.parametrize(
    ("differences", "is_exact", "expected"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"amx_tile": True}, True, False),
        ({"avx512_bf16": False}, True, False),
        ({"cpu_name": "Intel Xeon"}, True, False),
    ],
)
def test_only_cpus_that_never_round_get_them(monkeypatch, differences, is_exact, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: ZEN | differences)
    monkeypatch.setattr(matmuls, "keeps_every_bit", lambda: is_exact)
    assert has_fast_matmuls.__wrapped__() is expected


def test_torchs_setting_is_put_back(monkeypatch):
    monkeypatch.setattr(matmuls, "has_fast_matmuls", lambda: True)
    settings = torch.backends.mkldnn.matmul
    before = settings.fp32_precision
    with pytest.raises(ZeroDivisionError), fast_matmuls():
        assert settings.fp32_precision == "bf16"
        raise ZeroDivisionError
    assert settings.fp32_precision == before
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("compiled", [False, True])
def test_an_engine_takes_and_records_them_unless_it_compiles(monkeypatch, tmp_path, compiled):
    for module in (matmuls, engine):
        monkeypatch.setattr(module, "has_fast_matmuls", lambda: True)
    context = replace(attempt_context(tmp_path, {}), resources=Resources(compile=compiled))
    made = engine.Engine(context, torch.nn.Linear(1, 1), "fp32")
    made._evaluate = lambda *_: [
        {"on": torch.tensor([torch.backends.mkldnn.matmul.fp32_precision == "bf16"])}
    ]
    taken = bool(made.collect([0], None, ["on"], 1)["on"])
    assert taken == ("products" in context.measurements) == (not compiled)


@pytest.mark.parametrize("causal", [False, True])
def test_short_rows_take_unfused_attention_with_the_same_gradients(monkeypatch, causal):
    parts = [torch.randn(2, 2, 9, 8, requires_grad=True) for _ in range(3)]

    def attended():
        mixed = attention(*parts, None, 0.0, causal=causal)
        return mixed.grad_fn.name(), [mixed, *torch.autograd.grad(mixed.square().sum(), parts)]

    fused_name, fused = attended()
    monkeypatch.setattr("makelm.models.attention.matmuls_are_fast", lambda: True)
    name, unfused = attended()
    assert "Attention" in fused_name and "Attention" not in name
    torch.testing.assert_close(unfused, fused, atol=1e-5, rtol=1e-5)
