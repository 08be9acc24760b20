"""The manual's profiles can run a study."""

import re

import pytest
import yaml
from support.gpt import tiny_gpt
from support.studies import ROOT, Project, tiny_bert, tiny_glue

from makelm.launch.profile import check_profile, read_profile
from makelm.planning.parallelism import check_parallelism


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", ["clusters.md", "distributed.md"])
def test_the_resources_shown_work_together(page, tmp_path):
    gpt = tiny_gpt({"layers": 2, "hidden_size": 16, "heads": 2})
    pretrain = {"bert": tiny_bert(), "small": tiny_bert(steps=7), "gpt": gpt}
    plan = Project(tmp_path, pretrain=pretrain, finetune={"glue": tiny_glue()}).plan()
    (shown,) = (block for block in blocks(page, "yaml") if "resources" in yaml.safe_load(block))
    (tmp_path / "config.yaml").write_text("executor: slurm\n")
    (tmp_path / "makelm.yaml").write_text(shown)
    profile = read_profile(tmp_path)
    assert not profile.unused_resources(plan.graph)
    check_profile(plan, profile)
    for step in plan.todo.values():
        check_parallelism(step, profile.resources_for(step), plan.graph.steps)
