"""Writes the small workdir that later releases must still open.

For a new format version: `PYTHONPATH=tests python -m support.release_stores`. Never rewrite an
archive that has been released. With the `scripts` folder of release 0.1.0 as its argument, it has
that release write the workdir of a study on local folders.
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from support.gpt import tiny_gpt, tiny_lm
from support.instructions import SFT_SAMPLES, tiny_model, tiny_sft, tiny_tokenizer
from support.interruptions import fail_after
from support.studies import SAMPLES, Project, tiny_bert, tiny_glue

from makelm.store.manifest import FORMAT_VERSION

ARCHIVES = Path(__file__).parents[1] / "store" / "releases"
_SMALL = {"layers": 1, "hidden_size": 8, "heads": 2, "max_positions": 32}
_FAILING_SCHEDULE = """import os

def rate(progress):
    assert progress < 0.7 or "CUT" not in os.environ
    return 1 - progress
"""


def write_workdir(folder):
    shutil.copytree(SAMPLES / "SST-2", folder / "glue" / "SST-2")
    gpt = {"objective": "clm", "tokenizer": {"train": "bpe", "vocab_size": 280}, "model": _SMALL}
    lm = {"benchmark": "lm", "dataset": "text", "models": "gpt", "holdout_fraction": 0.1}
    project = Project(
        folder,
        datasets={"glue": {"path": "glue"}},
        pretrain={"bert": tiny_bert(model=_SMALL), "gpt": tiny_bert(**gpt)},
        finetune={"glue": tiny_glue(grid={"learning_rate": [1e-3, 2e-3]})},
        evaluate={"lm": lm},
    )
    project.run()
    shutil.copy(project.config, folder / "finished.yaml")
    project.study["pretrain"]["cut"] = tiny_bert(model=_SMALL, steps=8, checkpoint_interval=4)
    fail_after(project, 5)
    (traceback,) = project.workdir.glob("store/pretrain/*/failure.txt")
    traceback.unlink()  # It names the folders of whoever runs this.
    revisions = {"model:google-bert/bert-base-uncased@main": "0123456789" * 4}
    (project.workdir / "makelm.lock").write_text(json.dumps({"format": 1, "revisions": revisions}))


def write_workdir_on_folders(folder, release):
    """With files that the release hashed and didn't read, and one that it read and didn't hash."""
    shutil.copytree(SAMPLES / "SST-2", folder / "glue" / "SST-2")
    shutil.copytree(SFT_SAMPLES, folder / "rows")
    tiny_model(folder / "model", "gpt2", n_embd=8, n_layer=1, n_positions=64)
    (folder / "model" / "notes.txt").write_text("from the second run\n")
    tiny_tokenizer().save_pretrained(folder / "tokenizer")
    (folder / "tokenizer" / "chat_template.jinja").write_text("{{ messages[0].content }}")
    adapted = {"method": "lora", "lora": {"rank": 2}, "grid": {"learning_rate": [1e-3, 2e-3]}}
    project = Project(
        folder,
        datasets={"glue": {"path": "glue"}, "rows": {"path": "rows"}},
        pretrain={"gpt": tiny_gpt(_SMALL, tokenizer="./tokenizer", snapshots=[2])},
        finetune={
            "chat": tiny_sft(models="./model") | adapted,
            "glue": tiny_glue(models="chat"),
        },
        evaluate={"lm": tiny_lm(models="gpt/snapshots")},
    )
    del project.study["finetune"]["chat"]["learning_rate"]
    project.makelm("run", "--", "--cores", "1", env=os.environ | {"PYTHONPATH": release})
    shutil.copy(project.config, folder / "finished.yaml")
    (folder / "cut.py").write_text(_FAILING_SCHEDULE)
    cut = {"schedule": "cut.py:rate", "steps": 8, "checkpoint_interval": 4}
    project.study["pretrain"]["cut"] = tiny_gpt(_SMALL, tokenizer="./tokenizer", **cut)
    project.study["finetune"]["cut_too"] = tiny_glue(models="./model", **cut)
    failing = os.environ | {"PYTHONPATH": release, "CUT": "1"}
    project.makelm("run", "--", "--cores", "1", "--keep-going", expect=1, env=failing)
    for traceback in project.workdir.glob("store/*/*/failure.txt"):
        traceback.unlink()
    anonymize(project)


def anonymize(project):
    """Remove what names the folders and the machine of whoever runs this."""
    for name in (".snakemake", "launches", "cache", "store/locks", "store/studies"):
        shutil.rmtree(project.workdir / name, ignore_errors=True)
    for path in project.workdir.rglob("report.html"):
        path.unlink()
    for path in project.workdir.glob("store/*/*/manifest.json"):
        manifest = json.loads(path.read_text())
        manifest["hardware"]["host"] = "host"
        path.write_text(json.dumps(manifest, indent=1))
    shutil.rmtree(project.workdir / "store" / "report")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, mock.patch("platform.node", lambda: "host"):
        if release := sys.argv[1:]:
            write_workdir_on_folders(Path(name), *release)
        else:
            write_workdir(Path(name))
        ARCHIVES.mkdir(exist_ok=True)
        stem = "folders-0.1.0" if release else f"format-{FORMAT_VERSION}"
        with tarfile.open(ARCHIVES / f"{stem}.tar.xz", "x:xz") as archive:
            archive.add(name, ".")
