"""NeMo Customizer's values."""

import json

import pytest
import yaml
from support.imports import assert_has, edited, imported

from makelm.errors import UserError

LORA = "{training_type: sft, finetuning_type: lora, num_gpus: 1}"
AGAINST_THE_SCHEMA = [
    ("5400", "0", "values.yaml:21: .*training_timeout: should be greater than or equal to 1"),
    ("5400", '"5400"', "training_timeout: should be a valid integer"),
    ("max_seq_length: 2048", "max_seq_length: 512", "values.yaml:18: .*equal to 2048"),
    ("      model_path: tiny\n", "", "'model_path' is missing"),
    ("      max_seq_length: 4096\n", "", "'max_seq_length' is missing"),
    ("model_path: tiny", "model_path: 7", "model_path: should be a valid string"),
    (", num_gpus: 1}", "}", "values.yaml:10: .*'num_gpus' is missing"),
    ("num_gpus: 1", "num_gpus: true", "num_gpus: should be a valid integer"),
    ("num_nodes: 3", "num_nodes: 0", "num_nodes: should be greater"),
    ("lora", "qlora", "Did you mean 'lora'"),
    ("type: sft", "type: dpo", "'dpo' is not valid here"),
    ("micro_batch_size: 2", "micro_batch_size: 1.5", "micro_batch_size: should be a valid"),
    ("pack_size: 3000", "pack_size: 0", "pack_size: should be greater"),
    ("Exporter: otlp", "Exporter: jaeger", "'jaeger' is not valid here"),
    ("    metricsExporter", "    enabled: 3\n    metricsExporter", "enabled: should be a valid"),
    ("s3cr3t00", "s3cr3t0", "values.yaml:26: wandb.secretValue: give 32"),
]
ACROSS_FIELDS = [
    ("tensor_parallel_size: 2", "tensor_parallel_size: 5", "values.yaml:9: .*divides 12"),
    ("pack_size: 3000", "pack_size: 5000", "values.yaml:15: .*takes 4096 tokens"),
    ("hf://some-org/tiny@v2", "s3://bucket/tiny", "values.yaml:13: .*write hf://"),
    ("hf://some-org/tiny@v2", "ngc://alone", "model_uri: write"),
    (":\n        - {training_type: sft, finetuning_type: p_tuning, num_gpus: 2}", ": []", "empty"),
]


def test_each_model_is_an_entry_and_each_option_an_arm(tmp_path):
    result = imported(tmp_path, "values.yaml")
    assert_has(
        result.study["finetune"]["org_tiny_v2"], models=["hf://some-org/tiny@v2"], benchmark="sft",
        matrix={"method": ["all_weights", "lora"]}, max_length=3000, pack_size=3000, batch_size=12,
        learning_rate=1e-4, lora={"rank": 32, "alpha": 32, "dropout": 0.1},
    )  # fmt: skip
    assert result.profile["catalogue"]["hf://some-org/tiny@v2"] == {
        "all_weights": {"gpus": 4, "nodes": 3, "tensor_parallel_size": 2, "micro_batch_size": 2},
        "lora": {"gpus": 1, "nodes": 1, "tensor_parallel_size": 1, "micro_batch_size": 2},
    }
    assert_has(result.study["finetune"]["private-p_tuning"], method="p_tuning", batch_size=8)
    assert result.profile["resources"]["finetune.private-p_tuning"]["gpus"] == 2
    assert result.profile["resources"]["finetune"]["timeout"] == "1h30m"
    assert result.study["tracking"]["opentelemetry"] == {
        "metrics": "otlp",
        "endpoint": "https://collector.invalid:4317",
    }


def test_telemetry_that_is_off_sends_nothing(tmp_path):
    edits = ("    metricsExporter", "    enabled: no\n    metricsExporter")
    assert "tracking" not in imported(tmp_path, "values.yaml", *edits).study


def test_options_that_makelm_has_no_use_for_are_listed(tmp_path):
    split = LORA.replace("num_gpus: 1", "num_gpus: 2, tensor_parallel_size: 2")
    result = imported(tmp_path, "values.yaml", LORA, f"{split}\n        - {LORA}")
    lora = result.profile["catalogue"]["hf://some-org/tiny@v2"]["lora"]
    assert_has(lora, gpus=2, tensor_parallel_size=1)
    left = result.section("Not carried, with no effect")
    assert "options[1].tensor_parallel_size" in left and "options[2].num_gpus" in left


@pytest.mark.parametrize(("old", "new", "message"), AGAINST_THE_SCHEMA + ACROSS_FIELDS)
def test_bad_values_are_refused(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        imported(tmp_path, "values.yaml", old, new)


def test_all_faults_are_named_at_once(tmp_path):
    with pytest.raises(UserError, match=r"(?s)training_timeout.*finetuning_type"):
        imported(tmp_path, "values.yaml", "5400", "0", "lora", "qlora")


def test_the_real_schema_refuses_the_same_and_misses_the_rest(shared, tmp_path):
    jsonschema = pytest.importorskip("jsonschema")
    schema = json.loads((shared / "examples" / "customizer-values.schema.json").read_text())
    for case in AGAINST_THE_SCHEMA + ACROSS_FIELDS:
        values = yaml.safe_load(edited(tmp_path, "values.yaml", *case[:2]).read_text())
        assert jsonschema.Draft7Validator(schema).is_valid(values) == (case in ACROSS_FIELDS), case
