"""On several ranks too, a run that goes on from a trunk or a rung equals that run made alone."""

from dataclasses import replace

import pytest
from support.gpt import tiny_gpt
from support.ranks import cases_of, run_together
from support.studies import Project

pytestmark = pytest.mark.studies


def test_two_ranks_go_on_from_a_trunk_and_from_a_rung(tmp_path):
    schedule = {"kind": "wsd", "warmup_steps": 1}
    pretrain = {
        "short": tiny_gpt(schedule=schedule, steps=5),
        "long": tiny_gpt(schedule=schedule, steps=10),
        "rung": tiny_gpt(steps=6, grid={"learning_rate": [1e-3, 1e-2]}, prune=True),
        "whole": tiny_gpt(steps=6, learning_rate=1e-3),
    }
    cases = cases_of(Project(tmp_path, pretrain=pretrain), run=False)
    runs, checked = [], []
    for name, resources in {"ddp": {}, "zero2": {"engine": "zero2"}}.items():
        for first, second, updates in (("short", "long", 6), ("rung", "whole", 4)):
            alone = cases[second].copy(tmp_path / f"{name}-{second}", **resources)
            earlier = cases[first].copy(tmp_path / f"{name}-{first}", **resources)
            later = replace(earlier, step=alone.step)
            runs += [alone, earlier, later]
            checked.append((alone, later, updates))
    run_together(tmp_path, 2, runs)
    for alone, later, updates in checked:
        assert (later.workdir / "updates.txt").read_text() == str(updates)
        assert later.manifest.digest == alone.manifest.digest
