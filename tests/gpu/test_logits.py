"""The output layer on a GPU: scored in fp32, and trained in two passes."""

import pytest
import torch
from support.instructions import tiny_model
from torch.nn import functional

from makelm.models.generation import generate_answers
from makelm.models.head_loss import HeadLoss
from makelm.models.text_models import load_text_model

pytestmark = pytest.mark.gpu


def far_from_zero(head):
    """As GPT-2's logits are: near -100, where bf16's numbers lie 0.5 apart."""
    head.bias = torch.nn.Parameter(torch.full((head.out_features,), -100.0))
    return head


def test_scored_losses_come_from_fp32_logits():
    torch.manual_seed(0)
    head, states = far_from_zero(torch.nn.Linear(16, 101)), torch.randn(40, 16)
    targets = torch.randint(101, (40,))
    expected = functional.cross_entropy(head(states), targets, reduction="none")
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        _, each = HeadLoss(head.cuda())(states.cuda(), targets.cuda())
    torch.testing.assert_close(each.cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "t5-v1.1", "bloom"])
def test_answers_come_from_fp32_logits(tmp_path, kind):
    text_model = load_text_model(tmp_path / tiny_model(tmp_path / kind, kind))
    far_from_zero(text_model.model.get_output_embeddings())
    prompts = [[5 + row, 9, 30 + row] for row in range(12)]
    expected = generate_answers(text_model, prompts, 1)
    text_model.model.cuda()
    with torch.autocast("cuda", torch.bfloat16):
        answers = generate_answers(text_model, prompts, 1)
    assert len(set(expected)) > 1
    assert sum(map(str.__eq__, answers, expected)) >= 11


@pytest.mark.parametrize("vocab_size", [96, 101])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02)])
def test_the_loss_and_its_gradients_equal_cross_entropy(vocab_size, dtype, tolerance):
    torch.manual_seed(0)
    head, states = torch.nn.Linear(16, vocab_size), torch.randn(300, 16, requires_grad=True)
    targets, shares = torch.randint(vocab_size, (300,)), torch.rand(300)
    with torch.no_grad():
        states[:100] = 40 * head.weight[targets[:100]]  # These rows are nearly certain.
    each = functional.cross_entropy(head(states), targets, reduction="none")
    expected = [each, *torch.autograd.grad((each * shares).sum(), (states, *head.parameters()))]

    head, states = head.cuda(), states.detach().cuda().requires_grad_()
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        total, each = HeadLoss(head)(states, targets.cuda(), shares.cuda())
    found = [each, *torch.autograd.grad(total, (states, *head.parameters()))]
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.cpu() - theirs).norm() < tolerance * theirs.norm()
    assert (found[1][:100].cpu() - expected[1][:100]).norm() < 5 * tolerance * expected[1][
        :100
    ].norm()
