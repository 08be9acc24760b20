"""Tagging and question answering on real data, against a released model's scores and `Trainer`."""

import json

import pytest
import yaml
from scipy.stats import ttest_ind
from support.studies import Project

pytestmark = pytest.mark.slow
SEEDS = [0, 1, 2]


def entry_of(shared, section, name):
    entry = yaml.safe_load((shared / "studies" / "spans.yaml").read_text())[section][name]
    files = entry.keys() & {"train", "validation"}
    return entry | {split: str(shared / "studies" / entry[split]) for split in files}


def test_a_released_model_answers_as_it_does_under_transformers(shared, tmp_path):
    project = Project(tmp_path, evaluate={"released": entry_of(shared, "evaluate", "released")})
    project.run()
    expected = json.loads((shared / "expected" / "squad.json").read_text())
    for metric in ("exact_match", "f1"):
        (row,) = project.rows(metric=metric)
        assert float(row["value"]) == pytest.approx(expected[metric], abs=0.01)


@pytest.mark.parametrize("name", ["entities", "answers"])
def test_tuned_scores_are_within_seed_noise_of_the_trainers(shared, tmp_path, name):
    from support import span_trainer

    entry = entry_of(shared, "finetune", name)
    project = Project(tmp_path, finetune={name: entry | {"seeds": SEEDS}})
    project.run()
    ours = [float(row["value"]) for row in project.rows(metric="f1")]
    (model,) = {path.parent for path in project.workdir.glob("store/download/*/files/config.json")}
    tune = getattr(span_trainer, f"{entry['benchmark']}_f1")
    files = (shared / entry["train"], shared / entry["validation"], tmp_path / "trainer")
    settings = {"num_train_epochs": entry["epochs"], "learning_rate": float(entry["learning_rate"])}
    theirs = [tune(model, *files, seed=seed, **settings) for seed in SEEDS]
    print(f"{name}: makelm {ours}, Trainer {theirs}")
    assert ttest_ind(ours, theirs, equal_var=False).pvalue > 0.05
