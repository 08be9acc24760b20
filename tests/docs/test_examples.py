"""The manual's profiles can run a study, and its example of a new benchmark gives a score."""

import importlib
import re
import sys

import pytest
import yaml
from support.gpt import tiny_gpt
from support.studies import ROOT, Project, tiny_bert, tiny_glue

from makelm.launch.profile import check_profile, read_profile
from makelm.study.parallelism import check_parallelism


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


@pytest.fixture
def added_modules(tmp_path, monkeypatch):
    """Each block of Python becomes the module that its first line names."""
    names = []
    for number, code in enumerate(blocks("architecture.md", "python")):
        folder, name = re.match(r"# ([\w/]+)/(\w+)\.py\n", code).groups()
        package = importlib.import_module(f"makelm.{folder.replace('/', '.')}")
        (home := tmp_path / str(number)).mkdir()
        (home / f"{name}.py").write_text(code)
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(home)])
        names.append(f"{package.__name__}.{name}")
    yield
    for name in names:
        sys.modules.pop(name, None)


def test_the_example_benchmark_scores_a_model(added_modules, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "model" / "model.safetensors").write_bytes(bytes(250_000))
    project = Project(tmp_path, evaluate={"size": {"benchmark": "size", "models": "./model"}})
    project.run()
    assert [float(row["value"]) for row in project.rows(metric="MB")] == [0.25]
