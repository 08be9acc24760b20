"""`makelm verify` finds damage, and the next run fixes it."""

import json

from makelm.planning.steps import StepType, make_step
from makelm.store.execute import Executor
from makelm.store.store import Store
from makelm.workdir.verification import check_steps


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def test_a_damaged_shard_is_found_and_rebuilt_and_nothing_is_retrained(project, makelm):
    assert "none damaged" in makelm("verify")
    (shard,) = project.workdir.glob("store/preprocess/*/train-00000.bin")
    whole = shard.read_bytes()
    flip_a_bit(shard)
    assert "text: train-00000.bin has changed" in makelm("verify", "--dry-run", expect=1)
    assert not project.plan().todo
    makelm("verify", expect=1)
    assert "damaged: train-00000.bin has changed" in makelm("plan", project.config)
    assert "damaged: train-00000.bin has changed" in makelm("status")
    assert [step.kind.name for step in project.run()] == ["shards", "report"]
    assert shard.read_bytes() == whole
    assert not project.plan().todo
    assert "none damaged" in makelm("verify")


def test_a_selected_model_a_lost_link_and_a_cut_manifest_are_mended(project, makelm):
    digests = {key: manifest["digest"] for key, manifest in project.manifests().items()}
    flip_a_bit(project.model("glue") / "model.safetensors")
    (link,) = (path for path in project.workdir.glob("store/evaluate/*/*") if path.is_symlink())
    link.unlink()
    (manifest,) = project.workdir.glob("store/pretrain/*/manifest.json")
    manifest.write_bytes(manifest.read_bytes()[:100])
    assert "3 damaged" in makelm("verify", expect=1)
    assert [step.kind.name for step in project.run()] == ["mlm", "glue_trial", "select", "report"]
    assert {key: manifest["digest"] for key, manifest in project.manifests().items()} == digests


def test_a_result_with_numbers_as_keys_is_no_damage(tmp_path, monkeypatch):
    """JSON makes texts of them, and 10 then sorts before 2."""
    monkeypatch.setattr("makelm.store.execute.load_function", lambda _: lambda _: {2: 0, 10: 1})
    store = Store(tmp_path)
    Executor(store).run(make_step(StepType("counts", "evaluate", 1, "", ""), "counts", {}))
    assert [finding.damage for finding in check_steps(store)] == [None]


def test_a_changed_score_is_damage_and_a_newer_format_is_not(project, makelm):
    (path,) = project.workdir.glob("store/pretrain/*/manifest.json")
    manifest = json.loads(path.read_text())
    manifest["result"]["scores"][0]["value"] -= 1
    path.write_text(json.dumps(manifest))
    assert "the result in manifest.json has changed" in makelm("verify", "-n", expect=1)
    path.write_text(json.dumps(manifest | {"format": 99}))
    assert "newer makelm" in makelm("verify", expect=2)
    assert path.exists()
