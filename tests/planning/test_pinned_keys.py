"""Every step type keeps its keys. A failure here means that users' stored work would rerun.

`pinned_keys.yaml` has what release 0.1.0 computes for this study. For a new step type, add an
entry here and its keys there. The study reads no sample, so that those can change.
"""

import json
from pathlib import Path
from types import SimpleNamespace

import yaml
from support.step_types import step_types
from support.studies import Project

from makelm.planning.steps import make_step

PINNED = yaml.safe_load(Path(__file__).with_name("pinned_keys.yaml").read_text())
STUDY = """
datasets:
  text: {hf: example/text}
  archive: {url: "https://example.org/text.zip", sha256: "%s", documents: sentences}
  docs: {builtin: python-docs}
  cleaned: {hf: example/text, filters: [c4, "mine.py:rate"], deduplicate: minhash}
  some: {hf: example/text, files: 3, max_tokens: 1B}
  pair: {megatron: pair}
  glue: {hf: nyu-mll/glue}
  rows: {path: rows}
pretrain:
  bert:
    objective: mlm
    corpus: [text, docs]
    tokenizer: {train: wordpiece, vocab_size: 128}
    model: {layers: 1, hidden_size: 16, heads: 2}
    steps: 6
  gpt:
    objective: clm
    corpus: text
    tokenizer: hf://example/tokenizer
    model: {type: llama, layers: 1, hidden_size: 16, heads: 2}
    steps: 6
    snapshots: [2]
  ids:
    objective: clm
    corpus: pair
    tokenizer: {vocab_file: vocab.json, merge_file: merges.txt}
    model: {layers: 1, hidden_size: 16, heads: 2}
    schedule: mine.py:rate
    steps: 6
  vae:
    objective: vae
    corpus: archive
    tokenizer: {train: bpe, vocab_size: 300}
    model: {layers: 1, hidden_size: 16, heads: 2, latent_size: 4}
    steps: 60
finetune:
  glue: {benchmark: glue, dataset: glue, models: bert}
  two: {benchmark: glue, dataset: glue, models: bert, tasks: rte, grid: {learning_rate: [0.1, 0.2]}}
  instruct: {benchmark: ni, models: "hf://example/t5"}
  chat: {benchmark: sft, dataset: rows, models: gpt, method: lora, metrics: [{name: bleu}]}
  tagger: {benchmark: tagging, train: rows/train.jsonl, validation: rows/test.jsonl, models: bert}
  reader: {benchmark: qa, train: rows/train.jsonl, validation: rows/test.jsonl, models: gpt,
           max_length: 64}
evaluate:
  tagged: {benchmark: tagging, validation: rows/test.jsonl, models: tagger}
  read: {benchmark: qa, validation: rows/test.jsonl, models: reader, max_length: 64}
  rescored: {benchmark: glue, dataset: glue, models: "hf://example/tuned", tasks: sst2}
  untuned: {benchmark: sft, dataset: rows, models: "ngc://example/model:1"}
  lm: {benchmark: lm, dataset: text, models: gpt/snapshots}
  own: {benchmark: "own.py:Own", dataset: rows/test.jsonl, models: gpt}
  zero_shot: {benchmark: likelihood, models: gpt, tasks: [piqa, blimp_wh_island], shots: 1}
  harness: {benchmark: lm_eval, models: gpt, tasks: gsm8k}
  cleaned: {benchmark: contamination, corpus: cleaned, entries: [two]}
  some: {benchmark: contamination, corpus: some, entries: [two]}
  latent: {benchmark: vae, dataset: archive, models: vae}
  leaks: {benchmark: contamination, corpus: text, entries: [two, instruct, chat]}
""" % ("0" * 64)
FILES = {
    "pair.bin": "ids",
    "pair.idx": "index",
    "vocab.json": json.dumps({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}),
    "merges.txt": "a b\n",
    "own.py": """import makelm
class Own(makelm.Benchmark):
    metrics = [makelm.Metric("right", higher_is_better=True)]
    def score(self, model, tokenizer, row): ...
""",
    "mine.py": "def rate(progress):\n    return 1 - progress\n",
    **{
        f"rows/{split}.jsonl": json.dumps({"prompt": split, "completion": "yes"}) + "\n"
        for split in ("train", "validation", "test")
    },
}


def planned_keys(folder):
    project = Project(folder, **yaml.safe_load(STUDY))
    (folder / "rows").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    keys = {}
    for step in project.plan().graph.steps.values():
        # The report's key holds the study's folder and makelm's version: pin its type's share.
        key = make_step(step.kind, "", {}).key if step.kind.stage == "report" else step.key
        keys.setdefault(step.kind.name, []).append(key)
    return {name: sorted(listed) for name, listed in keys.items()}


def test_keys_stay_as_stored_results_know_them(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.python_version", lambda: "3.12.0")  # In the key of python-docs.
    monkeypatch.setattr("makelm.benchmarks.lm_eval.spec.harness_version", lambda: "0.4.13")
    monkeypatch.setattr("makelm.planning.cleaning.metadata", SimpleNamespace(version=lambda _: "1"))
    assert planned_keys(tmp_path) == PINNED


def test_every_step_type_is_pinned():
    assert {step_type.name for step_type in step_types()} == PINNED.keys()
