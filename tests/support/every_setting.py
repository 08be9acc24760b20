"""Walks the settings classes, and gives for each setting two studies that differ only in it."""

import copy
import json
import string
from dataclasses import dataclass
from typing import Literal, get_args, get_origin

from support.gpt import tiny_gpt, tiny_lm
from support.instructions import DATASETS, scored_ni, scored_sft, tiny_ni, tiny_sft
from support.spans import scored, tiny_qa, tiny_tagging
from support.studies import SAMPLES, tiny_bert, tiny_glue
from support.vaes import tiny_scoring, tiny_vae

from makelm.config.validation import models_in
from makelm.planning.specs import SELECTORS, sections_of

NAME = "tried"
_UPSTREAM = {
    "pretrain": {
        "bert": tiny_bert(),
        "gpt": tiny_gpt({"max_positions": 512}, steps=30, learning_rate=1e-2),
        "vae": tiny_vae(),
    },
    "finetune": {
        "tuned": tiny_glue(tasks=["sst2"], steps=30, learning_rate=1e-2),
        "tagger": tiny_tagging(steps=30, learning_rate=1e-2),
        "reader": tiny_qa(steps=30, learning_rate=1e-2),
    },
}
_DATASETS = DATASETS | {
    "text": {"path": "corpus.txt"},
    "other": {"path": "other.txt"},
    "sentences": {"path": "corpus.txt", "documents": "sentences"},
    "other_sentences": {"path": "other.txt", "documents": "sentences"},
    "glue": {"path": str(SAMPLES)},
    "other_glue": {"path": "glue"},
    "other_ni": {"path": "ni"},
    "other_rows": {"path": "rows"},
    "tasks": {"path": "tasks"},
    "other_tasks": {"path": "tasks-2"},
}
_SCORED_GLUE = {"benchmark": "glue", "dataset": "glue", "models": ["tuned"], "tasks": ["sst2"]}
ENTRIES = {
    ("pretrain", "mlm"): tiny_bert(),
    ("pretrain", "clm"): tiny_gpt(),
    ("pretrain", "vae"): tiny_vae(),
    ("finetune", "glue"): tiny_glue(),
    ("finetune", "ni"): tiny_ni(models=["gpt"]),
    ("finetune", "sft"): tiny_sft(models=["gpt"]),
    ("finetune", "tagging"): tiny_tagging(),
    ("finetune", "qa"): tiny_qa(),
    ("evaluate", "tagging"): scored(tiny_tagging(), ["tagger"]),
    ("evaluate", "qa"): scored(tiny_qa(), ["reader"]),
    ("evaluate", "glue"): _SCORED_GLUE,
    ("evaluate", "ni"): scored_ni(models=["gpt"]),
    ("evaluate", "sft"): scored_sft(models=["gpt"]),
    ("evaluate", "lm"): tiny_lm(),
    ("evaluate", "likelihood"): {
        "benchmark": "likelihood", "models": ["gpt"], "dataset": "tasks", "tasks": ["piqa"],
    },
    ("evaluate", "lm_eval"): {
        "benchmark": "lm_eval", "models": ["gpt"], "include_path": "harness", "tasks": ["own_piqa"],
    },
    ("evaluate", "vae"): tiny_scoring(),
    ("evaluate", "contamination"): {
        "benchmark": "contamination", "corpus": "other", "entries": "tuned",
    },
}  # fmt: skip

# A setting is looked up as `section.family:name`, `family:name`, `name`, and `group.*`.
# Switches, choices and numbers get another value by their type, unless they are listed.
_VALUES = {
    "corpus": "other", "vae:corpus": "other_sentences", "contamination:corpus": "text",
    "dataset": "other", "vae:dataset": "other_sentences", "glue:dataset": "other_glue",
    "ni:dataset": "other_ni", "sft:dataset": "other_rows", "entries": "tuned_2",
    "models": "gpt_2", "vae:models": "vae_2", "finetune.glue:models": "bert_2",
    "evaluate.glue:models": "tuned_2",
    "optimizer.kind": "sgd", "optimizer.betas": [0.5, 0.6], "optimizer.options": {"scale": 3},
    "schedule.kind": "cosine", "schedule.options": {"power": 3}, "schedule.warmup_fraction": 0.7,
    "schedule.min_learning_rate": 1e-5, "clip_grad_norm": 1e-9, "precision": "bf16",
    "flops": 1e8, "tokens_per_parameter": 0.2, "schedule.cooldown_fraction": 0.7,
    "epochs": 0.2, "tokens": 900, "hours": 2e-4, "seeds": [1], "log_interval": 2,
    "eval_interval": 3, "holdout_fraction": 0.3,
    "model.checkpoint": "bert_2", "clm:model.checkpoint": "gpt_2", "vae:model.checkpoint": "vae_2",
    "mlm:model.type": "roberta", "clm:model.type": "llama", "vae:model.type": "roberta",
    "model.size": "small", "model.hidden_size": 24, "model.heads": 4,
    "model.kv_heads": 1, "model.max_positions": 64,
    "model.config": {"hidden_act": "relu"}, "clm:model.config": {"activation_function": "relu"},
    "model.decoder_config": {"activation_function": "relu"}, "clm:tokenizer.strip_accents": True,
    "model.encoder": "bert", "model.decoder": "gpt", "model.vocab_multiple": 100,
    "tokenizer.vocab_size": 70, "clm:tokenizer.vocab_size": 270, "tokenizer.lowercase": False,
    "clm:tokenizer.lowercase": True, "tokenizer.strip_accents": False,
    "decoder_tokenizer.vocab_size": 270, "decoder_tokenizer.strip_accents": True,
    "tokenizer.vocab_file": "vocab-2.json", "tokenizer.merge_file": "merges-2.txt",
    "decoder_tokenizer.vocab_file": "vocab-2.json", "decoder_tokenizer.merge_file": "merges-2.txt",
    "sequence_length": 16, "max_eval_examples": 2, "snapshots": [2], "split": [8, 1, 1],
    "validation_corpus": "other", "tokenizer.corpus": "other", "decoder_tokenizer.corpus": "other",
    "corpus_weights": [9, 1], "kl.ratio_increase": 0.5,
    "max_length": 8, "sft:max_length": 16, "glue:tasks": ["mrpc"], "label_names": ["pos", "neg"],
    "per_task": {"mrpc": {"steps": 2}}, "start_from": {"task": "sst2", "steps": 2},
    "custom_tasks.own.train": "own-2.csv", "custom_tasks.own.validation": "own-2.csv",
    "custom_tasks.own.text_columns": "title", "custom_tasks.own.label_column": "stars",
    "custom_tasks.own.labels": ["pos", "neg"], "custom_tasks.own.metrics": "matthews_correlation",
    "custom_tasks.own.encoding": "cp1250",
    "lora.target_modules": "linear_qkv", "stop": list(string.printable),
    "early_stopping.patience": 1,
    "early_stopping.min_delta": 9, "pack_size": 200,
    "metrics.0.name": "other_metric.py", "metrics.0.key": "twice",
    "metrics.0.options": {"offset": 1},
    "prompt_template": "Q: {prompt} A: {completion}", "train": "rows/train.jsonl",
    "validation": "rows/validation.jsonl", "test": "rows/test.jsonl",
    "custom_tasks.own.test": "own-2.csv",
    **{f"tagging:{split}": "test.conll" for split in ("train", "validation", "test")},
    **{f"qa:{split}": "test.jsonl" for split in ("train", "validation", "test")},
    **{f"finetune.{name}:models": "bert_2" for name in ("tagging", "qa")},
    "evaluate.tagging:models": "tagger_2", "evaluate.qa:models": "reader_2",
    "tagging:max_length": 16, "qa:max_length": 16, "encoding": "cp1251",
    "word_column": 2, "tag_column": 1, "labels": ["O", "I-WHAT", "B-WHO", "B-WHAT"],
    "tagging:label_names": ["O", "I-WHAT", "B-WHO", "B-WHAT"],
    "max_answer_length": 1, "no_answer_threshold": -1000,
    "splits": "splits", "ni:tasks": "first test task", "train_tasks": "first train task",
    "validation_tasks": "first train task", "max_source_length": 16, "max_target_length": 2,
    "max_instances_per_task": 1, "n": 2, "min_words": 30, "window": 8,
    "likelihood:dataset": "other_tasks", "likelihood:tasks": ["copa"],
    "lm_eval:tasks": ["own_lambada"], "include_path": "harness-2", "lm_eval:max_length": 24,
    **{
        f"likelihood:custom_tasks.own.{name}": value
        for name, value in {
            "test": "own-2.csv", "doc_to_text": "title", "doc_to_choice": ["pos", "neg", "none"],
            "doc_to_target": "stars", "description": "Reviews. ", "target_delimiter": ": ",
            "fewshot_delimiter": " ", "doc_to_decontamination_query": "title",
            "dataset_path": "acme/other", "dataset_name": "easy", "test_split": "dev",
            "fewshot_split": "dev",
        }.items()
    },
}  # fmt: skip
_ASKED = {"doc_to_text": "text", "doc_to_choice": ["neg", "pos"], "doc_to_target": "label"}
_OWN_TASK = {"dataset": None, "tasks": None, "shots": 1}
_ON_THE_HUB = _OWN_TASK | {"custom_tasks": {"own": _ASKED | {"dataset_path": "acme/tasks"}}}
_OWN = {"train": "own.csv", "validation": "own.csv", "text_columns": "text"}
_WITH_HEADS = ("glue", "tagging", "qa")
_BPE_FILES = {"vocab_file": "vocab.json", "merge_file": "merges.txt"}
_CASED = {"train": "wordpiece", "vocab_size": 128, "lowercase": False}
# What a tiny run needs for a setting to make a difference.
_ROOM = {
    "submission": {"submission": True},  # With one task, only an entry that asks is answered.
    "early_stopping.patience": {"eval_interval": 1, "early_stopping.min_delta": 9},
    "early_stopping.min_delta": {"eval_interval": 1, "early_stopping.patience": 1},
    "tagging:stride": {"validation": "test.conll"},
    "qa:stride": {"validation": "test.jsonl"},
    "qa:max_length": {"validation": "test.jsonl"},
    "no_answer_threshold": {"validation": "test.jsonl"},
    "tagging:encoding": {"validation": "accents.conll"},
    "qa:encoding": {"validation": "accents.jsonl"},
    "encoding.*": {"max_source_length": 500},
    "lm_eval:shot_seed": {"shots": 1},
}
_UNTIED_MUON = {"optimizer.kind": "muon", "model.config": {"tie_word_embeddings": False}}
# What a setting needs beside it to be in use. It is tried with and without.
_NEEDS = {
    "lora.*": {"method": "lora"},
    "p_tuning.*": {"method": "p_tuning"},
    "optimizer.momentum": {"optimizer.kind": "sgd_momentum"},
    "optimizer.embedding_scale": {"optimizer.kind": "muon"},
    "optimizer.head_scale": {"optimizer.kind": "muon"},
    **{f"{name}:optimizer.head_scale": _UNTIED_MUON for name in ("clm", "mlm")},
    "optimizer.vector_scale": {"optimizer.kind": "muon"},
    "optimizer.reference_width": {"optimizer.kind": "muon"},
    "optimizer.options": {"optimizer.kind": "own.py:Own"},
    "schedule.options": {"schedule.kind": "own.py:own"},
    "schedule.intervals": {"schedule.kind": "step", "steps": 8},
    "schedule.decay_rate": {"schedule.kind": "step"},
    "schedule.min_learning_rate": {"schedule.kind": "linear"},
    "schedule.decay_steps": {"schedule.kind": "linear"},
    "epochs": {"steps": None, "epochs": 0.1},
    "tokens": {"steps": None, "tokens": 300},
    "flops": {"steps": None, "flops": 2e7},
    "tokens_per_parameter": {"steps": None, "tokens_per_parameter": 0.05},
    "schedule.cooldown_fraction": {"schedule.kind": "wsd"},
    "schedule.cooldown_shape": {"schedule.kind": "wsd", "schedule.cooldown_fraction": 0.7},
    "hours": {"steps": None, "hours": 1e-9},
    "vae:flops": {},
    "model.size": {"model": {"size": "mini", "layers": 1}, "steps": 1},
    "model.kv_heads": {"model.type": "llama"},
    "model.checkpoint": {"model": {"checkpoint": "bert"}, "tokenizer": None},
    "clm:model.checkpoint": {"model": {"checkpoint": "gpt"}, "tokenizer": None},
    "vae:model.checkpoint": {
        "model": {"checkpoint": "vae"},
        "tokenizer": None,
        "decoder_tokenizer": None,
    },
    "model.encoder": {"decoder_tokenizer": None},
    "model.decoder": {"decoder_tokenizer": None},
    "tokenizer.train": {"tokenizer.vocab_size": 300},
    "clm:tokenizer.strip_accents": {"tokenizer": _CASED},
    "decoder_tokenizer.strip_accents": {"decoder_tokenizer": _CASED},
    "tokenizer.vocab_file": {"tokenizer": _BPE_FILES},
    "tokenizer.merge_file": {"tokenizer": _BPE_FILES},
    "decoder_tokenizer.vocab_file": {"decoder_tokenizer": _BPE_FILES},
    "decoder_tokenizer.merge_file": {"decoder_tokenizer": _BPE_FILES},
    "corpus_weights": {"corpus": ["text", "other"]},
    **{f"{name}:holdout_fraction": {"select_on": "holdout"} for name in _WITH_HEADS},
    **{f"{name}:subset_seed": {"max_eval_examples": 9} for name in _WITH_HEADS},
    "per_task": {"tasks": ["mrpc"]},
    "start_from": {"tasks": ["mrpc"]},
    "custom_tasks.*": {"dataset": None, "tasks": None, "custom_tasks": {"own": _OWN}},
    "sft:holdout_fraction": {"dataset": None, "train": "rows/train.jsonl"},
    "evaluate.sft:train": {"dataset": None, "train": "rows/test.jsonl"},
    "metrics.*": {"metrics": [{"name": "metric.py"}]},
    "ni:early_stopping.*": {"validation_tasks": "first train task"},
    "encoding.add_explanation": {"encoding.num_pos_examples": 1},
    "ni:eval_interval": {"validation_tasks": "first train task"},
    "track": {"splits": "splits"},
    "lm:holdout_fraction": {"max_examples": None},
    "likelihood:custom_tasks.*": _OWN_TASK
    | {"custom_tasks": {"own": _ASKED | {"test": "own.csv"}}},
    **{
        f"custom_tasks.own.{name}": _ON_THE_HUB
        for name in ("dataset_path", "dataset_name", "test_split", "fewshot_split")
    },
    "shot_seed": {"shots": 1},
}
# Further surroundings, in which some settings may lose their use.
_ALSO = {
    "schedule.*": [{"schedule": {"kind": "constant", "warmup_fraction": 0}}],
    "mlm:model.*": [_NEEDS["model.checkpoint"]],
    "clm:model.*": [_NEEDS["clm:model.checkpoint"]],
    "vae:model.*": [_NEEDS["vae:model.checkpoint"]],
    "kl.*": [{"kl.beta": 0}, {"kl.ratio_zero": 0, "kl.ratio_increase": 0}],
    "weight_decay": [{"optimizer": kind} for kind in ("sgd", "lamb", "adafactor", "own.py:Own")],
    "dropout": [{"method": "lora"}],
    "subset_seed": [{"max_eval_examples": None}],
    "evaluate.ni:subset_seed": [{"max_eval_instances_per_task": 100}],
    "evaluate.ni:max_target_length": [{"max_new_tokens": 4}],
    "custom_tasks.own.labels": [
        {**_NEEDS["custom_tasks.*"], "custom_tasks.own.kind": "regression"}
    ],
    "finetune.glue:dataset": [{"tasks": ["own"], "custom_tasks": {"own": _OWN}}],
}  # fmt: skip


@dataclass(frozen=True)
class Setting:
    section: str
    family: str
    name: str
    """Dotted, if it is within a group."""
    field: object

    def __str__(self):
        return f"{self.section}.{self.family}:{self.name}"

    def look_up(self, table, default=None):
        names = (self.name, self.name.partition(".")[0] + ".*")
        prefixes = (f"{self.section}.{self.family}:", f"{self.family}:", "")
        keys = (prefix + name for name in names for prefix in prefixes)
        return next((table[key] for key in keys if key in table), default)

    def pairs(self):
        """Entries before and after it is changed, in each of its surroundings."""
        needs = self.look_up(_NEEDS)
        for around in [{}, *([needs] if needs else []), *self.look_up(_ALSO, [])]:
            before = _changed(ENTRIES[self.section, self.family], self.look_up(_ROOM, {}) | around)
            group = self.name.rpartition(".")[0]
            if group.startswith(("custom_tasks", "metrics")) and not _get(before, group):
                continue
            after = _changed(before, {self.name: self._other_value(_get(before, self.name))})
            if after != before:
                yield before, after

    def _other_value(self, given):
        if (listed := self.look_up(_VALUES)) is not None:
            return listed
        now = self.field.get_default() if given is None else given
        types = list(_leaves(self.field.annotation))
        if choices := [
            one for kind in types if get_origin(kind) is Literal for one in get_args(kind)
        ]:
            return next(choice for choice in choices if choice != now)
        if bool in types:
            return not now
        if int in types:
            return now + 1 if now is not None else 2
        assert float in types, f"list another value for {self} in {__file__}"
        return now / 2 if now else 0.25


def every_setting():
    for section, selector in SELECTORS.items():
        for name, spec in sections_of(section).items():
            for path, field in _walk(spec.settings, ""):
                if path != selector:
                    yield Setting(section, name, path, field)
            yield Setting(section, name, "seeds", None)


def study_with(section, entry, tasks):
    """`tasks` stand in for the names that the tables above can't know."""
    text = json.dumps(entry)
    for placeholder, task in tasks.items():
        text = text.replace(placeholder, task)
    study = {"datasets": _DATASETS, "report": {"plots": False}, section: {NAME: json.loads(text)}}
    for place, entries in reversed(_UPSTREAM.items()):
        for name, upstream in entries.items():
            for spelt, more in ((name, {}), (f"{name}_2", _SECOND[place])):
                if f'"{spelt}"' in text:
                    study.setdefault(place, {})[spelt] = upstream | more
                    if more and upstream.get("dataset"):
                        study[place][spelt]["dataset"] = "other_glue"
                    text += json.dumps(upstream.get("models"))
    return study


_SECOND = {
    "pretrain": {"seeds": [7]},
    "finetune": {"seeds": [7], "steps": 1},
}


def _walk(settings, prefix):
    for name, field in settings.model_fields.items():
        item = {dict: ".own", list: ".0"}.get(get_origin(field.annotation), "")
        groups = list(models_in(field.annotation))
        for group in groups:
            yield from _walk(group, f"{prefix}{name}{item}.")
        if not groups:
            yield prefix + name, field


def _leaves(annotation):
    yield annotation
    if get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from _leaves(argument)


def _get(entry, name):
    for part in name.split("."):
        entry = entry[int(part)] if isinstance(entry, list) else (entry or {}).get(part)
    return entry


def _changed(entry, changes):
    entry = copy.deepcopy(entry)
    for name, value in changes.items():
        *groups, last = name.split(".")
        group = entry
        for part in groups:
            group = group[int(part)] if isinstance(group, list) else group.setdefault(part, {})
        if value is None:
            group.pop(last, None)
        else:
            group[last] = copy.deepcopy(value)
    return entry
