"""Our forward pass and chunked loss against transformers' own, and Megatron's model."""

import math

import pytest
import torch
from support.gpt import tiny_gpt, tokenizer_of_size
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, BertConfig

from makelm.errors import UserError
from makelm.models.new_models import starting_model
from makelm.objectives.clm.spec import Clm
from makelm.training.causal_lm import CausalLm

RESIDUAL_OUTPUTS = ("c_proj", "o_proj", "down_proj")
TYPES = [
    {"type": "gpt2"},
    {"type": "llama", "heads": 4, "kv_heads": 2},
    {"type": "mistral"},
    {"type": "qwen2"},
    {"type": "gpt_neox"},
]


def built(model, vocab_size=100, **changes):
    torch.manual_seed(0)
    return starting_model(
        Clm(**tiny_gpt(model, **changes)), {}, tokenizer_of_size(vocab_size), causal=True
    )


def batch_of(rows):
    return {"input_ids": rows[:, :-1], "labels": rows[:, 1:]}


def gradients(loss, model):
    model.zero_grad()
    loss.backward()
    return {name: weight.grad.clone() for name, weight in model.named_parameters()}


@pytest.mark.parametrize("shape", TYPES, ids=lambda shape: shape["type"])
def test_loss_and_gradients_are_those_of_transformers(shape):
    model = built(shape | {"init_std": 0.3}).eval()
    objective, rows = CausalLm(model), torch.randint(100, (3, 20))
    assert (objective.head_loss is None) == (shape["type"] == "gpt_neox")
    ours, theirs = objective(batch_of(rows))["loss"] / 57, model(rows, labels=rows).loss
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(gradients(ours, model), gradients(theirs, model))


def test_the_reference_model_has_megatrons_parameter_count():
    shape = {"layers": 12, "hidden_size": 768, "heads": 12, "max_positions": 1024}
    with torch.device("meta"):
        model = built(shape, 50257, sequence_length=1024)
    config = model.config
    assert sum(weight.numel() for weight in model.parameters()) == 124_475_904
    assert (config.vocab_size, config.layer_norm_epsilon) == (50304, 1e-5)
    assert (config.embd_pdrop, config.attn_pdrop, config.resid_pdrop) == (0.1, 0.1, 0.1)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_residual_outputs_start_smaller_by_the_root_of_twice_the_depth(kind):
    model = built({"type": kind, "layers": 3, "hidden_size": 64})
    matrices = {name: weight for name, weight in model.named_parameters() if weight.ndim == 2}
    residual = [name for name in matrices if name.split(".")[-2] in RESIDUAL_OUTPUTS]
    assert len(residual) == 6
    for name, weight in matrices.items():
        expected = 0.02 / math.sqrt(6) if name in residual else 0.02
        assert weight.std().item() == pytest.approx(expected, rel=0.05), name


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_recomputed_activations_give_the_same_gradients_under_dropout(kind):
    model, rows, found = built({"type": kind, "dropout": 0.2}), torch.randint(100, (2, 9)), []
    calls = []
    objective = CausalLm(model).train()
    next(objective.blocks[0].mlp.children()).register_forward_pre_hook(lambda *_: calls.append(1))
    for _ in range(2):
        torch.manual_seed(1)
        found.append(gradients(objective(batch_of(rows))["loss"], model))
        model.activation_checkpointing_enable()
    assert len(calls) == 1 + 2
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_full_logits_are_never_held():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            output = function(*arguments, **(options or {}))
            sizes.append(output.numel() if isinstance(output, torch.Tensor) else 0)
            return output

    model, rows = built({"layers": 1}, 20000).eval(), torch.randint(20000, (32, 33))
    with Watch():
        loss = CausalLm(model)(batch_of(rows))["loss"]
        loss.backward()
    assert max(sizes) == 256 * model.config.vocab_size
    with torch.no_grad():
        torch.testing.assert_close(loss / 1024, model(rows, labels=rows).loss)


def test_a_model_that_sees_its_targets_is_refused():
    config = BertConfig(vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    with pytest.raises(UserError, match="sees the tokens that it is to predict"):
        CausalLm(AutoModelForCausalLM.from_config(config))
