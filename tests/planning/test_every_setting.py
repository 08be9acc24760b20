"""A setting of an entry is obeyed, refused or named as idle. New settings join by themselves.

If one fails here, use it, refuse it, or list it as `Idle` in its spec's `Section`. If it only needs
another value or other settings beside it to show, say so in `support/every_setting.py`.
"""

import json
import shutil

import pytest
from support.every_setting import NAME, every_setting, study_with
from support.instructions import NI_SAMPLES, SFT_SAMPLES
from support.questions import write_harness_tasks, write_tasks
from support.spans import write_span_files
from support.studies import SAMPLES, Project, write_corpus

from makelm.config.settings import Keying
from makelm.errors import UserError
from makelm.planning.graph import build_graph
from makelm.store.store import HISTORY, Store

SETTINGS = list(every_setting())
ALWAYS_REFUSED = {
    "vae:model.type",
    "vae:flops",
    "evaluate.ni:encoding.tk_instruct",
    "contamination:seeds",
}
# Tiny runs can't show these.
UNSEEN = {
    "checkpoint_interval": "a finished run keeps no checkpoint",
    "tokenizer.sample_megabytes": "the corpus is smaller",
    "decoder_tokenizer.sample_megabytes": "the corpus is smaller",
    "evaluate.vae:batch_size": "it changes scores only by rounding",
    "track": "its tokenizer is on the hub",
    "evaluate.ni:precision": "greedy answers come out the same",
    "evaluate.glue:custom_tasks.own.train": "it only gives the labels and columns",
    "mlm:tokenizer.vocab_file": "such a tokenizer is refused, having no mask token",
    "mlm:tokenizer.merge_file": "such a tokenizer is refused, having no mask token",
    "vae:tokenizer.vocab_file": "such a tokenizer is refused, having no markers",
    "vae:tokenizer.merge_file": "such a tokenizer is refused, having no markers",
    "evaluate.tagging:labels": "it only names ids, and the file has names",
    **{
        f"evaluate.{benchmark}:{name}": "the tuned model is right either way"
        for benchmark in ("tagging", "qa")
        for name in ("max_length", "stride", "precision")
    },
    "submission": "it needs all nine tasks",
    "lm_eval:batch_size": "it changes scores only by rounding",
    "custom_tasks.own.doc_to_decontamination_query": "only a search for contamination reads it",
    **{
        f"custom_tasks.own.{name}": "its rows are on the hub"
        for name in ("dataset_path", "dataset_name", "test_split", "fewshot_split")
    },
}
LABELS = ("neg", "pos")
PLUGINS = """
import torch
class Own(torch.optim.SGD):
    def __init__(self, parameters, scale=1, **others):
        super().__init__(parameters, momentum=scale / 10, **others)
def own(progress, power=1):
    return (1 - progress) ** power
"""
METRIC = """
import datasets
import evaluate
class Own(evaluate.Metric):
    def _info(self):
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": text})
        return evaluate.MetricInfo(description="", citation="", features=features)
    def _compute(self, predictions, references, offset=0):
        return {"score": BASE + offset, "twice": 2 * BASE}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    from tokenizers import ByteLevelBPETokenizer

    project = Project(folder := tmp_path_factory.mktemp("settings"))
    project.corpus.write_text(project.corpus.read_text().replace("the cat", "The Café"))
    lines = (SAMPLES / "SST-2/dev.tsv").read_text().splitlines(True)
    other = write_corpus(folder / "other.txt", seed=1)
    other.write_text(other.read_text() + "\n" + "\n".join(lines[1:20]))
    for name, samples in (("glue", SAMPLES), ("rows", SFT_SAMPLES), ("ni", NI_SAMPLES)):
        shutil.copytree(samples, folder / name)
    for path in (folder / "glue/SST-2/dev.tsv", *folder.glob("rows/*.jsonl")):
        lines = path.read_text().splitlines(True)
        path.write_text("".join(lines[:1] + lines[len(lines) // 2 :]))
    project.tasks = {}
    for split in ("train", "test"):
        listing = folder / f"ni/splits/default/{split}_tasks.txt"
        first, *rest = listing.read_text().split()
        listing.write_text("\n".join(rest))
        project.tasks[f"first {split} task"] = first
    shutil.copytree(folder / "ni/splits/default", folder / "splits")
    for name, shift in (("own", 0), ("own-2", 5)):
        rows = (
            f"the café {n},a dog {n},{LABELS[n % 2]},{LABELS[n // 3 % 2]}\n"
            for n in range(shift, 20)
        )
        (folder / f"{name}.csv").write_text("text,title,label,stars\n" + "".join(rows))
    for suffix, seed in (("", 0), ("-2", 1)):
        write_tasks(folder / f"tasks{suffix}", seed)
        write_harness_tasks(folder / f"harness{suffix}", seed)
    write_span_files(folder)
    for suffix in ("conll", "jsonl"):
        text = (folder / f"dev.{suffix}").read_text()
        (folder / f"accents.{suffix}").write_text(text.replace("road", "röad"), "cp1252")
    (folder / "own.py").write_text(PLUGINS)
    for name, base in (("metric", 1), ("other_metric", 5)):
        (folder / f"{name}.py").write_text(f"{METRIC}BASE = {base}\n")
    bpe = ByteLevelBPETokenizer()
    bpe.train([str(project.corpus)], 300, special_tokens=["<|endoftext|>"], show_progress=False)
    bpe.save_model(str(folder))
    vocab = json.loads((folder / "vocab.json").read_text())
    (folder / "vocab-2.json").write_text(
        json.dumps(dict(zip(vocab, [*vocab.values()][::-1], strict=True)))
    )
    (folder / "merges-2.txt").write_text("".join((folder / "merges.txt").open().readlines()[:9]))
    return project


def plan(project, setting, entry):
    project.study = study_with(setting.section, entry, project.tasks)
    project.config.write_text(json.dumps(project.study))
    return build_graph(project.config, project.workdir)


def accepted_pairs(project, setting):
    """Each change that is neither refused nor named as idle, with the graphs on both sides."""
    words = [f"'{setting.name}' had no", f"'{setting.name.partition('.')[0]}' had no"]
    for before, after in setting.pairs():
        try:
            changed = plan(project, setting, after)
        except UserError:
            continue
        (table,) = [table for table in changed.outline.tables if table.entry == NAME]
        if not any(word in notice for notice in table.notices for word in words):
            yield before, after, plan(project, setting, before), changed


def described(graph, setting):
    is_keyed = not setting.field or Keying.NEVER not in setting.field.metadata
    is_keyed &= setting.name != "eval_interval"  # Keyed only where it decides when to stop.
    *steps, _ = graph.steps.values()
    notices = [table.notices for table in graph.outline.tables]
    return [step.key if is_keyed else (step.key, step.settings) for step in steps], notices


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_a_setting_reaches_a_step_unless_it_is_refused_or_named(project, setting):
    pairs = list(accepted_pairs(project, setting))
    for _, after, old, new in pairs:
        assert described(old, setting) != described(new, setting), f"ignored in {after}"
    is_never_used = setting.look_up(dict.fromkeys(ALWAYS_REFUSED, True), False)
    is_never_used |= (setting.section, setting.name) == ("evaluate", "seeds")
    assert bool(pairs) != is_never_used, "no study that it was tried in has a use for it"


def outcome(project, setting, entry):
    """Weights, answers, scores and the points of curves, but nothing that only echoes a setting."""
    graph = plan(project, setting, entry)
    store, found = Store(project.workdir), []
    if setting.name.endswith("_interval"):  # It is in no key, so a stored run would be reused.
        shutil.rmtree(project.workdir, ignore_errors=True)
    project.run()
    for step in graph.steps.values():
        if step.entry == NAME and step.kind.stage in ("pretrain", "finetune", "evaluate"):
            manifest, history = store.manifest(step.output()), store.folder(step.output()) / HISTORY
            files = {
                name: about for name, about in manifest.outputs.items() if "config" not in name
            }
            lines = history.read_text().splitlines() if history.exists() else []
            points = [(point["step"], sorted(point)) for point in map(json.loads, lines)]
            found.append((manifest.result, files, points))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("setting", [one for one in SETTINGS if not one.look_up(UNSEEN)], ids=str)
def test_a_setting_that_is_accepted_changes_what_a_run_makes(project, setting):
    for before, after, _, _ in accepted_pairs(project, setting):
        old = outcome(project, setting, before)
        try:
            new = outcome(project, setting, after)
        except UserError:
            continue
        assert old != new, f"ignored in {after}"
