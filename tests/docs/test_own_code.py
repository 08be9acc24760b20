"""The examples of "Your own code" run through Snakemake as the page has them."""

import re
import shutil

import pandas as pd
import pytest
import yaml
from support.studies import ROOT, Project

PAGE = (ROOT / "docs" / "own-code.md").read_text()
FILES = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", PAGE, re.DOTALL))


@pytest.mark.parametrize("name", ["pairs.py", "z_loss.py"])
def test_the_samples_are_the_page_s(name):
    assert (ROOT / "samples" / "own-code" / name).read_text() == FILES[name]


@pytest.mark.studies
def test_the_examples_give_tables_with_comparisons(tmp_path):
    sections = {}
    for block in re.findall("```yaml\n(.*?)```", PAGE, re.DOTALL):
        for section, entries in yaml.safe_load(block).items():
            sections.setdefault(section, {}).update(entries)
    project = Project(tmp_path, **sections)
    for name, code in FILES.items():
        (tmp_path / name).write_text(code)
    shutil.copy(ROOT / "samples" / "own-code" / "pairs.csv", tmp_path)
    project.makelm("run")
    assert {row["status"] for row in project.rows()} == {"ok"}
    for entry in ("z", "grammar"):
        compared = pd.read_csv(project.workdir / "results" / f"{entry}.csv").dropna(subset="p")
        assert (compared["difference_low"] < compared["difference_high"]).all()
        assert len(compared) >= 1
    assert "paired bootstrap of examples" in (project.workdir / "results/grammar.md").read_text()
