"""Every kind of step opens only files that are in its key, and that its twins are judged by."""

import shutil
from pathlib import Path

import numpy as np
import tokenizers
import yaml
from support.opened_files import opened_files
from support.step_types import step_types
from support.studies import ROOT

from makelm.data.megatron import write_megatron
from makelm.planning.graph import build_graph
from makelm.planning.model_checks import BASE_LINK
from makelm.planning.model_files import TUNED_PROMPTS, is_tokenizer_file
from makelm.planning.steps import Local, Stored
from makelm.selftest.study import STUDY, write_study
from makelm.store.contents import files_read
from makelm.store.execute import Executor
from makelm.store.store import HISTORY, MANIFEST, Store

STRAYS = ("notes.txt", "trainer_state.json", "README.md", "training_args.bin")
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"


class Hiding(dict):
    """An input's result, without the parts that twins may differ in."""

    def __init__(self, result, hidden=()):
        super().__init__(result)
        self._hidden = set(hidden)

    def __getitem__(self, name):
        assert name not in self._hidden, f"'{name}' is read: see store/contents.py"
        return super().__getitem__(name)

    def get(self, name, default=None):
        return default if name not in self.keys() | self._hidden else self[name]


def files_below(path):
    """With the model that an adapter, a selection or a score links to."""
    path = path.resolve()
    links = (one for one in path.rglob("*") if one.is_symlink() and one.name == BASE_LINK)
    return {path, *path.rglob("*"), *(file for link in links for file in files_below(link))}


def allowed_files(step, store):
    allowed = set()
    for role, source in step.inputs.items():
        if isinstance(source, Local):
            files = {Path(source.root, name).resolve() for name in source.files}
        else:
            files = files_below(store.path(source))
            if step.kind.name != "select":
                files.discard(store.folder(source) / MANIFEST)
            if role != "tuning":  # Its curves are copied, and are no output.
                files.discard(store.folder(source) / HISTORY)
        if role.endswith("tokenizer") or getattr(source, "listing", "") == "model":
            counted = files_read(step.kind.stage, role, {path.name: "" for path in files})
            # Loading a tokenizer opens its templates, whether or not they are used.
            files = {
                path
                for path in files
                if path.name in (*counted, TUNED_PROMPTS) or is_tokenizer_file(path.name)
            }
        allowed |= files
    if step.kind.stage == "pretrain" and isinstance(start := step.inputs.get("model"), Stored):
        # It says which batches the model has had. Twins have the same weights, so the same past.
        allowed.add(store.path(start).resolve().parent / MANIFEST)
    return allowed


class Auditor(Executor):
    def _call(self, step, function, context):
        for role, result in context.input_results.items():
            source = step.inputs[role]
            is_model = source.subpath and source.stage in ("pretrain", "finetune")
            hidden = result if role.endswith("tokenizer") else ["scores"] if is_model else []
            context.input_results[role] = Hiding(result, hidden)
        allowed = allowed_files(step, self.store)
        with opened_files(self.store.workdir.parent) as opened:
            result = super()._call(step, function, context)
        own = self.store.folder(step.output())
        read = {
            path for path in opened if not path.is_relative_to(own) and "locks" not in path.parts
        }
        assert not read - allowed, step.name
        self.seen[step.kind.name] = self.seen.get(step.kind.name, set()) | read
        return result


def audit(folder, study, seen):
    (folder / STUDY).write_text(yaml.safe_dump(study, sort_keys=False))
    graph = build_graph(folder / STUDY, folder / "work")
    auditor = Auditor(Store(folder / "work"))
    auditor.seen = seen
    for step in list(graph.steps.values())[:-1]:
        auditor.run(step)
    return graph


def add_other_steps(folder, study):
    """Those that run no model, which the self-test leaves out."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train(str(folder / "unseen.txt"), 300, special_tokens=["<|endoftext|>"])
    trained.save_model(str(folder))
    with write_megatron(folder / "pair", "<u2") as writer:
        for start in range(40):
            writer.add(np.arange(start, start + 70))
    (folder / "mine.py").write_text("from shape import rate\n")
    (folder / "shape.py").write_text("def rate(progress):\n    return 1 - progress\n")
    study["datasets"]["pair"] = {"megatron": "pair"}
    study["pretrain"]["ids"] = study["pretrain"]["gpt"] | {
        "corpus": "pair", "split": [3, 1], "holdout_fraction": 0.02, "schedule": "mine.py:rate",
        "tokenizer": {"vocab_file": "vocab.json", "merge_file": "merges.txt"},
        "grid": {"weight_decay": [0, 0.1]},
    }  # fmt: skip
    longer = {"tokenizer": None, "model": {"checkpoint": "gpt"}}
    study["pretrain"]["longer"] = study["pretrain"]["gpt"] | longer
    (folder / "keep.py").write_text("def all_of_it(text):\n    return True\n")
    cleaning = {"filters": ["keep.py:all_of_it"], "deduplicate": "minhash"}
    study["datasets"]["cleaned"] = study["datasets"]["unseen"] | cleaning
    study["evaluate"]["leaks"] = {"benchmark": "contamination", "corpus": ["unseen", "cleaned"]}


def from_folders(study, names):
    """The study's tuning and scoring again, and further pretraining, on copies of its models."""

    def local(entry):
        model = entry.get("models")
        return entry | {"models": f"./saved/{model}"} if model in names else entry

    first = study["pretrain"]
    pretrain = {
        f"more_{name}": first[name]
        | {"tokenizer": None, "model": {"checkpoint": f"./saved/{name}"}}
        for name in ("bert", "gpt", "vae")
    } | {"anew": first["gpt"] | {"tokenizer": "./saved/gpt"}}
    finetune, evaluate = (
        {
            name: local(entry)
            for name, entry in study[section].items()
            if name not in ("glue", "leaks")
        }
        for section in ("finetune", "evaluate")
    )
    for name in ("packed", "adapted", "prompted"):
        evaluate[f"saved_{name}"] = evaluate["untuned"] | {"models": f"./saved/{name}"}
    return study | {"pretrain": pretrain, "finetune": finetune, "evaluate": evaluate}


def test_each_kind_of_step_opens_only_its_inputs(tmp_path, monkeypatch):
    # It opens every input for its times, and reads none.
    monkeypatch.setattr("makelm.store.watch.Watch.check", lambda _: None)
    write_study(tmp_path)
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    text = (tmp_path / STUDY).read_text().replace(str(ROOT / "samples"), "samples")
    study, seen = yaml.safe_load(text), {}
    add_other_steps(tmp_path, study)
    models = audit(tmp_path, study, seen).outline.models
    store = Store(tmp_path / "work")
    for name, source in models.items():
        copy = Path(shutil.copytree(store.path(source), tmp_path / "saved" / name))
        for stray in STRAYS:
            (copy / stray).write_text("{}")
    (tmp_path / "saved" / "gpt" / "chat_template.jinja").write_text(TEMPLATE)
    audit(tmp_path, from_folders(study, models), seen)
    own = step_types()
    downloads = {kind.name for kind in own if kind.stage == "download"}
    assert seen.keys() - downloads == {one.name for one in own if one.stage != "report"} - downloads
    assert all(seen.values())
    # Native code opens the first, and the others were once missed.
    names = {path.name for paths in seen.values() for path in paths}
    assert names >= {"model.safetensors", "chat_template.jinja", TUNED_PROMPTS, "shape.py"}
