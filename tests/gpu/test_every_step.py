"""Every kind of step, as the self-test lists them: a new kind joins with its entry's YAML file."""

import json
import subprocess
import sys

import pytest
import torch
from support.ranks import environment

pytestmark = pytest.mark.gpu


def test_the_doctor_finds_that_every_step_agrees_with_the_cpu(tmp_path, on_cpu):
    # Neither may be needed.
    blocked = tmp_path / "blocked"
    blocked.mkdir()
    for name in ("snakemake", "datasets"):
        (blocked / f"{name}.py").write_text("raise ImportError('not installed')")
    variables = environment(SIMCUDA_CARDS="2")
    variables["PYTHONPATH"] += f":{blocked}"
    command = [sys.executable, "-m", "makelm", "doctor", "--train", "--workdir", tmp_path / "work"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [path.name for path in (tmp_path / "work").iterdir()] == ["doctor.json"]

    report = json.loads((tmp_path / "work" / "doctor.json").read_text())
    kinds = {}
    for record in report["steps"]:
        assert record["problems"] == [] and record["differences"]
        kinds.setdefault(record["setup"], set()).add(record["kind"])
    every = {kind for _, kind in on_cpu} - {"lm_eval"}  # The harness itself needs `datasets`.
    trains = {case.step.kind.name for case in on_cpu.values() if "optimizer" in case.step.settings}
    assert kinds["GPU, fp32"] == kinds["GPU, 16 bits"] == every
    assert kinds["resumed"] == trains
    if "simcuda" in sys.modules or torch.cuda.device_count() > 1:
        assert kinds["DDP, 2 GPUs"] == every
        assert kinds["ZeRO-2, 2 GPUs"] == kinds["ZeRO-3, 2 GPUs"] == trains
        assert report["all_reduce"]["bus_bandwidth_bytes_per_second"] > 0
    assert len(report["speed"]) >= 2
    for run in report["speed"]:
        assert run["tokens_per_second"] > 0 and 0 < run["mfu"] < 1 and run["peak_memory_bytes"] > 0
