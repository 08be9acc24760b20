"""ExtremeBERT's pipeline files."""

import pytest
from support.imports import assert_has, edited, imported

from makelm.assets import assets_folder
from makelm.errors import UserError
from makelm.importers.formats import import_file
from makelm.importers.output import write_import
from makelm.planning.graph import build_graph


def test_settings_reach_the_study_and_the_profile(tmp_path):
    result = imported(tmp_path, "pipeline.yaml")
    assert_has(
        result.study["pretrain"]["bert"], steps=900, learning_rate=5e-4, batch_size=4096,
        optimizer={"kind": "sgd_momentum"}, tokenizer="FacebookAI/roberta-base",
        corpus=["wikipedia", "wikitext", "letters"],
    )  # fmt: skip
    datasets = result.study["datasets"]
    assert_has(datasets["wikipedia"], hf="wikimedia/wikipedia", subset="20231101.de")
    assert datasets["wikipedia"]["note"].startswith("Different data")
    assert datasets["wikitext"] == {"hf": "Salesforce/wikitext", "subset": "wikitext-2-raw-v1"}
    assert result.profile["gpu_groups"] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert_has(
        result.profile["resources"], pretrain={"gpus": 8, "micro_batch_size": 8},
        finetune={"gpus": 4}, preprocess={"memory": "48GB"},
    )  # fmt: skip
    assert "tracking" not in result.study


def test_the_defaults_are_the_published_recipe_key_for_key(tmp_path):
    file = edited(tmp_path, "pipeline.yaml")
    file.write_text(
        "DATASET:\n  HUGGINGFACE_DATASETS: [[wikipedia, 20220301.en], [bookcorpusopen, plain_text]]"
    )
    write_import(import_file(file), tmp_path, force=False)
    ours, recipe = (
        [key for key, step in build_graph(study, tmp_path).steps.items() if step.name != "tables"]
        for study in (tmp_path / "config.yaml", assets_folder() / "recipes" / "extremebert.yaml")
    )
    assert ours == recipe and len(ours) > 156


def test_without_pretraining_only_the_model_is_asked_for(tmp_path):
    edits = ("PRETRAIN:", "RESULT_COLLECTION: {ENABLED: no}\nPRETRAIN:\n  ENABLED: False")
    result = imported(tmp_path, "pipeline.yaml", *edits)
    assert result.section("To fill in").count("\n- ") == 1
    assert result.study["finetune"]["glue"]["submission"] is False
    result.fill_in({"": "hf://some-org/some-bert"})
    assert result.plan() == 0


def test_a_dataset_of_unknown_namespace_is_asked_for(tmp_path):
    result = imported(tmp_path, "pipeline.yaml", "[wikitext,", "[poems,")
    assert "`datasets.poems.hf`: the dataset as namespace/name (was poems)" in result.account


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("NUM_GPUS: 8", "NUM_GPUS: 4", "pipeline.yaml:11: .* there is no GPU 4"),
        ("sgd-momentum", "sgd-momentun", "Did you mean 'sgd-momentum'"),
        ("900", "9.5", "pipeline.yaml:3: PRETRAIN.NUM_STEPS: '9.5' is no whole number"),
        ("5e-4", "-1", "pipeline.yaml:2: PRETRAIN.LEARNING_RATE .* greater than 0"),
        ("[wikipedia, 20220301.de]", "wikipedia", r"\[name, subset\]"),
    ],
)
def test_bad_values_are_refused(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        imported(tmp_path, "pipeline.yaml", old, new)
