"""The self-test covers every kind of step, and notices each way in which two runs can differ."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from makelm.planning.step_types import step_types
from makelm.selftest.self_test import SelfTest, beyond_tolerance, differences
from makelm.selftest.study import checked_steps, setups_for, write_study


def test_every_kind_of_step_that_runs_a_model_is_in_it(tmp_path, caplog):
    """If not, give the new entry's module a YAML file, as the others in `study/entries` have."""
    kinds = [one for one in step_types().values() if one.distributed]
    write_study(tmp_path)
    assert {step.kind.name for step in checked_steps(tmp_path)} == {
        kind.name for kind in kinds if kind.function.startswith("makelm.")
    }
    assert not caplog.messages


def write_run(folder, loss=2.0, number=0.5, answer="yes", weight=1.0):
    (folder / "model").mkdir(parents=True)
    (folder / "history.jsonl").write_text(json.dumps({"loss": loss, "seconds": len(str(folder))}))
    (folder / "rows.jsonl").write_text(json.dumps({"numbers": [number], "answer": answer}))
    save_file({"w": np.array([3, weight], np.float32)}, folder / "model" / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("changes", "in_fp32", "in_bf16"),
    [
        ({"loss": 2.00001, "number": 0.50001}, [], []),
        ({"loss": 2.01}, ["losses"], []),
        ({"loss": float("nan")}, ["losses"], ["losses"]),
        ({"number": 0.6}, ["numbers"], ["numbers"]),
        ({"number": None}, ["numbers"], ["numbers"]),
        ({"weight": 1.01}, ["weights"], []),
        ({"weight": float("nan")}, ["weights"], ["weights"]),
        ({"answer": "no"}, ["labels"], ["labels"]),
    ],
)
def test_more_than_rounding_is_noticed(tmp_path, changes, in_fp32, in_bf16):
    manifest = SimpleNamespace(outputs=["rows.jsonl", "model/model.safetensors"])
    runs = write_run(tmp_path / "other", **changes), write_run(tmp_path / "cpu")
    found = differences(*runs, manifest)
    for precision, expected in (("fp32", in_fp32), ("bf16", in_bf16)):
        assert [text.split()[0] for text in beyond_tolerance(found, precision)] == expected


def test_a_step_with_nothing_to_compare_does_not_pass(tmp_path):
    assert beyond_tolerance(differences(tmp_path, tmp_path, SimpleNamespace(outputs=[])), "fp32")


def test_a_process_that_outlasts_the_limit_is_ended_and_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    findings = list(SelfTest(tmp_path, limit_seconds=0).findings())
    assert [(one.verdict, one.check) for one in findings] == [
        ("ok", "devices"), ("FAILED", "steps"), ("FAILED", "all-reduce"), ("FAILED", "speed"),
    ]  # fmt: skip
    assert "had not ended" in findings[1].text


def test_a_driver_that_does_not_answer_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    devices = next(SelfTest(tmp_path, limit_seconds=0).findings())
    assert devices.verdict == "FAILED" and "the driver gave no answer" in devices.text


@pytest.mark.parametrize(("num_gpus", "most"), [(0, 0), (1, 1), (8, 2)])
def test_setups_use_only_gpus_that_are_there(num_gpus, most):
    assert max(setup.resources.gpus for setup in setups_for(num_gpus)) == most
