"""A tiny study with every step type that runs a model, and the setups in which it is run.

Each objective and benchmark brings its entries in its `selftest.yaml`, and writes any files that
they need in its `selftest.py`. They have no dropout, whose masks differ between devices, and can
use the datasets `text` and `unseen`. A file that `requires` modules is left out without them.
"""

import re
from dataclasses import dataclass, field, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

from makelm.assets import assets_folder
from makelm.config.resources import Resources
from makelm.planning.graph import build_graph
from makelm.planning.specs import BenchmarkSpec
from makelm.planning.steps import Step
from makelm.plugins import load_function
from makelm.registry import built_in_names
from makelm.store.store import Store

STUDY = "study.yaml"

# An odd batch gives ranks different numbers of targets. The limit on the norm is always reached.
# Adam's usual eps would blow rounding up to whole steps where a gradient is zero in theory.
_TRAINING = {
    "batch_size": 5, "steps": 3, "learning_rate": 0.01, "clip_grad_norm": 0.2,
    "optimizer": {"kind": "adamw", "eps": 1e-4}, "schedule": {"warmup_fraction": 0},
}  # fmt: skip
_DEFAULTS: dict[str, dict[str, Any]] = {
    "pretrain": _TRAINING | {"max_eval_examples": 7, "holdout_fraction": 0.1},
    "finetune": _TRAINING,
    "evaluate": {},
    "datasets": {},
}
_TEXT = assets_folder() / "samples" / "sentences" / "scenes.txt"
_UNSEEN = """A woman is reading in the park.
Two dogs run.
The old man sells apples at the market near the river.
A child is asleep on the bus.
Nobody waits at the station today.
"""
_DROPOUT = 0.1


def write_study(folder: Path) -> None:
    study: dict[str, dict[str, Any]] = {section: {} for section in _DEFAULTS}
    study["datasets"] = {
        "text": {"path": str(_TEXT), "documents": "lines"},
        "unseen": {"path": "unseen.txt", "documents": "lines"},
    }
    for path in sorted(Path(__file__).parents[1].glob("**/selftest.yaml")):
        sections = yaml.safe_load(path.read_bytes())
        is_installed = all(map(_can_import, sections.pop("requires", ())))
        for section, listed in sections.items() if is_installed else ():
            study[section] |= {name: _DEFAULTS[section] | entry for name, entry in listed.items()}
    for entry in (entry for listed in study.values() for entry in listed.values()):
        samples = [name for name, value in entry.items() if str(value).startswith("samples/")]
        entry |= {name: str(assets_folder() / entry[name]) for name in samples}
    (folder / STUDY).write_text(yaml.safe_dump(study, sort_keys=False), encoding="utf-8")
    (folder / "unseen.txt").write_text(_UNSEEN, encoding="utf-8")
    for name in built_in_names(package := BenchmarkSpec.package, "selftest"):
        load_function(f"{package}.{name}.selftest:write_files")(folder, _TEXT)
    _write_t5(folder / "t5")


def all_steps(folder: Path) -> list[Step]:
    """Those that run a model, and all that they need, in an order in which they can run."""
    steps = list(build_graph(folder / STUDY, folder).steps.values())
    needed = set()
    for step in reversed(steps):
        if step.kind.distributed or step.key in needed:
            needed |= {step.key, *(parent.key for parent in step.parents)}
    return [step for step in steps if step.key in needed]


def checked_steps(folder: Path) -> list[Step]:
    """Each entry's first step of each kind that runs a model."""
    first: dict[tuple[str, str], Step] = {}
    for step in all_steps(folder):
        if step.kind.distributed:
            first.setdefault((step.entry, step.kind.name), step)
    return list(first.values())


def _can_import(module: str) -> bool:
    try:
        return bool(import_module(module))
    except ImportError:
        return False


def _write_t5(folder: Path) -> None:
    """A random one, since no objective pretrains an encoder-decoder."""
    import tokenizers
    import torch
    import transformers

    from makelm.models.folders import save_model

    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train(str(_TEXT), 384, special_tokens=["<pad>", "</s>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        pad_token="<pad>", eos_token="</s>",
    )  # fmt: skip
    config = transformers.T5Config(
        vocab_size=len(tokenizer), d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4,
        decoder_start_token_id=0,
    )  # fmt: skip
    torch.default_generator.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(config)
    tokenizer.save_pretrained(folder)
    save_model(model, model.state_dict(), folder, folder)


@dataclass(frozen=True)
class Setup:
    name: str
    settings: dict[str, Any] = field(default_factory=dict)
    """As a profile's `resources` would have them."""
    precision: str = "fp32"
    against: str | None = "CPU"
    """The setup whose outputs these must agree with."""
    only_training: bool = False
    dropout: bool = False
    stops: bool = False
    """Whether it stops after every update, and resumes from the checkpoint."""

    @property
    def resources(self) -> Resources:
        return Resources(threads=1, **self.settings)

    def steps(self, checked: list[Step]) -> list[Step]:
        """They keep their keys, by which later steps and the comparison find them."""
        changed = []
        for step in checked:
            if "optimizer" in step.settings or not self.only_training:
                settings = _with_dropout(step.settings) if self.dropout else step.settings
                precision = {"precision": self.precision} if "precision" in settings else {}
                changed.append(replace(step, settings=settings | precision))
        return changed


REFERENCE = Setup("CPU", against=None)


def store_of(folder: Path, name: str) -> Store:
    return Store(folder / re.sub(r"\W+", "-", name))


def setups_for(num_gpus: int) -> list[Setup]:
    one = {"gpus": min(1, num_gpus), "tf32": False}
    setups = [Setup("GPU, fp32", one), Setup("GPU, 16 bits", one, "auto")] if num_gpus else []
    unbroken = Setup(
        "unbroken", one | {"deterministic": True}, "auto", None, only_training=True, dropout=True
    )
    setups += [unbroken, replace(unbroken, name="resumed", against=unbroken.name, stops=True)]
    two = one | ({"gpus": min(2, num_gpus)} if num_gpus else {"ranks_per_node": 2})
    ranks = "1 GPU" if num_gpus == 1 else "2 GPUs" if num_gpus else "2 CPU ranks"
    if num_gpus != 1:
        setups.append(Setup(f"DDP, {ranks}", two))
    for stage, precision in ((2, "auto"), (3, "fp32")) if find_spec("deepspeed") else ():
        settings = two | {"engine": f"zero{stage}"}
        setups.append(Setup(f"ZeRO-{stage}, {ranks}", settings, precision, only_training=True))
    return setups


def _with_dropout(settings: dict[str, Any]) -> dict[str, Any]:
    nested = {name: _with_dropout(one) for name, one in settings.items() if isinstance(one, dict)}
    return settings | nested | ({"dropout": _DROPOUT} if "dropout" in settings else {})
