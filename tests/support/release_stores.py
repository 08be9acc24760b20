"""Writes the small workdir that later releases must still open.

For a new format version: `PYTHONPATH=tests python -m support.release_stores`. Never rewrite an
archive that has been released.
"""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

from support.interruptions import fail_after
from support.studies import SAMPLES, Project, tiny_bert, tiny_glue

from makelm.store.manifest import FORMAT_VERSION

ARCHIVES = Path(__file__).parents[1] / "store" / "releases"
_SMALL = {"layers": 1, "hidden_size": 8, "heads": 2, "max_positions": 32}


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


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, mock.patch("platform.node", lambda: "host"):
        write_workdir(Path(name))
        ARCHIVES.mkdir(exist_ok=True)
        with tarfile.open(ARCHIVES / f"format-{FORMAT_VERSION}.tar.xz", "x:xz") as archive:
            archive.add(name, ".")
