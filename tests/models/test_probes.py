"""What running a user's model finds out: whether it sees ahead, and its FLOPs."""

import pytest
import torch
from support.gpt import tiny_gpt, tokenizer_of_size

from makelm.errors import UserError
from makelm.models.new_models import starting_model
from makelm.objectives.clm.spec import Clm
from makelm.training.causal_lm import CausalLm

MODELS = """
import torch
from torch import nn
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

class Config(PreTrainedConfig):
    model_type = "mine"
    vocab_size: int = 512
    hidden_size: int = 64
    num_hidden_layers: int = 1

class Attention(PreTrainedModel):
    config_class, causal, zeroed = Config, True, None

    def __init__(self, config):
        super().__init__(config)
        width = config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.router = nn.Linear(width, 16, bias=False)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(16))
        self.lm_head = nn.Linear(width, config.vocab_size)
        self.post_init()
        if self.zeroed:
            nn.init.zeros_(getattr(self, self.zeroed).weight)

    def mix(self, x):
        parts = self.qkv(x).chunk(3, -1)
        return self.out(functional.scaled_dot_product_attention(*parts, is_causal=self.causal))

    def forward(self, input_ids):
        x = self.embed_tokens(input_ids)
        return CausalLMOutput(logits=self.lm_head(x + self.mix(x)))

class ZeroProjection(Attention):
    causal, zeroed = False, "out"

class ZeroHead(Attention):
    causal, zeroed = False, "lm_head"

class SoundZeroHead(Attention):
    zeroed = "lm_head"

class Pooled(Attention):  # Each position gets the mean of its own chunk, but for the first chunk.
    def mix(self, x):
        places = torch.arange(x.shape[1], device=x.device)
        same = (places[:, None] // 16 == places // 16) & (places >= 16)
        return same.float() @ x / 16

class ExpertChoice(Attention):  # No gradient flows through the choice.
    def mix(self, x):
        chosen = self.router(x)[..., :1].topk(max(1, x.shape[1] // 2), 1).indices
        return torch.zeros_like(x[..., :1]).scatter(1, chosen, 1) * self.out(x)

class Fourier(Attention):
    def mix(self, x):
        length = x.shape[1]
        kernel = 0.9 ** torch.arange(length, device=x.device)[:, None]
        both = torch.fft.rfft(x, 2 * length, 1) * torch.fft.rfft(kernel, 2 * length, 0)
        return torch.fft.irfft(both, 2 * length, 1)[:, :length]

class Switch(Attention):  # Each expert takes tokens up to twice its share.
    def mix(self, x):
        tokens = x.flatten(0, 1)
        choices, mixed = self.router(tokens).argmax(-1), torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            taken = (choices == number).nonzero()[: max(1, len(tokens) // 8), 0]
            mixed = mixed.index_add(0, taken, expert(tokens[taken]))
        return mixed.view_as(x)
"""


def built(folder, name, seed=0):
    (file := folder / "mine.py").write_text(MODELS)
    shape = {"type": f"mine.py:{name}", "hidden_size": 64, "heads": 1}
    settings = Clm(**tiny_gpt(shape, sequence_length=128))
    torch.manual_seed(seed)
    model = starting_model(settings, {"architecture": file}, tokenizer_of_size(256), causal=True)
    return CausalLm(model), settings


@pytest.mark.parametrize("name", ["ZeroProjection", "ZeroHead", "Pooled", "ExpertChoice"])
def test_a_model_that_sees_ahead_is_refused(tmp_path, name):
    with pytest.raises(UserError, match="sees the tokens"):
        built(tmp_path, name)


@pytest.mark.parametrize("name", ["SoundZeroHead", "Fourier", "Switch"])
def test_rounding_is_not_taken_for_seeing_ahead(tmp_path, name):
    built(tmp_path, name)


def test_experts_with_a_capacity_are_counted_on_varied_tokens_whatever_the_seed(tmp_path):
    first, second = (built(tmp_path, "Switch", seed) for seed in (0, 1))
    flops = first[0].flops(first[1])
    assert flops.layers == pytest.approx(2 * 64 * (16 + 64), rel=0.03)
    assert flops == second[0].flops(second[1])
