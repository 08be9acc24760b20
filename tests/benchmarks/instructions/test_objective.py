from pathlib import Path

import pytest
import torch

from makelm.config.training import Lora, PTuning
from makelm.models.adapters import add_lora, add_p_tuning
from makelm.models.text_models import load_text_model
from makelm.training.instructions.objective import (
    AnswerDataLoader,
    Answering,
    can_pack,
    collate,
    pack,
)

PAIRS = [
    (list(range(10, 10 + n * 5 % 13 + 2)), list(range(50 + n, 51 + n + n % 4))) for n in range(7)
]


def examples_for(text_model):
    return [text_model.codec.pair(*pair, is_cut=False) for pair in PAIRS]


def loss_and_gradients(model, rows, *, packed):
    model.eval().zero_grad()
    batch = collate(rows, packed=packed)
    loss = Answering(model)(batch.tensors)["loss"]
    loss.backward()
    trained = [weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]
    return loss.item(), batch.num_targets, torch.cat(trained)


@pytest.mark.parametrize("kind", ["t5", "t5-v1.1", "gpt2", "llama", "bart", "bloom"])
def test_the_loss_is_that_of_transformers_on_the_answers(model_folder, kind):
    text_model = load_text_model(Path(model_folder(kind)))
    model, expected = text_model.model.eval(), 0.0
    for prompt, answer in PAIRS:
        ids, labels = (
            (prompt, answer)
            if model.config.is_encoder_decoder
            else (prompt + answer, [-100] * len(prompt) + answer)
        )
        mean = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
        expected += mean.item() * len(answer)
    loss, targets, _ = loss_and_gradients(model, pack(examples_for(text_model), None), packed=False)
    assert loss == pytest.approx(expected, rel=1e-5)
    assert targets == sum(len(answer) for _, answer in PAIRS)


@pytest.mark.parametrize("method", ["all_weights", "lora", "p_tuning"])
@pytest.mark.parametrize("kind", ["t5", "gpt2", "llama"])
def test_packing_changes_neither_loss_nor_gradients(model_folder, kind, method):
    text_model = load_text_model(Path(model_folder(kind)))
    model, task = text_model.model, "SEQ_2_SEQ_LM" if kind == "t5" else "CAUSAL_LM"
    if method == "lora":
        add_lora(model, Lora(rank=2), task)
    if method == "p_tuning":
        add_p_tuning(model, PTuning(virtual_tokens=3, hidden_size=8), task)
    examples = examples_for(text_model)
    rows = pack(examples, 36)
    assert 1 < len(rows) < 4 and max(sum(map(len, row)) for row in rows) <= 36
    assert can_pack(Answering(model), text_model.codec)
    plain = loss_and_gradients(model, pack(examples, None), packed=False)
    packed = loss_and_gradients(model, rows, packed=True)
    assert packed[:2] == pytest.approx(plain[:2], rel=1e-6)
    assert plain[2].abs().max() > 1e-3
    torch.testing.assert_close(packed[2], plain[2], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["bart", "bloom"])
def test_models_that_would_mix_packed_examples_are_found_out(model_folder, kind):
    text_model = load_text_model(Path(model_folder(kind)))
    assert not can_pack(Answering(text_model.model), text_model.codec)


@pytest.mark.parametrize("pack_size", [None, 30])
def test_an_epoch_has_each_example_once(model_folder, pack_size):
    examples = examples_for(load_text_model(Path(model_folder("gpt2"))))
    feed = AnswerDataLoader(lambda number, _: examples[number], len(examples), 3, 0, pack_size)

    def answers(steps):
        batches = [feed.collate(feed.samples(step)).tensors for step in steps]
        return [sorted(batch["labels"][batch["scored"]].tolist()) for batch in batches]

    first, second = answers(range(3)), answers(range(3, 6))
    everything = sorted(token for _, answer in PAIRS for token in answer)
    assert sorted(token for update in first for token in update) == everything
    assert sorted(token for update in second for token in update) == everything
    assert first != second


@pytest.mark.parametrize(
    ("kind", "targets", "expected"),
    [
        ("gpt2", ["linear_qkv"], {"attn.c_attn"}),
        ("gpt2", ["linear_proj", "linear_fc1"], {"attn.c_proj", "mlp.c_fc"}),
        ("llama", ["*.layers.0.*.linear_fc*"], {"mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"}),
        ("llama", ["[qv]_proj"], {"self_attn.q_proj", "self_attn.v_proj"}),
        ("t5", ["SelfAttention.q"], {"SelfAttention.q"}),
    ],
)
def test_lora_targets_by_name_role_or_pattern(model_folder, kind, targets, expected):
    model = load_text_model(Path(model_folder(kind))).model
    config = add_lora(model, Lora(target_modules=targets), "CAUSAL_LM")
    assert {".".join(name.split(".")[-2:]) for name in config.target_modules} == expected
