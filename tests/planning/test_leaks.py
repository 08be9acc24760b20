"""Scoring a model on its own training text is said so, in a warning and beneath the table."""

import pytest
from support.gpt import tiny_gpt, tiny_lm
from support.studies import Project, tiny_bert, write_corpus

NOTE = "was trained on a part of '{}' that is scored here."


def notes_of(project):
    return " ".join(project.plan().graph.outline.tables[-1].notes)


@pytest.mark.parametrize(
    ("trained", "scored", "leaks"),
    [
        ({}, {}, True),
        ({}, {"holdout_fraction": 0.1}, True),
        ({}, {"holdout_fraction": 0.02}, False),
        ({"holdout_fraction": 0.1}, {"holdout_fraction": 0.05}, False),
        ({"split": [9, 1]}, {"holdout_fraction": 0.02}, True),
        ({}, {"dataset": "by_line", "holdout_fraction": 0.02}, True),
        ({}, {"dataset": "other"}, False),
    ],
)
def test_perplexity(tmp_path, caplog, trained, scored, leaks):
    lm = tiny_lm(max_examples=None, **scored)
    datasets = {
        "by_line": {"path": "corpus.txt", "documents": "lines"},
        "other": {"path": str(write_corpus(tmp_path / "other.txt", seed=1))},
    }
    gpt = tiny_gpt(grid={"learning_rate": [1e-3, 2e-3]}, **trained)
    project = Project(tmp_path, datasets=datasets, pretrain={"gpt": gpt}, evaluate={"lm": lm})
    note = NOTE.format(lm["dataset"])
    assert (note in notes_of(project), note in caplog.text) == (leaks, leaks)


@pytest.mark.parametrize(("fraction", "leaks"), [(0.1, False), (0.2, True)])
def test_continued_pretraining_and_a_vaes_scores(tmp_path, fraction, leaks):
    more = tiny_bert(model={"checkpoint": "bert"}, tokenizer=None, holdout_fraction=fraction)
    continued = Project(tmp_path, pretrain={"bert": tiny_bert(), "more": more})
    assert (NOTE.format("text") in notes_of(continued)) == leaks
    latent = {"benchmark": "vae", "dataset": "text", "models": "vae", "holdout_fraction": fraction}
    vae = Project(
        tmp_path, pretrain={"vae": tiny_bert(objective="vae")}, evaluate={"latent": latent}
    )
    assert (NOTE.format("text") in notes_of(vae)) == leaks
