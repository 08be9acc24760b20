"""The study of two optimizers on two corpora, as written."""

import csv
import subprocess
import sys
from collections import Counter

import pytest
import yaml

from makelm.planning.graph import build_graph


@pytest.fixture
def study(shared):
    return shared / "studies" / "compare-optimizers.yaml"


def test_a_fourth_seed_adds_four_pretrainings_and_their_trials(study, tmp_path):
    copy = yaml.safe_load(study.read_text())
    copy["pretrain"]["bert"]["seeds"].append(3)
    for dataset in copy["datasets"].values():
        dataset["path"] = str(study.parent / dataset["path"])
    (tmp_path / "more.yaml").write_text(yaml.safe_dump(copy, sort_keys=False))
    before, after = (build_graph(path, tmp_path).steps for path in (study, tmp_path / "more.yaml"))
    added = [step for key, step in after.items() if key not in before]
    stages = Counter(step.kind.stage for step in added)
    assert stages == {"pretrain": 4, "finetune": 16, "report": 1}
    assert all("pretrain_seed=3" in step.name for step in added[:-1])


@pytest.mark.slow
def test_every_score_gets_a_difference_an_interval_and_a_p_value(study, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "makelm", "run", study, "--workdir", tmp_path], check=True
    )
    for entry, count in (("bert", 2), ("glue", 10)):
        with (tmp_path / "results" / f"{entry}.csv").open(newline="") as handle:
            lines = [line for line in csv.DictReader(handle) if line["optimizer"] == "lamb"]
        assert len(lines) == count
        for line in lines:
            if line["difference_remarks"] != "constant predictions, identical":
                low, value, high = (float(line[f"difference{e}"]) for e in ("_low", "", "_high"))
                assert low < value < high
                assert (float(line["p"]) < 0.05) == (not low < 0 < high)
