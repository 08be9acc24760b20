"""The code that loads an exported folder without makelm."""

from pathlib import Path
from typing import Any

from makelm.planning.model_checks import BASE_LINK, is_adapter, read_config, saved_as
from makelm.planning.model_code import code_files
from makelm.planning.vae_models import is_vae_folder

ADAPTER, TOKENIZER = "adapter", "tokenizer"
TASKS = {
    "AutoModelForSequenceClassification": "text-classification",
    "AutoModelForTokenClassification": "token-classification",
    "AutoModelForQuestionAnswering": "question-answering",
    "AutoModelForMaskedLM": "fill-mask",
    "AutoModelForCausalLM": "text-generation",
}
"""The hub's `pipeline_tag` of each class."""


def auto_class_name(config: dict[str, Any]) -> str:
    names = [name.replace("LMHeadModel", "ForCausalLM") for name in saved_as(config)]
    # An own class's `Auto...` class comes last, and overrules what its name suggests.
    for name in reversed(names):
        for auto in (*TASKS, "AutoModelForSeq2SeqLM", "AutoModelForPreTraining"):
            if name.endswith(auto.removeprefix("AutoModel")):
                return auto
    return "AutoModelForSeq2SeqLM" if config.get("is_encoder_decoder") else "AutoModel"


def loading_code(folder: Path) -> str:
    """It expects the folder's path in `folder`."""
    if is_vae_folder(folder):
        return (
            "from transformers import AutoModel, AutoModelForCausalLM\n\n"
            'encoder = AutoModel.from_pretrained(f"{folder}/encoder")\n'
            'decoder = AutoModelForCausalLM.from_pretrained(f"{folder}/decoder")'
        )
    config = read_config(folder)
    auto, trust = auto_class_name(config), ""
    if code_files(folder, config):
        trust = ", trust_remote_code=True"
    tokenizer = _below(TOKENIZER if (folder / TOKENIZER).is_dir() else "")
    lines = [
        f"from transformers import {auto}, AutoTokenizer",
        "",
        f"tokenizer = AutoTokenizer.from_pretrained({tokenizer}{trust})",
        f"model = {auto}.from_pretrained({_below(BASE_LINK * is_adapter(folder))}{trust})",
    ]
    if is_adapter(folder):
        lines = ["from peft import PeftModel", *lines]
        lines.append("model = PeftModel.from_pretrained(model, folder)")
    return "\n".join(lines)


def _below(name: str) -> str:
    return f'f"{{folder}}/{name}"' if name else "folder"
