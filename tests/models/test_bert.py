"""The tuned path against transformers' own, in values and gradients."""

import pytest
import torch
import transformers
from torch.nn import functional

from makelm.benchmarks.glue.classification import Classifier
from makelm.models import head_loss
from makelm.models.attention import attention, dropout
from makelm.objectives.mlm.steps import MaskedLm


def make(auto_class, model_type, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2,
        intermediate_size=24, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **more,
    )  # fmt: skip
    model = auto_class.from_config(config).train()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def assert_same(model, ours, theirs):
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("model_type", ["bert", "megatron-bert"])
def test_masked_lm_equals_the_stock_model(model_type):
    model = make(transformers.AutoModelForMaskedLM, model_type)
    ids = torch.randint(1, 50, (3, 12))
    positions = torch.tensor([[1, 7], [4, 0], [10, 2]])
    slots, targets = torch.tensor([0, 1, 2, 4, 5]), torch.randint(1, 50, (5,))
    labels = torch.full_like(ids, -100)
    labels[slots // 2, positions.flatten()[slots]] = targets
    ours = MaskedLm(model)(
        {"input_ids": ids, "positions": positions, "slots": slots, "labels": targets}
    )
    assert_same(model, ours["loss"] / 5, model(input_ids=ids, labels=labels).loss)
    assert ours["example_targets"].tolist() == [2, 1, 2]
    torch.testing.assert_close(ours["example_loss"][1], model(ids[1:2], labels=labels[1:2]).loss)


@pytest.mark.parametrize("model_type", ["bert", "megatron-bert"])
@pytest.mark.parametrize("labels", [torch.tensor([0, 2, 1]), torch.tensor([0.5, 4.0, 2.0])])
def test_a_padded_pair_classifier_equals_the_stock_model(model_type, labels):
    outputs = 1 if labels.is_floating_point() else 3
    model = make(transformers.AutoModelForSequenceClassification, model_type, num_labels=outputs)
    batch = {
        "input_ids": torch.randint(1, 50, (3, 9)),
        "token_type_ids": (torch.arange(9) > 3).long().expand(3, 9),
        "attention_mask": (torch.arange(9) < torch.tensor([[9], [5], [2]])).long(),
        "labels": labels,
    }
    assert_same(model, Classifier(model)(batch)["loss"] / 3, model(**batch).loss)


@pytest.mark.parametrize("bias", [True, False])
def test_the_chunked_loss_equals_cross_entropy(monkeypatch, bias):
    monkeypatch.setattr(head_loss, "_MIN_CHUNK_ROWS", 4)
    monkeypatch.setattr(head_loss, "_CHUNK_LOGITS", {})
    output = torch.nn.Linear(8, 30, bias=bias).double()
    hidden = (20 * torch.randn(11, 8, dtype=torch.double)).requires_grad_()
    targets = torch.randint(30, (11,))
    total, each = head_loss.HeadLoss(output)(hidden, targets)
    plain = functional.cross_entropy(output(hidden), targets, reduction="none")
    torch.testing.assert_close(each, plain)
    leaves = [hidden, *output.parameters()]
    torch.testing.assert_close(
        *(torch.autograd.grad(0.3 * x, leaves) for x in (total, plain.sum()))
    )


def test_the_loss_of_a_target_whose_probability_underflows_is_exact():
    output = torch.nn.Linear(1, 3, bias=False)
    output.weight.data = torch.tensor([[0.0], [500.0], [-500.0]])
    _, each = head_loss.HeadLoss(output)(torch.ones(3, 1), torch.arange(3))
    assert each.tolist() == [500, 0, 1000]


def test_dropout_has_its_rate_keeps_the_mean_and_follows_the_seed():
    ones = torch.ones(999, 1001)
    torch.manual_seed(0)
    first, second = dropout(ones, 0.1, True), dropout(ones, 0.1, True)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.002)
    assert first.mean() == pytest.approx(1, abs=0.002)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.01, abs=0.001)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones, 0.1, True), first)
    assert dropout(ones, 0.1, False) is ones


@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_a_vanishing_dropout_is_sdpa(causal):
    query, key, value = torch.randn(3, 2, 2, 5, 4)
    bias = None if causal else torch.tensor([0, 0, 0, -torch.inf, -torch.inf])[None, None, None]
    torch.testing.assert_close(
        *(attention(query, key, value, bias, rate, causal=causal) for rate in (1e-9, 0))
    )
