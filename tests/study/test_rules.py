"""Tests that run steps without Snakemake would never miss a rule."""

import importlib
import pkgutil
import re

import pytest
from support.studies import ROOT

from makelm import study
from makelm.study.steps import STAGES, Kind

MODULES = pkgutil.walk_packages(study.__path__, "makelm.study.")
KINDS = {
    value
    for module in MODULES
    for value in vars(importlib.import_module(module.name)).values()
    if isinstance(value, Kind)
}


@pytest.mark.parametrize("stage", STAGES)
def test_each_kind_of_step_has_its_rule_and_light_ones_stay_local(stage):
    text = (ROOT / "rules" / f"{stage}.smk").read_text()
    kinds = [kind for kind in KINDS if kind.stage == stage]
    needed = {rule for kind in kinds for rule in (kind.rule, kind.part_rule) if rule}
    assert set(re.findall(r"use rule run_job as (\w+)", text)) == needed
    local = re.search(r"localrules:((?:\s+\w+,)+)", text)
    light = {kind.rule for kind in kinds if kind.light}
    assert set(re.findall(r"\w+", local[1] if local else "")) == light
