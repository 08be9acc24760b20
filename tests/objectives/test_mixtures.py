"""Weights for corpora, and one validation corpus for all arms."""

from collections import Counter

import pytest
from support.gpt import tiny_gpt
from support.studies import Project, tiny_bert, write_corpus

from makelm.errors import UserError
from makelm.objectives.mlm.steps import MaskedRows
from makelm.training.causal_rows import Blend

ENTRIES = {"clm": tiny_gpt, "mlm": tiny_bert}


@pytest.fixture
def project(tmp_path):
    write_corpus(tmp_path / "other.txt", 60, seed=1)
    write_corpus(tmp_path / "unseen.txt", 12, seed=2)
    return Project(
        tmp_path, datasets={name: {"path": f"{name}.txt"} for name in ("other", "unseen")}
    )


def results(project):
    project.run()
    return [manifest["result"] for manifest in project.manifests("pretrain").values()]


@pytest.mark.parametrize("weights", [[1, 0], [0, 1], [0, 3, 0, 1, 0]])
def test_a_corpus_of_weight_zero_gets_no_sample(weights):
    blend, expected = Blend(weights), [40 * weight // sum(weights) for weight in weights]
    dealt = Counter(blend.locate(sample)[0] for sample in range(40))
    assert [dealt[corpus] for corpus in range(len(weights))] == blend.counts(40) == expected


@pytest.mark.parametrize("objective", ENTRIES)
def test_a_corpus_of_weight_zero_is_no_part_of_an_epoch(project, objective):
    entry = ENTRIES[objective](corpus=["text", "other"], corpus_weights=[0, 1])
    project.study["pretrain"] = {"one": entry | {"steps": None, "epochs": 1}}
    (result,) = results(project)
    assert [one["passes"] for one in result["blend"]] == [0, pytest.approx(1, abs=0.2)]


def test_a_masked_lm_draws_by_the_weights_and_its_continuation_gets_new_rows(project, monkeypatch):
    drawn, collate_at = [], MaskedRows.collate_at

    def recording(rows, starts, draws):
        if rows.num_rows > 100:  # Not the held-out ones.
            drawn.extend(starts)
        return collate_at(rows, starts, draws)

    monkeypatch.setattr(MaskedRows, "collate_at", recording)
    entry = tiny_bert(corpus=["text", "other"], corpus_weights=[1, 3], steps=2)
    more = entry | {"tokenizer": None, "model": {"checkpoint": "first"}}
    project.study["pretrain"] = {"first": entry, "more": more}
    boundary = results(project)[0]["corpora"][0]["train"]["tokens"]
    assert len(drawn) == len(set(drawn)) == 32
    assert sum(start >= boundary for start in drawn) == 24
    assert all((start - boundary * (start >= boundary)) % 30 == 0 for start in drawn)


@pytest.mark.parametrize("objective", ENTRIES)
def test_all_arms_are_scored_on_the_whole_validation_corpus(project, objective):
    entry = ENTRIES[objective](matrix={"corpus": ["text", "other"]}, steps=1)
    entry["tokenizer"] = entry["tokenizer"] | {"corpus": "text"}
    entry |= {"validation_corpus": "unseen", "max_eval_examples": 999}
    project.study["pretrain"] = {"one": entry}
    first, second = results(project)
    assert first["initial_loss"] == second["initial_loss"]
    (shards,) = (one for one in project.manifests().values() if one["name"] == "unseen")
    tokens, length = shards["result"]["train"]["tokens"], entry["sequence_length"]
    rows = tokens // (length - 2) if objective == "mlm" else -(-(tokens - 1) // length)
    assert shards["result"]["train"]["documents"] == 12
    assert first["scores"][0]["examples"] == second["scores"][0]["examples"] == rows
    assert {row["task"] for row in project.rows()} == {"unseen"}


@pytest.mark.parametrize("objective", ENTRIES)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"corpus_weights": [0]}, "at least one corpus a weight above 0"),
        ({"corpus_weights": [1, 2]}, "one weight for each of text"),
        ({"validation_corpus": "short"}, "'text' trains on the same text"),
        ({"validation_corpus": "unsen"}, "Did you mean 'unseen'"),
        ({"grid": {"validation_corpus": ["other", "unseen"]}}, "validation_corpus.*matrix"),
    ],
)
def test_a_mixture_that_would_mislead_is_refused(project, objective, change, message):
    project.study["datasets"]["short"] = {"path": "corpus.txt", "max_documents": 5}
    project.study["pretrain"] = {"one": ENTRIES[objective](**change)}
    with pytest.raises(UserError, match=message):
        project.plan()


def test_a_validation_corpus_that_the_starting_model_trained_on_is_named(project):
    more = tiny_bert(corpus="other", validation_corpus="text", tokenizer=None)
    more["model"] = {"checkpoint": "first"}
    project.study["pretrain"] = {"first": tiny_bert(), "more": more}
    notes = project.plan().graph.outline.tables[-1].notes
    assert "first was trained on a part of 'text' that is scored here." in notes
