"""Users' architectures, as files beside a study."""

import re

from support.studies import ROOT

PAGE = (ROOT / "docs" / "own-code.md").read_text()
FILES = dict(re.findall(r"```python\n# (conv_lm\.py)\n(.*?)```", PAGE, re.DOTALL)) | {
    "parts/__init__.py": "",
    "parts/scale.py": "FACTOR = 3.0\n",
    "parts/act.py": """
import torch
from .scale import FACTOR

class Sine(torch.nn.Module):
    def forward(self, x):
        return FACTOR * (20 * x).sin()
""",
    # They keep the stock config, by which alone they would pass for stock models.
    "derived.py": """
import parts.act
import transformers

class Sine(transformers.GPT2LMHeadModel):
    def __init__(self, config):
        super().__init__(config)
        for block in self.transformer.h:
            block.mlp.act = parts.act.Sine()

class SineBert(transformers.BertForMaskedLM):
    def __init__(self, config):
        super().__init__(config)
        self.bert.embeddings.LayerNorm.register_forward_hook(lambda _, __, x: parts.act.Sine()(x))
""",
    "same.py": """
import transformers

class Gpt(transformers.GPT2LMHeadModel): ...

class Bert(transformers.BertForMaskedLM): ...

class Config(transformers.LlamaConfig):
    model_type = "my-llama"

    def __init__(self, extra=1, **fields):
        super().__init__(**fields)
        self.doubled, self.extra = 2 * extra, extra

class Llama(transformers.LlamaForCausalLM):
    config_class = Config

class Wrapped(transformers.BertForMaskedLM):
    def forward(self, input_ids, **inputs):
        return super().forward(input_ids, **inputs)
""",
}


def write_own_models(folder):
    for name, code in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(code)


def use_own_bert(project):
    """Makes the entry `bert` a plug-in that imports a package from beside it."""
    write_own_models(project.folder / "code")
    project.study["pretrain"]["bert"]["model"]["type"] = "code/derived.py:SineBert"
