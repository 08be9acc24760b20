"""Which files of a model's folder, and which modules beside a plug-in, enter a key."""

import pickle
import re
import sys
from pathlib import Path

import pytest
import transformers
from support.instructions import DATASETS, scored_ni, tiny_model
from support.studies import Project, tiny_bert, tiny_glue

from makelm.errors import UserError
from makelm.launch.job_script import _paths
from makelm.planning.model_files import is_vocabulary
from makelm.plugins import load_plugin, modules_beside


def keys(project):
    return list(project.plan().todo)[:-1]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("as_tokenizer", [False, True])
def test_files_that_are_read_enter_the_key_and_no_others(tmp_path, as_tokenizer):
    model = tiny_model(tmp_path / "model", "gpt2")
    project = Project(tmp_path, finetune={"glue": tiny_glue(models=model)})
    if as_tokenizer:
        gpt = tiny_bert(objective="clm", tokenizer=model)
        project = Project(tmp_path, pretrain={"gpt": gpt})
    before = keys(project)
    strays = ("notes.txt", "README.md", "trainer_state.json", "eval_results.json", "optimizer.pt")
    write(Path(model), dict.fromkeys(strays, "{}"))
    assert keys(project) == before
    for name in ("chat_template.jinja", "additional_chat_templates/tools.jinja", "source.spm"):
        write(Path(model), {name: "one"})
        added = keys(project)
        write(Path(model), {name: "two"})
        assert len({before[-1], added[-1], keys(project)[-1]}) == 3
        before = keys(project)


def test_every_file_that_a_tokenizer_class_names_counts():
    sources = Path(transformers.__file__).parent.glob("models/*/tokenization_*.py")
    listings = re.findall(
        r"VOCAB_FILES_NAMES = \{(.*?)\}", "".join(map(Path.read_text, sources)), re.S
    )
    names = set(re.findall(r': "([^"]+)"', "".join(listings)))
    assert len(names) > 15
    assert {name for name in names if not is_vocabulary(name)} == set()


PLUGIN = {
    "mine.py": "import random\nimport shapes.decay\nfrom . import floor\n\n"
    "def rate(progress):\n    from late import BOOST\n"
    "    return BOOST * shapes.decay.shape(progress) + floor.LEAST + 0 * random.random()\n",
    "shapes/decay.py": "from .powers import *\n\ndef shape(x):\n    return (1 - x) ** POWER\n",
    "shapes/powers/__init__.py": "from floor import Kept\nPOWER = 2\n",
    "floor.py": "LEAST = 0.125\n\nclass Kept:\n    pass\n",
    "late.py": "BOOST = 2\n",
}
UNUSED = {"random.py": "raise SystemExit\n", "shapes/unused.py": "", "plots.py": ""}


def test_a_plug_in_imports_from_beside_it_and_nothing_else_can(tmp_path):
    write(tmp_path, PLUGIN | UNUSED)
    found = modules_beside(tmp_path / "mine.py")
    assert found == sorted(tmp_path / name for name in PLUGIN.keys() - {"mine.py"})
    assert load_plugin(tmp_path / "mine.py", "rate")(0.5) == 0.625
    assert not {"floor", "shapes", "late"} & sys.modules.keys()
    # As an optimizer's state is, in a checkpoint.
    saved = pickle.dumps(load_plugin(tmp_path / "mine.py", "floor").Kept())
    write(tmp_path, {"late.py": "BOOST = 4\n"})
    assert load_plugin(tmp_path / "mine.py", "rate")(0.5) == 1.125
    assert type(pickle.loads(saved)).__name__ == "Kept"


def test_those_modules_enter_the_key_and_a_container(tmp_path):
    write(tmp_path, PLUGIN | UNUSED)
    project = Project(tmp_path, pretrain={"bert": tiny_bert(schedule="mine.py:rate")})
    before = keys(project)
    write(tmp_path, {"plots.py": "SIZE = 3\n"})
    assert keys(project) == before
    write(tmp_path, {"shapes/powers/__init__.py": "POWER = 3\n"})
    assert keys(project)[-1] != before[-1]
    modules = project.plan().todo[keys(project)[-1]].inputs["modules.schedule"]
    assert _paths(modules) == set(modules_beside(tmp_path / "mine.py"))


def test_a_metrics_modules_enter_the_key_too(tmp_path):
    write(tmp_path, {"mine.py": "from .counts import count\n", "counts.py": "count = len\n"})
    entry = scored_ni(models="copy_input", metrics="mine.py")
    project = Project(tmp_path, datasets=DATASETS, evaluate={"ni": entry})
    before = keys(project)
    write(tmp_path, {"counts.py": "count = max\n"})
    assert keys(project)[-1] != before[-1]


def test_a_broken_or_missing_module_is_named(tmp_path):
    write(tmp_path, {"mine.py": "from shape import rate\n", "shape.py": "def rate(:\n"})
    project = Project(tmp_path, pretrain={"bert": tiny_bert(schedule="mine.py:rate")})
    with pytest.raises(UserError, match=r"schedule: .*shape.py:1: invalid syntax"):
        project.plan()
    (tmp_path / "shape.py").unlink()
    with pytest.raises(UserError, match=r"needs the module 'shape'\. Install it, or put it beside"):
        load_plugin(tmp_path / "mine.py", "rate")
