"""Has release 0.1.0 write a small workdir with every step type that can run offline.

`PYTHONPATH=tests python -m support.every_step_store SCRIPTS`, with that release's `scripts` folder.
Never rewrite the archive: later versions must open it as it is.
"""

import hashlib
import os
import shutil
import sys
import tarfile
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np
import tokenizers
from support.gpt import tiny_gpt, tiny_lm
from support.hub_server import HubServer
from support.instructions import NI_SAMPLES, SFT_SAMPLES, scored_sft, tiny_model, tiny_ni, tiny_sft
from support.release_stores import ARCHIVES, anonymize
from support.studies import Project, tiny_bert, tiny_glue
from support.vaes import tiny_scoring, tiny_vae

from makelm.benchmarks.glue.tasks import ALL_TASKS
from makelm.data.megatron import write_megatron

NAME = "every-step-0.1.0"
_SMALL = {"layers": 1, "hidden_size": 4, "heads": 2, "max_positions": 64}
_METRIC = b"""import datasets
import evaluate

class Letters(evaluate.Metric):
    def _info(self):
        texts = {name: datasets.Value("string") for name in ("predictions", "references")}
        return evaluate.MetricInfo("", "", datasets.Features(texts))

    def _compute(self, predictions, references):
        return {"letters": sum(map(len, predictions))}
"""


def _glue_rows(task, split, sentences):
    labels = cycle([-1] if split in task.test_splits else range(len(task.labels or "01234")))
    return [(*(next(sentences) for _ in task.text_columns), next(labels)) for _ in range(6)]


def _fill_hub(hub, text, scratch):
    hub.add_corpus("acme/text", text.split("\n\n"))
    hub.files["/text.txt"] = text.encode()
    sentences = cycle(text.split(".")[:-1])
    glue = {
        name: {split: _glue_rows(task, split, sentences) for split in task.splits}
        for name, task in ALL_TASKS.items()
    }
    hub.add_glue("acme/glue", glue)
    tiny_model(scratch / "t5", d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=2)
    hub.add_model("acme/t5", scratch / "t5")
    tiny_model(scratch / "gpt", "gpt2")
    hub.add_model("acme/tokenizer", scratch / "gpt")
    hub.commit("space", "evaluate-metric/letters", {"letters.py": _METRIC})


def _write_local_inputs(project):
    shutil.copytree(NI_SAMPLES, project.folder / "ni")
    shutil.copytree(SFT_SAMPLES, project.folder / "rows")
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train(str(project.corpus), 280, special_tokens=["<|endoftext|>"], show_progress=False)
    trained.save_model(str(project.folder))
    with write_megatron(project.folder / "pair", "<u2") as writer:
        for start in range(40):
            writer.add(np.arange(start, start + 70))


def _study(url, text):
    sha256 = hashlib.sha256(text.encode()).hexdigest()
    bpe_files = {"vocab_file": "vocab.json", "merge_file": "merges.txt"}
    grid = {"grid": {"weight_decay": [0, 0.1]}, "method": "lora", "lora": {"rank": 2}}
    return {
        "datasets": {
            "text": {"hf": "acme/text"},
            "sentences": {"url": f"{url}/text.txt", "sha256": sha256, "documents": "sentences"},
            "pair": {"megatron": "pair"},
            "glue": {"hf": "acme/glue"},
            "ni": {"path": "ni"},
            "rows": {"path": "rows"},
        },
        "pretrain": {
            "bert": tiny_bert(model=_SMALL),
            "gpt": tiny_gpt(_SMALL, tokenizer="hf://acme/tokenizer", holdout_fraction=0.1),
            "ids": tiny_gpt(_SMALL | {"type": "llama"}, corpus="pair", tokenizer=bpe_files),
            "vae": tiny_vae(model=_SMALL | {"latent_size": 2}),
        },
        "finetune": {
            "glue": tiny_glue(tasks=None),
            "instruct": tiny_ni(models="hf://acme/t5"),
            "chat": tiny_sft(models="gpt", metrics="letters", **grid),
        },
        "evaluate": {
            "rescored": {"benchmark": "glue", "dataset": "glue", "models": "glue/sst2",
                         "tasks": "sst2", "max_length": 32},
            "untuned": scored_sft(models="gpt"),
            "lm": tiny_lm(holdout_fraction=0.1, max_examples=None),
            "latent": tiny_scoring(holdout_fraction=0.1, max_examples=None),
            "leaks": {"benchmark": "contamination", "corpus": "text", "n": 4,
                      "entries": ["rescored", "instruct", "chat"]},
        },
        "report": {"plots": False},
    }  # fmt: skip


def write_workdir(folder, scratch, release):
    project = Project(folder)
    _write_local_inputs(project)
    text = project.corpus.read_text()
    project.corpus.unlink()
    with HubServer() as hub:
        _fill_hub(hub, text, scratch)
        project.study = _study(hub.url, text)
        environment = os.environ | hub.environment(scratch / "hf") | {"PYTHONPATH": release}
        project.makelm("run", "--", "--cores", "1", env=environment)
    anonymize(project)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory() as other:
        write_workdir(Path(name), Path(other), sys.argv[1])
        with tarfile.open(ARCHIVES / f"{NAME}.tar.xz", "x:xz") as archive:
            archive.add(name, ".")
