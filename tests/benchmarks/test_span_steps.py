"""Tagging, question answering and multi-label tasks, tuned and scored on tiny models."""

import json
import random
from itertools import pairwise

import pytest
import torch
import transformers
from seqeval import metrics as seqeval
from support.gpt import tiny_gpt
from support.own_models import write_own_models
from support.ranks import cases_of, run_together
from support.spans import (
    scored,
    sentences,
    tiny_qa,
    tiny_tagging,
    write_conll,
    write_rows,
    write_span_files,
)
from support.studies import Project, tiny_bert, tiny_glue
from transformers import AutoModelForSequenceClassification

import makelm
from makelm.benchmarks.glue.classification import Classifier
from makelm.benchmarks.qa import spec as qa_spec
from makelm.benchmarks.qa import steps as qa
from makelm.benchmarks.tagging import steps as tagging
from makelm.config.head_tuning import WindowScoring
from makelm.errors import UserError
from makelm.metrics.scores import read_examples
from makelm.models.folders import load_config, load_model
from makelm.planning.specs import BenchmarkSpec
from makelm.results.resampling import resample
from makelm.training.head_tuning import IGNORED, ModelInputs

LEARNS = {"steps": 60, "learning_rate": 1e-2, "dropout": 0}
BERT = tiny_bert(tokenizer={"train": "wordpiece", "vocab_size": 300}, steps=1)
# From the usual small weights, so narrow a model learns only one of two classes.
WIDE_START = BERT | {"model": BERT["model"] | {"config": {"initializer_range": 0.2}}}
TAGGER, READER = tiny_tagging(test="test.conll", **LEARNS), tiny_qa(test="test.jsonl", **LEARNS)
TOPICS = {"kind": "multi_label", "train": "a.jsonl", "validation": "b.jsonl", "test": "c.jsonl"}
SORTER = tiny_glue(dataset=None, tasks=None, custom_tasks={"topics": TOPICS}, **LEARNS) | {
    "steps": 100,
    "batch_size": 16,
    "models": "wide",
}


def project_in(folder, **sections):
    write_span_files(folder)
    for seed, (name, count) in enumerate({"a": 256, "b": 12, "c": 10}.items()):
        draw = random.Random(seed)
        topics = ([one for one in ("river", "song") if draw.random() < 0.5] for _ in range(count))
        rows = ({"text": " ".join(["the", *own, "story"]), "labels": own} for own in topics)
        write_rows(folder / f"{name}.jsonl", rows)
    return Project(folder, **sections)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    resorted = {name: SORTER[name] for name in ("benchmark", "custom_tasks", "max_length")}
    project = project_in(
        tmp_path_factory.mktemp("spans"),
        pretrain={"bert": BERT, "wide": WIDE_START, "gpt": tiny_gpt(steps=1)},
        finetune={"tagger": TAGGER, "reader": READER, "sorter": SORTER},
        evaluate={
            "tagger_again": scored(TAGGER, "tagger"),
            "reader_again": scored(READER, "reader"),
            "sorter_again": resorted | {"models": "sorter"},
            "eager": scored(READER, "reader", no_answer_threshold=1e3),
            "leaks": {"benchmark": "contamination", "corpus": "text", "n": 2, "min_words": 2},
        },
    )
    project.run()
    return project


def values(project, entry):
    return {(row["split"], row["metric"]): float(row["value"]) for row in project.rows(entry=entry)}


def examples(project, entry, split):
    return makelm.load_results(project.workdir).examples(entry, split=split)


@pytest.mark.parametrize("entry", ["tagger", "reader", "sorter"])
def test_a_task_is_learnt_and_scored_alike_when_the_model_is_loaded_again(tuned, entry):
    scores = values(tuned, entry)
    assert {split for split, _ in scores} == {"validation", "test"}
    assert min(scores.values()) > 90
    assert values(tuned, f"{entry}_again") == scores


@pytest.mark.parametrize(
    ("entry", "name"), [("tagger", "tagging"), ("eager", "qa"), ("sorter", "glue")]
)
def test_each_score_can_be_resampled_from_its_examples(tuned, entry, name):
    (key,) = {row["key"] for row in tuned.rows(entry=entry)}
    (manifest,) = tuned.workdir.glob(f"store/*/{key}/manifest.json")
    for score in tuned.manifests()[key]["result"]["scores"]:
        metric = BenchmarkSpec.built_in(name).metric(score["metric"])
        drawn = resample(read_examples(manifest.parent, score["split"]), score, metric)
        assert drawn.values.mean() == pytest.approx(score["value"], abs=3)


def test_tagging_scores_are_seqevals(tuned, tmp_path):
    names = ["B-WHAT", "B-WHO", "I-WHO", "O"]  # One output is misnamed, so that errors are made.
    entry = scored(TAGGER, str(tuned.model("tagger")), label_names=names)
    project = project_in(tmp_path, evaluate={"wrong": entry})
    project.run()
    rows, scores = examples(project, "wrong", "test"), values(project, "wrong")
    assert list(zip(rows["words"], rows["tags"], strict=True)) == sentences(6, 2, length=150)
    for metric in ("f1", "precision", "recall"):
        expected = getattr(seqeval, f"{metric}_score")(list(rows["tags"]), list(rows["prediction"]))
        assert 10 < scores["test", metric] == pytest.approx(100 * expected)
        assert expected < 0.9


def test_a_model_gives_no_answer_only_where_the_threshold_lets_it(tuned):
    rows, eager = examples(tuned, "reader", "test"), examples(tuned, "eager", "test")
    assert list(rows["id"]) == [f"q{index}" for index in range(12)]
    assert list(rows["prediction"]) == ["".join(answers) for answers in rows["answers"]]
    assert not all(rows["prediction"]) and all(eager["prediction"])


def test_multi_label_examples_come_with_their_classes_names(tuned):
    rows = examples(tuned, "sorter", "test")
    written = map(json.loads, (tuned.folder / "c.jsonl").read_text().splitlines())
    assert list(rows["label"]) == list(rows["prediction"]) == [row["labels"] for row in written]


def test_a_test_file_without_labels_is_refused_before_any_tuning(tuned, tmp_path):
    project = project_in(tmp_path, finetune={"it": SORTER | {"models": str(tuned.model("bert"))}})
    write_rows(tmp_path / "c.jsonl", [{"text": "the river"}, {"text": "a song"}])
    with pytest.raises(UserError, match=r"c\.jsonl has no labels to score by"):
        project.run()
    assert not project.manifests("finetune")


def test_corpora_are_searched_for_sentences_and_passages(tuned):
    found = {row["task"]: float(row["value"]) for row in tuned.rows(metric="contaminated")}
    assert found["tagger"] == found["reader"] == 100


def inputs_of(project, name):
    return ModelInputs.of(project.model(name), load_config(project.model(name)))


@pytest.mark.parametrize("stride", [0, 1, 5, 8])
@pytest.mark.parametrize(("model", "indent"), [("bert", 0), ("gpt", 1)])
def test_each_word_is_tagged_once_at_its_first_token(tuned, model, indent, stride):
    inputs = inputs_of(tuned, model)
    backend = inputs.tokenizer.backend_tokenizer
    backend.no_truncation()
    words = ["\u200b", *sentences(1, length=40)[0][0], "a." * 30, "\u200b", "日本", "cat", ""]
    windows = tagging.Windows(inputs, WindowScoring(max_length=16, stride=stride))
    windows.add(words, [*range(len(words))], backend.encode(" " * indent + " ".join(words)), indent)
    seen = [
        (label, token)
        for row in zip(windows.columns["labels"], windows.columns["input_ids"], strict=True)
        for label, token in zip(*row, strict=True)
        if label != IGNORED
    ]
    alone = (backend.encode(f" {word}", add_special_tokens=False).ids for word in words)
    assert seen == [*enumerate([*ids, inputs.tokenizer.unk_token_id][0] for ids in alone)]
    assert max(windows.lengths) == 16


@pytest.mark.parametrize("question", ["a", "a " * 40])
def test_every_answer_is_whole_in_some_training_window(tuned, question):
    inputs, context = inputs_of(tuned, "bert"), " ".join(sentences(1, length=80)[0][0])
    backend = inputs.tokenizer.backend_tokenizer
    backend.no_truncation()
    starts = [0, *(at + 1 for at, char in enumerate(context + " ") if char == " ")]
    for start, end in zip(starts, starts[6:], strict=False):  # Longer than the overlap.
        answer = context[start : end - 1]
        example = {"context": context, "answers": [answer], "answer_starts": [start]}
        windows = qa.Windows(inputs, qa_spec.Scoring(max_length=32, stride=2))
        windows.add(0, example, backend.encode(question, context), to_train=True)
        rows = zip(windows.columns["input_ids"], (one.span for one in windows.windows), strict=True)
        marked = {backend.decode(ids[first : last + 1]) for ids, (first, last) in rows if first}
        assert marked == {answer} and max(windows.lengths) == 32
    assert windows.faults["cut"] == (question != "a")
    stretches = [(one.offsets[0, 0], one.offsets[-1, 1]) for one in windows.windows]
    assert all(start < end for (_, end), (start, _) in pairwise(sorted(stretches)))


def test_the_best_window_answers_and_the_least_sure_one_abstains(tuned, monkeypatch):
    inputs, context = inputs_of(tuned, "bert"), " ".join(["the"] * 12 + ["farmer"] * 12)
    windows = qa.Windows(inputs, qa_spec.Scoring(max_length=16, stride=0))
    example = {"context": context, "answers": [], "answer_starts": []}
    windows.add(0, example, inputs.tokenizer.backend_tokenizer.encode("a", context), to_train=False)
    outputs = {"best": [[3, 3], [3, 4]], "score": [1.0, 5.0], "null_score": [9.0, 2.0]}
    monkeypatch.setattr(
        windows, "outputs", lambda *_: {n: torch.tensor(v) for n, v in outputs.items()}
    )
    ((span, margin),) = windows.predict(None)
    assert (context[span], margin) == ("farmer farmer", -3)


def test_losses_are_those_of_transformers(tuned):
    ids = torch.randint(5, 50, (3, 9), generator=torch.Generator().manual_seed(0))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    labels, span = torch.where(ids > 20, ids % 4, IGNORED), ids[:, :2] % 9
    model = load_model(tagging.AutoModelForTokenClassification, tuned.model("tagger"))[0]
    loss = tagging.Tagger(model, 32)(inputs | {"labels": labels})["loss"] / (ids > 20).sum()
    torch.testing.assert_close(loss, model(**inputs, labels=labels).loss)
    model = load_model(qa.AutoModelForQuestionAnswering, tuned.model("reader"))[0]
    expected = model(**inputs, start_positions=span[:, 0], end_positions=span[:, 1]).loss
    padded = {name: torch.nn.functional.pad(values, (0, 3)) for name, values in inputs.items()}
    loss = qa.SpanFinder(model, 30)(padded | {"span": span})["loss"] / 3
    torch.testing.assert_close(loss, expected)
    model = load_model(AutoModelForSequenceClassification, tuned.model("sorter"))[0]
    loss = Classifier(model)(inputs | {"labels": span > 4})["loss"] / 3
    torch.testing.assert_close(loss, model(**inputs, labels=(span > 4).float()).loss)


@pytest.mark.parametrize("model_type", ["bert", "megatron-bert", "modernbert"])
def test_every_encoders_fast_path_tags_and_answers_as_the_stock_model(model_type):
    config = transformers.AutoConfig.for_model(
        model_type, num_hidden_layers=2, hidden_size=16, num_attention_heads=2, vocab_size=50,
        intermediate_size=8, pad_token_id=0, initializer_range=0.2,
    )  # fmt: skip
    ids = torch.randint(5, 50, (2, 9))
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(9) < torch.tensor([[9], [4]])) * 1}
    labels = torch.where(inputs["attention_mask"] > 0, ids % 2, IGNORED)
    model = tagging.AutoModelForTokenClassification.from_config(config).eval()
    tagger = tagging.Tagger(model, 32)
    assert tagger.path
    loss = tagger(inputs | {"labels": labels})["loss"] / 13
    torch.testing.assert_close(loss, model(**inputs, labels=labels).loss)
    model = qa.AutoModelForQuestionAnswering.from_config(config).eval()
    inputs["attention_mask"], span = torch.ones_like(ids), ids[:, :2] % 9
    expected = model(**inputs, start_positions=span[:, 0], end_positions=span[:, 1]).loss
    loss = qa.SpanFinder(model, 30)(inputs | {"span": span})["loss"] / 2
    torch.testing.assert_close(loss, expected)


@pytest.mark.parametrize(
    ("entry", "model", "message"),
    [
        (TAGGER, "reader", "with no tagging head"),
        (READER, "tagger", "with no span head"),
        (TAGGER | {"validation": "other.conll", "test": None}, "tagger", "under 'label_names'"),
    ],
)
def test_a_model_for_another_task_is_refused(tuned, tmp_path, entry, model, message):
    write_conll(tmp_path / "other.conll", [(["Ann"], ["B-PER"])])
    project = project_in(tmp_path, evaluate={"it": scored(entry, str(tuned.model(model)))})
    with pytest.raises(UserError, match=message):
        project.run()


@pytest.mark.parametrize("entry", [TAGGER, READER], ids=["tagging", "qa"])
def test_a_grid_of_adapters_is_selected_on_held_out_examples(tuned, tmp_path, entry):
    entry = entry | {"models": str(tuned.model("bert")), "method": "lora", "steps": 10}
    del entry["learning_rate"]
    entry |= {"grid": {"learning_rate": [1e-9, 3e-2]}, "select_on": "holdout"}
    project = project_in(tmp_path, finetune={"it": entry}, evaluate={"best": scored(entry, "it")})
    project.run()
    chosen = {
        (row["split"], row["metric"]): float(row["value"])
        for row in project.rows(entry="it", selected=True, learning_rate=0.03)
    }
    assert ("holdout", "f1") in chosen and values(project, "best").items() <= chosen.items()
    assert (project.model("it") / "adapter_model.safetensors").exists()


@pytest.mark.studies
@pytest.mark.parametrize(
    "model",
    [
        tiny_gpt({"type": "gpt2"}),
        tiny_gpt({"type": "llama"}),
        tiny_gpt() | {"model": {"type": "conv_lm.py:ConvLm", "layers": 1, "hidden_size": 16}},
        tiny_gpt({"type": "derived.py:Sine"}),
        *(
            BERT | {"model": BERT["model"] | {"type": one}}
            for one in ("roberta", "modernbert", "same.py:Bert", "same.py:Wrapped")
        ),
    ],
    ids=lambda model: model["model"]["type"],
)
def test_other_architectures_and_users_own_learn_both(tmp_path, model):
    write_own_models(tmp_path)
    tuning = {"tagger": tiny_tagging(**LEARNS), "reader": tiny_qa(**LEARNS)}
    again = {f"{name}_again": scored(entry, name) for name, entry in tuning.items()}
    project = project_in(tmp_path, pretrain={"bert": model}, finetune=tuning, evaluate=again)
    project.run()
    for name in tuning:
        assert values(project, name) == values(project, f"{name}_again")
        # A causal LM sees only a word's first piece, which other words share.
        assert values(project, name)["validation", "f1"] > (
            90 if model["objective"] == "mlm" else 60
        )


@pytest.mark.studies
def test_two_ranks_agree_with_one(tuned, tmp_path):
    short = {"models": str(tuned.model("bert")), "steps": 4, "batch_size": 5}
    tuning = {"tagger": TAGGER | short, "reader": READER | short, "sorter": SORTER | short}
    scoring = {
        "tagged": scored(TAGGER, str(tuned.model("tagger"))),
        "read": scored(READER, str(tuned.model("reader"))),
    }
    alone = cases_of(project_in(tmp_path, finetune=tuning, evaluate=scoring))
    together = {name: case.copy(tmp_path / name) for name, case in alone.items()}
    run_together(tmp_path, 2, list(together.values()))
    for name, case in together.items():
        assert case.scores() == pytest.approx(alone[name].scores())
        if name in tuning:
            assert case.losses() == pytest.approx(alone[name].losses(), rel=1e-4)
